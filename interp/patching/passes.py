"""Run a group of prompt pairs, and run them again with activations of one prompt put into the other.

A group is laid out as `layout` describes, and a column here is one of the last `width` of the layout's.
`partial_passes` has the fast way to do it, and `hooked_passes` the way on which the user's hooks fire.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import Unit
from interp.data.pairs import Pair
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import Key, NormMode, NormRecord
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model
from interp.models.memory import token_budget
from interp.patching.layout import Layout
from interp.patching.means import NO_KIND
from interp.patching.metrics import Final
from interp.patching.replacement import Replacement


@dataclass
class Recording:
    """One unpatched pass. A site's gradient is the gradient with respect to its `handle`."""

    final: Final = field(init=False)
    sites: dict[Key, Float[Tensor, "pair column width"]] = field(default_factory=dict)
    handles: dict[Key, Tensor] = field(default_factory=dict)
    inputs: list[Residual] = field(default_factory=list)  # Of each block, from which a patched pass resumes.
    steps: dict[Key, tuple[Tensor, ...]] = field(default_factory=dict)
    pasts: list[KeyValues] = field(default_factory=list)
    record: NormRecord = field(default_factory=NormRecord)
    #: In a source of replacements, the tokens for which it has one, if that is not all. The others are left alone.
    present: Bool[Tensor, "pair column"] | None = None

    def has(self, pair: Int[Tensor, " row"], columns: slice) -> Bool[Tensor, "row column"] | bool:
        return True if self.present is None else self.present[pair, columns]


def _filled(sites: dict[Key, Tensor], present: Bool[Tensor, "pair column"], base: Recording) -> Recording:
    return Recording({key: x.where(present[..., None], base.sites[key]) for key, x in sites.items()}, present=present)


class ChangedRows(Protocol):
    """Changed passes, one in each row. `Patches` and `EditedRows` are the two kinds."""

    @property
    def pair(self) -> Int[Tensor, " row"]: ...

    @property
    def column(self) -> Int[Tensor, " row"]:
        """No earlier column is changed."""

    @property
    def first_layer(self) -> Int[Tensor, " row"]: ...

    @property
    def keys(self) -> list[Key]:
        """The sites and layers that some row changes."""

    def __getitem__(self, rows: Tensor | slice) -> Self: ...

    def apply(self, architecture: Architecture, key: Key, source: Recording, x: Tensor) -> Tensor:
        """Change the activation `x`, which has the first of the rows and the last of the columns."""


class Passes(ABC):
    """Passes over one group of pairs or documents. `norms` is what the norms do in the changed ones."""

    width: int
    #: The first block's input for "clean" and, if the replacement is a prompt as long, for "corrupt".
    embedded: dict[str, Residual]
    #: Each pair's first column that a replacement can change.
    first: Int[Tensor, " pair"]
    #: Whether only the last block's keys and values can carry another position to the answer.
    causal: bool

    def __init__(
        self, model: Model, pairs: Sequence[Unit], metric: object, replacement: Replacement | None, norms: NormMode
    ) -> None:
        self.model, self.pairs, self.metric, self.norms = model, pairs, metric, norms
        self.replacement, self.layout = replacement or Replacement(), Layout(model, pairs, metric)
        self.budget = token_budget(model.architecture, model.device, self.layout.length)  # Tokens in one patched pass.
        clean, self.attention = self.layout.embed([pair.tokens for pair in pairs])
        self.embedded = {"clean": clean}
        self.uneven = any(map(self.replacement.surplus, pairs))
        if self.replacement.from_prompt and not self.uneven:
            self.embedded["corrupt"] = self.layout.embed([self.replacement.prompt(pair) for pair in pairs])[0]

    @property
    def end(self) -> int:
        """The column after the prompts' last token."""
        return self.width - self.layout.tail

    def by_column(self, values: Sequence[np.ndarray], padding: int, tail: Tensor | int) -> Int[Tensor, "pair column"]:
        """Lay out a number for each token of each prompt."""
        table = torch.full((len(values), self.layout.length), padding)
        table[:, self.layout.prompt :] = tail
        for row, own in zip(table, values, strict=True):
            row[self.layout.prompt - len(own) : self.layout.prompt] = torch.as_tensor(own)
        return table[:, -self.width :].to(self.model.device)

    def columns_of(self, positions: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The columns of some positions of each prompt. That is -1 for a position before them, or a negative one."""
        starts = [self.end - len(pair.tokens) for pair in self.pairs]
        return [np.where(at < 0, -1, at + start).clip(min=-1) for at, start in zip(positions, starts, strict=True)]

    @property
    def partners(self) -> list[np.ndarray]:
        """For each token, the position in the replacement's prompt that stands for it, or -1."""
        return [x.partners if self.uneven and isinstance(x, Pair) else np.arange(len(x.tokens)) for x in self.pairs]

    @cached_property
    def _swapped(self) -> "Passes":
        pairs = [pair.swapped for pair in self.pairs if isinstance(pair, Pair)]
        return type(self)(self.model, pairs, self.metric, self.replacement, self.norms)

    def of_prompt(self, name: str) -> tuple["Passes", Residual]:
        """The passes that run "clean" or "corrupt", and its embedding. Prompts of another length have their own."""
        if name == "corrupt" and self.uneven:
            return self._swapped, self._swapped.embedded["clean"]
        return self, self.embedded[name]

    def aligned(self, source: Recording, passes: "Passes", base: Recording) -> Recording:
        """`source`, a run of `passes`, with each activation in its partner's column here, and `base`'s in the rest."""
        if passes is self:
            return source
        columns = self.by_column(passes.columns_of(self.partners), -1, torch.arange(passes.end, passes.width))
        rows = torch.arange(len(columns), device=columns.device)[:, None]
        return _filled({key: x[rows, columns] for key, x in source.sites.items()}, columns >= 0, base)

    def replacing(self, clean: Recording, sites: Collection[str]) -> Recording:
        """The activations that take the place of the clean run's, at `sites`."""
        if self.replacement.from_prompt:
            passes, embedded = self.of_prompt("corrupt")
            return self.aligned(passes.run(embedded, sites), passes, clean)
        own = {key: x for key, x in clean.sites.items() if key[0] in sites}
        if not (means := self.replacement.means):
            return Recording({key: x.new_zeros(()).expand_as(x) for key, x in own.items()})
        kinds = self.by_column([means.kinds(pair) for pair in self.pairs], NO_KIND, means.of_answers)
        return _filled({key: means.values[key].to(x)[kinds] for key, x in own.items()}, kinds != NO_KIND, clean)

    @abstractmethod
    def run(
        self,
        embedded: Residual,
        sites: Collection[str],
        *,
        relevance: bool = False,
        steps: bool = False,
        untouched: Recording | None = None,
    ) -> Recording:
        """Read `sites`, with handles if gradients are on.

        `steps` keeps what a linearised pass expands about. With `untouched`, this is a changed run of that one.
        """

    @abstractmethod
    def patched(
        self, base: Recording, source: Recording, patches: ChangedRows, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        """Some rows of `patches` at a time, and their outputs. Steps of the `linear` kinds become their tangents."""
