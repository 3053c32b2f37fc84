"""The mean activations that `ablation="mean"` and `"position_mean"` put in place of a token's own.

Tokens are sorted into *kinds*, and each kind has one mean at each site and layer.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp import processes
from interp.data.batches import Batch, Unit, pad
from interp.data.pairs import Pair
from interp.models.architecture.changed_norms import Key
from interp.models.lens.model import Model, Tap

Kinds = Int[np.ndarray, " position"]
#: The kind of padding, and of any other token that has no mean.
NO_KIND = 0


class Means(ABC):
    kind_count: int
    #: The kind of the tokens of an answer phrase.
    of_answers: int
    values: dict[Key, Float[Tensor, "kind width"]]

    @abstractmethod
    def kinds(self, unit: Unit) -> Kinds:
        """Which mean takes the place of each of a unit's tokens."""

    def averaged(self, unit: Unit) -> tuple[Unit, Kinds]:
        """The tokens that a unit brings to the means, and their kinds."""
        return unit, self.kinds(unit)

    @property
    def notes(self) -> list[str]:
        return []

    def measure(self, model: Model, sites: Collection[str], batches: Iterable[Batch]) -> None:
        """Take the means in one pass over `Context.batches`."""
        totals: dict[str, Tensor] = {}
        for batch in batches:
            units, kinds = zip(*map(self.averaged, batch.units), strict=True)
            kind = pad(kinds, model.device).flatten()

            def add(x: Tensor, kind: Tensor = kind) -> Tensor:
                tokens = x.flatten(2).flatten(0, 1)
                return tokens.new_zeros(self.kind_count, tokens.shape[1]).index_add_(0, kind, tokens)

            sums = model.capture(Batch.of(units, model.device), [{site: Tap(site, keep=add) for site in sites}])[0]
            found = {site: torch.stack(sums[site]) for site in sites}
            found["count"] = kind.cpu().bincount(minlength=self.kind_count)[:, None]
            totals = {name: totals.get(name, 0) + x.cpu().double() for name, x in found.items()}
        shares = [share for share in processes.gathered([totals]) if share]
        totals = {name: torch.stack([share[name] for share in shares]).sum(0) for name in shares[0]}
        means = {site: totals[site] / totals["count"].clamp(min=1) for site in sites}
        self.values = {(site, layer): mean for site in sites for layer, mean in enumerate(means[site])}


class TokenMeans(Means):
    """One mean over all the tokens of the clean prompts or documents, and another for their first.

    The first token's activations are often tens of times larger than all others, so one mean would be wrong both there
    and everywhere else.
    """

    kind_count, of_answers = 3, 2

    def kinds(self, unit: Unit) -> Kinds:
        return 1 + np.arange(len(unit.tokens)).clip(max=1)


def _places(unit: Unit) -> list[str | int]:
    roles = unit.roles if isinstance(unit, Pair) else {}
    return [roles.get(position, position) for position in range(len(unit.tokens))]


def _is_paired(unit: Unit) -> bool:
    return isinstance(unit, Pair) and unit.corrupt is not None


class PositionMeans(Means):
    """A mean for each role, and for each position of the tokens that have none (Wang et al., arXiv 2211.00593).

    Where pairs have corrupt prompts, the means are over those: each corrupt token counts at its partner's place.
    """

    of_answers = NO_KIND

    def __init__(self, units: Sequence[Unit]) -> None:
        self._paired = any(map(_is_paired, units))
        self._counts = Counter(place for unit in units for place in self._averaged_places(unit) if place is not None)
        self._kinds = {place: kind for kind, place in enumerate(self._counts, NO_KIND + 1)}
        self.kind_count = 1 + len(self._kinds)

    def _averaged_places(self, unit: Unit) -> list[str | int | None]:
        places = _places(unit)
        if self._paired and isinstance(unit, Pair):
            return [places[partner] if partner >= 0 else None for partner in unit.swapped.partners]
        return [*places]

    def _kinds_of(self, places: Sequence[str | int | None]) -> Kinds:
        return np.array([NO_KIND if place is None else self._kinds.get(place, NO_KIND) for place in places])

    def kinds(self, unit: Unit) -> Kinds:
        return self._kinds_of(_places(unit))

    def averaged(self, unit: Unit) -> tuple[Unit, Kinds]:
        read = unit.swapped if self._paired and isinstance(unit, Pair) else unit
        return read, self._kinds_of(self._averaged_places(unit))

    @property
    def notes(self) -> list[str]:
        alone = sum(count == 1 for count in self._counts.values())
        if self._paired or not alone:
            return []
        return [
            f"{alone:,} of {self._counts.total():,} tokens are the only one at their position or role. Their mean is "
            "their own activation, so they are not ablated. Give inputs of like length, or use ablation='mean'."
        ]
