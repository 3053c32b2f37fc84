"""A model as a graph, under the names of EAP-IG and MIB.

A sender adds to the residual stream: `input`, a head `a5.h5` or an MLP `m0`. A receiver reads it: a head's `a5.h5<q>`,
`<k>` or `<v>`, an MLP, or `logits`. An edge joins a sender to a later receiver, as in `m0->a5.h5<q>`.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from interp.components import head_name, parse_head, require_heads
from interp.errors import NormscopeError, UnsupportedError

PARTS = "qkv"
_NUMBER = r"(?:0|[1-9][0-9]{0,5})"
_HEAD, _MLP = rf"a{_NUMBER}\.h{_NUMBER}", rf"m{_NUMBER}"
RECEIVER = re.compile(rf"{_HEAD}<[qkv]>|{_MLP}|logits")
_EDGE = re.compile(rf"(input|{_HEAD}|{_MLP})->({RECEIVER.pattern})")
#: Llama 3 8B has 1.6 million edges.
MOST_EDGES = 20_000_000


def node_of(receiver: str) -> str:
    """The head that a q, k or v receiver belongs to. Any other receiver is a node itself."""
    return receiver.partition("<")[0]


def place_of(node: str) -> tuple[float, int]:
    """A node's depth and its head, by which nodes sort in the order of the stream. An MLP is half a layer deeper."""
    if node in ("input", "logits"):
        return (-1 if node == "input" else math.inf), 0
    layer, _, head = node[1:].partition(".h")
    return (int(layer), int(head)) if head else (int(layer) + 0.5, 0)


def respelt(name: str) -> str:
    """An edge or a receiver, with each head in it spelt as the graph spells it."""
    return re.sub(
        r"(?:^|(?<=->))(L\d+H\d+|\d+\.\d+)(?=<|->|$)", lambda x: head_name(*parse_head(x[0])), name, flags=re.I
    )


def split_edge(edge: object) -> tuple[str, str]:
    """An edge's sender and receiver."""
    if not isinstance(edge, str) or not (match := _EDGE.fullmatch(respelt(edge))):
        raise NormscopeError(
            f"{edge!r:.80} is not an edge. Write one as 'input->m0', 'm0->a5.h5<q>' or 'a9.h9->logits'."
        )
    if place_of(match[1])[0] >= place_of(node_of(match[2]))[0]:
        raise NormscopeError(f"{edge!r} is not an edge: the sender must come before the receiver.")
    return match[1], match[2]


