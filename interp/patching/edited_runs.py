"""One group's runs under edits: a vector is added, the component along one is replaced, or some parts of a site are.

An edit moves the activation of the *changed* run, so each sees what the earlier ones did. At strength s,

    x ← x + s · displacement(x)
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.components import Component
from interp.models.architecture.changed_norms import Key
from interp.models.architecture.description import Architecture
from interp.patching.metrics import MetricFunction, Score
from interp.patching.passes import Passes, Recording
from interp.patching.sites import SITES, Activation, Site

#: The site of each kind of component.
COMPONENT_SITES = {"head": SITES["z"], "mlp": SITES["mlp_out"], "neuron": SITES["neurons"]}
ColumnMask = Bool[Tensor, "pair column"]


@dataclass(frozen=True)
class PlacedEdit(ABC):
    """An edit in one layer, laid out for one group."""

    site: Site
    layer: int
    where: ColumnMask

    @property
    def key(self) -> Key:
        return self.site.name, self.layer

    @abstractmethod
    def displacement(self, x: Activation, rows: "EditedRows", source: Recording) -> Activation: ...

    def _gap(self, x: Activation, rows: "EditedRows", source: Recording) -> Activation:
        """The way from `x` to its replacement. A token that has none stays."""
        last = slice(-x.shape[1], None)
        gap = source.sites[self.key][rows.pair, last] - x
        return gap if source.present is None else gap.where(source.present[rows.pair, last, None], 0)


@dataclass(frozen=True)
class Addition(PlacedEdit):
    vectors: Float[Tensor, "draw pair width"]

    def displacement(self, x: Activation, rows: "EditedRows", source: Recording) -> Activation:
        return self.vectors[rows.draw, rows.pair, None].to(x)


@dataclass(frozen=True)
class DirectionSwap(PlacedEdit):
    vectors: Float[Tensor, "draw pair width"]

    def displacement(self, x: Activation, rows: "EditedRows", source: Recording) -> Activation:
        unit = torch.nn.functional.normalize(self.vectors[rows.draw, rows.pair, None].to(x), dim=-1, eps=1e-30)
        return (self._gap(x, rows, source) * unit).sum(-1, keepdim=True) * unit


@dataclass(frozen=True)
class PartSwap(PlacedEdit):
    parts: Bool[Tensor, " part"]

    def displacement(self, x: Activation, rows: "EditedRows", source: Recording) -> Activation:
        return self.site.write(torch.zeros_like(x), self._gap(x, rows, source), self.parts.expand(*x.shape[:2], -1))


def part_swaps(components: Iterable[Component], where: ColumnMask, architecture: Architecture) -> list[PlacedEdit]:
    """The edits that replace some heads, MLPs and neurons."""
    numbers = defaultdict(list)
    for component in components:
        numbers[COMPONENT_SITES[component.kind], component.layer].append(component.number)
    swaps: list[PlacedEdit] = []
    for (site, layer), chosen in numbers.items():
        parts = where.new_zeros(site.parts(architecture))
        parts[chosen] = True
        swaps.append(PartSwap(site, layer, where, parts))
    return swaps


@dataclass(frozen=True)
class EditedRows:
    """Each row is one changed pass, which applies all the edits at one strength, with one `draw` of their vectors."""

    edits: Sequence[PlacedEdit]
    pair: Int[Tensor, " row"]
    strength: Float[Tensor, " row"]
    draw: Int[Tensor, " row"]

    def __getitem__(self, rows: Tensor | slice) -> "EditedRows":
        return replace(self, pair=self.pair[rows], strength=self.strength[rows], draw=self.draw[rows])

    @property
    def column(self) -> Int[Tensor, " row"]:
        return torch.stack([edit.where for edit in self.edits]).any(0).int().argmax(1)[self.pair]

    @property
    def first_layer(self) -> Int[Tensor, " row"]:
        return torch.full_like(self.pair, min(edit.layer for edit in self.edits))

    @property
    def keys(self) -> list[Key]:
        return list(dict.fromkeys(edit.key for edit in self.edits))

    def apply(self, architecture: Architecture, key: Key, source: Recording, x: Tensor) -> Tensor:
        for edit in (edit for edit in self.edits if edit.key == key):
            flat = x.flatten(2)
            moved = flat + self.strength.to(x)[:, None, None] * edit.displacement(flat, self, source)
            x = moved.where(edit.where[self.pair, -x.shape[1] :, None], flat).view(x.shape)
        return x


class EditedRuns:
    """One group's untouched run, which every edited one shares. `replaced` has the sites at which a value is needed."""

    def __init__(self, passes: Passes, metric: str | MetricFunction, replaced: Collection[str]) -> None:
        self.passes, self.clean = passes, passes.run(passes.embedded["clean"], replaced)
        self.source = passes.replacing(self.clean, replaced) if replaced else Recording()
        self.score = Score(metric, passes.model.unembed, passes.pairs, self.clean.final)
        self.everyone = torch.arange(len(passes.pairs), device=passes.model.device)
        self.untouched: Float[Tensor, " pair"] = self.score(self.clean.final, self.everyone)
        self.everywhere: ColumnMask = self.everyone.new_ones(len(passes.pairs), passes.width, dtype=torch.bool)

    def edited(
        self, edits: Sequence[PlacedEdit], strengths: Sequence[float] = (1.0,), draws: int = 1
    ) -> Float[Tensor, "pair draw strength"]:
        """The metric after the edits. At strength 0 it is the untouched run's, exactly."""
        values = self.untouched[:, None, None].repeat(1, draws, len(strengths))
        strength = values.new_tensor(strengths)
        pair, draw, index = (strength != 0).expand_as(values).nonzero().T
        if edits and len(pair):
            changes = EditedRows(edits, pair, strength[index], draw)
            for rows, final in self.passes.patched(self.clean, self.source, changes):
                values[pair[rows], draw[rows], index[rows]] = self.score(final, pair[rows]).to(values)
        return values
