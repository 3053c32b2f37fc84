"""Every edge's effect, summed within folds of the pairs, so that memory does not grow with their number."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from interp import processes
from interp.circuits.folds import deal_folds
from interp.circuits.search import Edges
from interp.data.batches import Unit


class FoldSums:
    """Under `by=`, each value of that column has sums of its own."""

    def __init__(self, units: Sequence[Unit], by: str | None, edges: int) -> None:
        self.edges = edges
        self.prompts = {unit.number: unit.identity.text for unit in units}
        self.folds = deal_folds(units)
        wanted = {by.strip().casefold(), by.strip().casefold().removeprefix("input_")} if by else set()

        def level(unit: Unit) -> str:
            cells = {"group": unit.group, **unit.extras}
            return repr([cell for name, cell in cells.items() if name.strip().casefold() in wanted])

        self._levels = {unit.number: level(unit) for unit in units}
        self._sums: dict[tuple[str, str, int], Float[np.ndarray, " edge"]] = {}

    def add(
        self, name: str, pairs: Sequence[Unit], effects: Float[np.ndarray, "pair edge"], edges: Edges | slice
    ) -> None:
        for pair, own in zip(pairs, effects, strict=True):
            key = name, self._levels[pair.number], self.folds[pair.number]
            self._sums.setdefault(key, np.zeros(self.edges))[edges] += own

    def join(self, names: Collection[str]) -> None:
        """Add the other processes' sums, once all have finished with these estimators."""
        own = [(key, self._sums.pop(key)) for key in list(self._sums) if key[0] in names]
        for key, sums in processes.gathered(own):
            self._sums[key] = self._sums.get(key, 0) + sums

    def by_fold(self, name: str, units: Collection[int] | None = None) -> Float[np.ndarray, "fold edge"]:
        """The sums over all pairs, or over the levels that `units` have."""
        levels = {self._levels[unit] for unit in (self._levels if units is None else units)}
        own = [(key[2], sums) for key, sums in self._sums.items() if key[0] == name and key[1] in levels]
        total = np.zeros((max(self.folds.values()) + 1, self.edges))
        for fold, sums in own:
            total[fold] += sums
        return total