@dataclass(frozen=True)
class Graph:
    """Senders and receivers are numbered in the order of the stream, and edges by receiver and then by sender."""

    n_layers: int
    n_heads: int
    parallel: bool
    d_model: int | None = None  # Only files read it, and some leave it out.

    def __post_init__(self) -> None:
        if self.n_layers**2 * (self.n_heads + 1) * (3 * self.n_heads + 1) // 2 > MOST_EDGES:
            raise UnsupportedError(f"A graph of {self} has more edges than the limit of {MOST_EDGES:,}.")

    def __str__(self) -> str:
        return f"{self.n_layers} {'parallel ' * self.parallel}layers of {self.n_heads} heads"

    @classmethod
    def of(cls, architecture: Any) -> "Graph":
        return cls(architecture.n_layers, architecture.n_heads, architecture.parallel, architecture.d_model)

    @classmethod
    def from_cfg(cls, cfg: Mapping[str, Any]) -> "Graph":
        sizes = [cfg.get("n_layers"), cfg.get("n_heads"), cfg.get("d_model") or 1]
        if not all(type(size) is int and size > 0 for size in sizes):
            raise NormscopeError(f"cfg needs whole numbers for n_layers, n_heads and any d_model, and has {cfg!r:.80}.")
        return cls(cfg["n_layers"], cfg["n_heads"], bool(cfg.get("parallel_attn_mlp")), cfg.get("d_model"))

    @property
    def cfg(self) -> dict[str, Any]:
        """The graph as EAP-IG's files describe it."""
        cfg = {"n_layers": self.n_layers, "n_heads": self.n_heads, "parallel_attn_mlp": self.parallel}
        return cfg | ({"d_model": self.d_model} if self.d_model else {})

    def heads_at(self, layer: int) -> slice:
        """The numbers of a layer's heads as senders. Its MLP's is the slice's `stop`."""
        start = 1 + layer * (self.n_heads + 1)
        return slice(start, start + self.n_heads)

    def readers_at(self, layer: int) -> slice:
        """The numbers of a layer's q, then k, then v receivers. Its MLP's is the slice's `stop`."""
        start = layer * (3 * self.n_heads + 1)
        return slice(start, start + 3 * self.n_heads)

    def _names(self, suffixes: Iterable[str]) -> list[str]:
        heads = [(head, suffix) for suffix in suffixes for head in range(self.n_heads)]
        by_layer = ([*(head_name(n, head) + suffix for head, suffix in heads), f"m{n}"] for n in range(self.n_layers))
        return [name for names in by_layer for name in names]

    @cached_property
    def senders(self) -> list[str]:
        return ["input", *self._names([""])]

    @cached_property
    def receivers(self) -> list[str]:
        return [*self._names(f"<{part}>" for part in PARTS), "logits"]

    @cached_property
    def upstream(self) -> Int[np.ndarray, " receiver"]:
        """How many senders each receiver reads. They are always the first ones."""
        counts = []
        for heads in map(self.heads_at, range(self.n_layers)):
            counts += [heads.start] * 3 * self.n_heads + [heads.start if self.parallel else heads.stop]
        return np.array([*counts, len(self.senders)])

    @cached_property
    def streams(self) -> Int[np.ndarray, " receiver"]:
        """Where each receiver reads: 2n for layer n's heads, 2n + 1 for its MLP, and the next number for the logits."""
        return np.repeat(np.arange(2 * self.n_layers + 1), [3 * self.n_heads, 1] * self.n_layers + [1])

    @cached_property
    def exists(self) -> Bool[np.ndarray, "receiver sender"]:
        return np.arange(len(self.senders)) < self.upstream[:, None]

    @cached_property
    def ends(self) -> tuple[Int[np.ndarray, " edge"], Int[np.ndarray, " edge"]]:
        """Each edge's sender and receiver."""
        receivers, senders = self.exists.nonzero()
        return senders, receivers

    @cached_property
    def depth_after(self) -> Float[np.ndarray, " edge"]:
        """The share of the model's branches that an edge's change passes through, its receiver's included."""
        return 1 - self.streams[self.ends[1]] / (2 * self.n_layers)

    def __len__(self) -> int:
        """The number of edges."""
        return int(self.upstream.sum())

    def names(self, edges: Int[np.ndarray, " chosen"] | slice = slice(None)) -> list[str]:
        ends = zip(*(end[edges].tolist() for end in self.ends), strict=True)
        return [f"{self.senders[sender]}->{self.receivers[receiver]}" for sender, receiver in ends]

    def numbers(self, edges: Iterable[str]) -> Int[np.ndarray, " chosen"]:
        """Each named edge's number. An edge that the graph lacks is refused."""
        senders, receivers = ({name: n for n, name in enumerate(names)} for names in (self.senders, self.receivers))
        first, found = self.upstream.cumsum() - self.upstream, []
        for edge in edges:
            sender, receiver = split_edge(edge)
            if (
                sender not in senders
                or receiver not in receivers
                or not self.exists[receivers[receiver], senders[sender]]
            ):
                raise UnsupportedError(f"There is no edge {edge} in a model with {self}, counted from 0.")
            found.append(first[receivers[receiver]] + senders[sender])
        return np.array(found, int)

    def between(self, heads: Collection[tuple[int, int]]) -> Int[np.ndarray, " chosen"]:
        """The edges that join these heads, the input, the MLPs and the logits."""
        require_heads(heads, self.n_layers, self.n_heads)
        named = {head_name(*head) for head in heads}
        kept = np.array([name in named or not name.startswith("a") for name in [*self.senders, "logits"]])
        return np.flatnonzero(kept[self.ends[0]] & kept[self.owners[self.ends[1]]])

    def mask(self, edges: Int[np.ndarray, " chosen"]) -> Bool[np.ndarray, "receiver sender"]:
        mask = np.zeros_like(self.exists)
        mask[self.ends[1][edges], self.ends[0][edges]] = True
        return mask

    @cached_property
    def owners(self) -> Int[np.ndarray, " receiver"]:
        """The sender that each receiver belongs to. `logits` gets the number after the last sender's."""
        numbers = {name: number for number, name in enumerate([*self.senders, "logits"])}
        return np.array([numbers[node_of(name)] for name in self.receivers])


#: One number for each of a graph's edges.
EdgeValues = Float[np.ndarray, " edge"]


def graph_of(model: Any) -> Graph | None:
    """The graph of a model that a user passed."""
    if model is None or isinstance(model, Graph):
        return model
    if not hasattr(model, "original_model"):
        raise NormscopeError(f"model must be a loaded model, as from interp.load('gpt2'), not {model!r:.80}.")
    from interp.models.architecture.description import Architecture

    return Graph.of(Architecture(model.original_model.config))
