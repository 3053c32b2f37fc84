"""A circuit: the edges, or the heads, that are kept when everything else is replaced."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from interp.circuits import search
from interp.circuits.circuit_file import Additions, read_circuit, read_ranking, write_circuit
from interp.circuits.graph import Graph, graph_of, node_of, place_of, split_edge
from interp.circuits.scores import EdgeScores, Meaning
from interp.components import Head, head_name, parse_head, parse_heads
from interp.errors import NormscopeError, UnsupportedError
from interp.results.contents import ResultContents
from interp.validation import SCALAR, Count, Several, checked, validated

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

#: The names of roles, or tokens' positions. None is every position.
Positions = list[str | int] | None

_Position = Annotated[int, Field(strict=True), SCALAR] | str
_Positions = Annotated[Several[_Position] | None, "roles' names or tokens' positions, such as ['S2', -1]"]
_Effects = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], "finite numbers"]


class Circuit:
    """A set of edges between a model's components, for `analyses.faithfulness` to score.

    Args:
        edges: Names such as "m0->a5.h5<q>" and "a9.h9->logits", or a dict from each name to its effect.
        model: A loaded model. The edges are then checked at once, and `save` can write the sizes that EAP-IG needs.

    Attributes:
        edges: The edges' names.
        effects: Each edge's mean effect, if it is known. From `integrated` it is a ranking score with an effect's sign.
        heads: For a circuit from `of_heads`, the positions at which each head is kept. Otherwise None.
        stability: From `top` and `greedy`, the mean Jaccard overlap of the circuits that resampled pairs choose.

    Example:
        >>> circuit = interp.Circuit(["input->m0", "m0->a1.h2<v>", "a1.h2->logits"])
        >>> circuit.nodes
        ['input', 'm0', 'a1.h2', 'logits']
    """

    def __init__(self, edges: Iterable[str] | Mapping[str, float], model: Any = None) -> None:
        if isinstance(edges, str) or not isinstance(edges, Iterable):
            raise NormscopeError(f"Give a list of edges, not {edges!r:.80}. For a file, use Circuit.load.")
        self._ends = {"->".join(ends): ends for ends in map(split_edge, edges)}
        self.edges: list[str] = list(self._ends)
        values = checked("effects", _Effects, list(edges.values())) if isinstance(edges, Mapping) else []
        if values and len(values) != len(self.edges):
            raise NormscopeError("An edge is given two effects, under two spellings.")
        self._values: dict[str, float] = dict(zip(self.edges, values, strict=False))  # May cover the whole graph.
        self._meaning = Meaning()
        self.heads: dict[Head, Positions] | None = None
        self.stability = math.nan
        self._graph = graph_of(model)
        self._chosen_on: frozenset[str] = frozenset()  # The digests of the pairs that chose the edges.
        if self._graph:
            self._graph.numbers(self.edges)

    @property
    def effects(self) -> dict[str, float]:
        known = {} if self._quantity == "score" else self._values  # Another tool's scores may be anything.
        return {edge: known[edge] for edge in self.edges if edge in known}

    @classmethod
    def _chosen(cls, scores: EdgeScores, how: str, n: int, signed: bool, prune: bool) -> "Circuit":
        graph, means = scores.graph, scores.means()

        def choose(means: np.ndarray) -> search.Edges:
            edges = search.first_edges(graph, scores.priority(means, signed), n, how)
            return search.pruned(graph, edges) if prune else edges

        circuit = cls(graph.names(choose(means)), graph)
        circuit.stability = search.stability(graph, [*map(choose, scores.resampled(0))])
        circuit._values = dict(zip(graph.names(), means.tolist(), strict=True))
        circuit._meaning, circuit._chosen_on = scores.meaning, frozenset(scores.folds)
        return circuit

    @classmethod
    @validated
    def top(
        cls,
        result: ResultContents | str | os.PathLike[str],
        n: Count,
        *,
        checkpoint: str | None = None,
        estimator: str | None = None,
        signed: bool = False,
        prune: bool = True,
    ) -> "Circuit":
        """The n edges with the largest effects, less those that lie on no path from the input to the logits.

        Args:
            result: A result of `analyses.edge_patching`, its folder, or a circuit file that has scores.
            n: How many edges to take, before pruning.
            checkpoint: Whose effects to read. By default the first checkpoint's.
            estimator: "exact", "effect" (from `tolerance=`) or an estimator. By default the first that the result has.
            signed: Rank edges by how much they help the task, and not by the size of their effect.
            prune: Drop the edges that lie on no path from the input to the logits.

        Returns:
            The circuit. It remembers the pairs that chose it, so that `faithfulness` can score it on others.

        Example:
            >>> result = analyses.edge_patching("gpt2", max_docs=4)
            >>> len(interp.Circuit.top(result, 50)) <= 50
            True
        """
        return cls._chosen(EdgeScores.of(read_ranking(result), checkpoint, estimator), "top", n, signed, prune)

    @classmethod
    @validated
    def greedy(
        cls,
        result: ResultContents | str | os.PathLike[str],
        n: Count,
        *,
        checkpoint: str | None = None,
        estimator: str | None = None,
        signed: bool = False,
        prune: bool = True,
    ) -> "Circuit":
        """Grow n edges back from the logits: each is the largest edge into a node that the circuit already has.

        Args:
            result: A result of `analyses.edge_patching`, its folder, or a circuit file that has scores.
            n: How many edges to take, before pruning.
            checkpoint: As in `top`.
            estimator: As in `top`.
            signed: As in `top`.
            prune: As in `top`.

        Returns:
            The circuit.

        Example:
            >>> result = analyses.edge_patching("gpt2", max_docs=4)
            >>> len(interp.Circuit.greedy(result, 20, prune=False))
            20
        """
        return cls._chosen(EdgeScores.of(read_ranking(result), checkpoint, estimator), "greedy", n, signed, prune)

    @classmethod
    def of_heads(cls, heads: Iterable[Head | str] | Mapping[Any, Any], model: Any = None) -> "Circuit":
        """Keep some heads, the input and every MLP, as Wang et al. do. All other heads' outputs are replaced.

        Args:
            heads: A list of heads, such as "a9.h6" or (9, 6). Or a dict from each to the positions at which it is kept:
                the names of the pairs' roles, tokens' positions (-1 is the last), or None for all. "S1+1" is the token
                after S1.
            model: A loaded model. With it, `edges` lists every edge between the nodes that are kept.

        Returns:
            The circuit.

        Example:
            >>> interp.Circuit.of_heads({(0, 1): "S2", (2, 3): ["END"], (1, 0): None}).heads
            {(0, 1): ['S2'], (1, 0): None, (2, 3): ['END']}
        """
        named = parse_heads(heads)
        given = heads.values() if isinstance(heads, Mapping) else [None] * len(named)
        kept = dict(sorted(zip(named, given, strict=True), key=lambda entry: entry[0]))
        graph = graph_of(model)
        circuit = cls(graph.names(graph.between(kept)) if graph else [], graph)
        circuit.heads = {head: checked("positions", _Positions, places) for head, places in kept.items()}
        return circuit

    @property
    def nodes(self) -> list[str]:
        """The components that the circuit keeps, in the order of the stream."""
        ends = {node_of(end) for ends in self._ends.values() for end in ends}
        return sorted(ends | {head_name(*head) for head in self.heads or ()}, key=place_of)

    def _numbers(self, graph: Graph) -> search.Edges:
        """The edges in a model's graph, which must have the shape of the one that the circuit was made for."""
        if self._graph and str(self._graph) != str(graph):
            raise UnsupportedError(f"The circuit is for a model with {self._graph}, and this one has {graph}.")
        return graph.numbers(self.edges) if self.heads is None else graph.between(self.heads)

    def overlap(self, other: "Circuit") -> dict[str, float]:
        """How much two circuits share.

        Args:
            other: Another circuit, such as another checkpoint's.

        Returns:
            `edges` and `nodes`: Jaccard overlaps, the share of those in either circuit that are in both. The input
            and the logits do not count as nodes. `shared`, `only_here` and `only_there` count edges.

        Example:
            >>> a = interp.Circuit(["input->m0", "m0->logits"])
            >>> a.overlap(interp.Circuit(["input->m0", "m0->m1", "m1->logits"]))
            {'edges': 0.25, 'nodes': 0.5, 'shared': 1, 'only_here': 1, 'only_there': 2}
        """
        if not isinstance(other, Circuit):
            raise NormscopeError(f"overlap takes another Circuit, not {type(other).__name__}.")
        here, there = set(self.edges), set(other.edges)
        nodes = search.jaccard(*(set(circuit.nodes) - {"input", "logits"} for circuit in (self, other)))
        counts = {"shared": len(here & there), "only_here": len(here - there), "only_there": len(there - here)}
        return {"edges": search.jaccard(here, there), "nodes": nodes, **counts}

    @property
    def _quantity(self) -> str:
        return self._meaning.quantity

    def _table(self) -> pd.DataFrame:
        """What is drawn. A circuit of heads has a row for each head, with no receiver."""
        if self.heads is not None:
            places = [", ".join(map(str, positions or ())) for positions in self.heads.values()]
            columns = {"sender": [head_name(*head) for head in self.heads], "receiver": "", "positions": places}
            return pd.DataFrame(columns).assign(effect=math.nan)
        rows = [(*ends, self._values.get(edge, math.nan)) for edge, ends in self._ends.items()]
        return pd.DataFrame(rows, columns=["sender", "receiver", "effect"]).astype({"receiver": "str", "effect": float})

    def plot(
        self,
        other: "Circuit | None" = None,
        *,
        names: tuple[str, str] = ("first", "second"),
        size: str | float = "screen",
    ) -> "Figure":
        """Draw the circuit as a layered graph, or draw how it differs from another. At most 200 edges are drawn.

        Args:
            other: Another circuit. Edges are then coloured by which of the two has them.
            names: What the legend calls this circuit and the other.
            size: "screen", "column", "two-columns", "slide", or a paper's width in inches.

        Returns:
            A plotly Figure.

        Example:
            >>> figure = interp.Circuit(["input->m0", "m0->a1.h2<v>", "a1.h2->logits"]).plot(size="column")
        """
        from interp.results.figures.circuit_diagram import draw_circuits

        if other is not None and (not isinstance(other, Circuit) or (self.heads, other.heads) != (None, None)):
            raise NormscopeError("A difference is drawn between two circuits of edges, as in a.plot(b).")
        if isinstance(names, str) or len(set(names)) != 2 or len(names) != 2:
            raise NormscopeError(f"names must be two different names, not {names!r:.80}.")
        circuits = dict(zip(map(str, names), [self] if other is None else [self, other], strict=False))
        tables = {name: circuit._table() for name, circuit in circuits.items()}
        quantities = {circuit._quantity for circuit in circuits.values()}
        return draw_circuits(tables, size, quantities.pop() if len(quantities) == 1 else "score")

    def export(self, path: str | os.PathLike[str], *, size: str | float = "screen") -> Path:
        """Write the drawing to `.pdf`, `.svg`, `.png` or `.html`.

        Args:
            path: The file. Its suffix chooses the format.
            size: As in `plot`. The file has that true size.

        Returns:
            The path.

        Example:
            >>> interp.Circuit(["input->m0", "m0->logits"]).export("circuit.html").name
            'circuit.html'
        """
        from interp.results.exporting import export

        return export(self.plot(size=size), path, size=size)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON that EAP-IG and MIB read. An edge that helps the task has a positive score.

        Args:
            path: The file. One that is there is replaced.

        Returns:
            The path.

        Example:
            >>> interp.Circuit(["input->m0", "m0->logits"]).save("circuit.json").name
            'circuit.json'
        """
        heads = None if self.heads is None else {head_name(*head): at for head, at in self.heads.items()}
        stability = None if math.isnan(self.stability) else self.stability
        known = {"chosen_on": sorted(self._chosen_on), "scored": bool(self._values), **vars(self._meaning)}
        added = Additions(stability=stability, heads=heads, **known)
        write_circuit(path := Path(path).expanduser(), self._graph, self.nodes, self.edges, self._values, added)
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Circuit":
        """Read the JSON that `save`, EAP-IG or MIB wrote.

        Args:
            path: The file.

        Returns:
            The circuit of the edges that are marked `in_graph`. Another tool's scores give it no `effects`.

        Example:
            >>> circuit = interp.Circuit({"input->m0": -4.2, "m0->logits": 0.1})
            >>> interp.Circuit.load(circuit.save("circuit.json")).effects
            {'input->m0': -4.2, 'm0->logits': 0.1}
        """
        file = read_circuit(Path(path).expanduser())
        added, values = file.normscope, file.values
        if added.heads is not None:
            return cls.of_heads({parse_head(name): places for name, places in added.heads.items()}, file.graph)
        circuit = cls(sorted(file.kept, key=lambda name: -abs(values.get(name, 0))), file.graph)
        circuit._values, circuit._meaning, circuit._chosen_on = values, added.meaning, frozenset(added.chosen_on)
        circuit.stability = math.nan if added.stability is None else added.stability
        return circuit

    def __len__(self) -> int:
        return len(self.edges)

    def __iter__(self) -> Iterator[str]:
        return iter(self.edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Circuit) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @property
    def _content(self) -> str:
        return repr(sorted(self.edges) if self.heads is None else self.heads)

    def __repr__(self) -> str:
        size = f"{len(self)} edges" if self.heads is None else f"{len(self.heads)} heads"
        return f"<Circuit of {size}, {hashlib.sha256(self._content.encode()).hexdigest()[:12]}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.plot())
