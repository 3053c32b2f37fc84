"""Run a group of prompt pairs, and run them again with activations of one prompt put into the other.

A group is laid out as `layout` describes, and a column here is one of the last `width` of the layout's.
`partial_passes` has the fast way to do it, and `hooked_passes` the way on which the user's hooks fire.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import Unit
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model
from interp.models.memory import token_budget
from interp.patching.frozen_norms import NormScales
from interp.patching.layout import Layout
from interp.patching.metrics import Final
from interp.patching.replacement import Replacement

HEAD_SITES = ("z", "q", "k", "v")

Key = tuple[str, int]  # A site or a step, and its layer.


def parts_of(site: str, architecture: Architecture) -> int:
    """How many heads a site has, or 1. With grouped-query attention, `k` and `v` have fewer than `q`."""
    return 1 if site not in HEAD_SITES else architecture.n_kv_heads if site in ("k", "v") else architecture.n_heads


@dataclass
class Run:
    """One unpatched pass. A site's gradient is the gradient with respect to its `handle`."""

    final: Final = field(init=False)
    sites: dict[Key, Float[Tensor, "pair column width"]] = field(default_factory=dict)
    handles: dict[Key, Tensor] = field(default_factory=dict)
    inputs: list[Residual] = field(default_factory=list)  # Of each block, from which a patched pass resumes.
    steps: dict[Key, tuple[Tensor, ...]] = field(default_factory=dict)
    pasts: list[KeyValues] = field(default_factory=list)
    scales: NormScales = field(default_factory=NormScales)  # Kept only if the norms are to be frozen.


@dataclass(frozen=True)
class Patches:
    """Each row is one patched pass, which replaces some parts of a site in one column, or in all (-1)."""

    site: str
    pair: Int[Tensor, " row"]
    column: Int[Tensor, " row"]
    parts: Bool[Tensor, "row layer part"]

    def __getitem__(self, rows: Tensor | slice) -> "Patches":
        return Patches(self.site, self.pair[rows], self.column[rows], self.parts[rows])

    @property
    def first_layer(self) -> Int[Tensor, " row"]:
        return self.parts.any(-1).int().argmax(-1)

    def apply(self, layer: int, source: Float[Tensor, "pair column width"], x: Tensor) -> Tensor:
        """Patch one layer's activation `x`, which has the first of the rows and the last of the columns."""
        rows = self.parts[: len(x), layer].any(-1).nonzero()[:, 0]
        if not len(rows):
            return x
        chosen, columns = self[rows], torch.arange(source.shape[1], device=x.device)[-x.shape[1] :]
        here = (chosen.column[:, None] == columns) | (chosen.column[:, None] < 0)
        where = (here[..., None] & chosen.parts[:, None, layer])[..., None]
        shape = (*where.shape[:3], -1)
        patched = torch.where(where, source[chosen.pair, -x.shape[1] :].reshape(shape), x[rows].reshape(shape))
        return x.index_copy(0, rows, patched.view(len(rows), *x.shape[1:]))


class Patcher(ABC):
    """Passes over one group of pairs or documents. With `frozen`, patched passes hold each norm's σ."""

    width: int
    #: The first block's input for "clean" and, if the replacement comes from a prompt, for "corrupt".
    embedded: dict[str, Residual]
    #: Each pair's first column that a replacement can change.
    first: Int[Tensor, " pair"]
    #: Whether only the last block's keys and values can carry another position to the answer.
    causal: bool

    def __init__(
        self, model: Model, pairs: Sequence[Unit], metric: object, replacement: Replacement | None, frozen: bool
    ) -> None:
        self.model, self.pairs, self.metric, self.frozen = model, pairs, metric, frozen
        self.replacement, self.layout = replacement or Replacement(), Layout(model, pairs, metric)
        self.budget = token_budget(model.architecture, model.device, self.layout.length)  # Tokens in one patched pass.
        clean, self.attention = self.layout.embed([pair.tokens for pair in pairs])
        self.embedded = {"clean": clean}
        if self.replacement.from_prompt:
            self.embedded["corrupt"] = self.layout.embed([self.replacement.prompt(pair) for pair in pairs])[0]

    @property
    def end(self) -> int:
        """The column after the prompts' last token."""
        return self.width - self.layout.tail

    def replacing(self, clean: Run, sites: Collection[str]) -> Run:
        """The activations that take the place of the clean run's, at `sites`."""
        if self.replacement.from_prompt:
            return self.run(self.embedded["corrupt"], sites)
        positions, constant = self.layout.positions, self.replacement.constant
        return Run({key: constant(*key, like, positions) for key, like in clean.sites.items() if key[0] in sites})

    @abstractmethod
    def run(
        self,
        embedded: Residual,
        sites: Collection[str],
        *,
        relevance: bool = False,
        steps: bool = False,
        hold: Run | None = None,
    ) -> Run:
        """Read `sites`, with handles if gradients are on.

        `steps` keeps what a linearised pass expands about. If norms are frozen, `hold` is the run whose σ they take.
        """

    @abstractmethod
    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        """Some rows of `patches` at a time, and their outputs. Steps of the `linear` kinds become their tangents."""
