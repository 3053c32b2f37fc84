"""What the analyses of neurons share: means over the input without a row for each input, and a twin's added neurons."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp import processes
from interp.data.batches import Tokenised
from interp.results import splits
from interp.results.intervals import MOST_BLOCKS, UnitStatistics, independent_groups, mean_intervals
from interp.runner import Context, provenance


def first_added(context: Context) -> int | None:
    """The first of the neurons that a twin's recipe added to each MLP. The original's own all come before it."""
    added = (context.model.origin.twin or {}).get("added_neurons")
    return added["first"] if added and added["count"] else None


def added_note(table: str) -> str:
    return (
        "† Each MLP has neurons that the twin's recipe added, and its effect includes theirs. Their part is built in, "
        f"and so not a finding. The table `{table}` gives it apart."
    )


def neuron_rows(context: Context, layers: Sequence[int]) -> pd.DataFrame:
    """A row for each neuron of some layers. Its `basis` is "built in" if a twin's recipe added it."""
    width = context.model.architecture.d_mlp
    rows = pd.MultiIndex.from_product([layers, range(width)], names=["layer", "neuron"]).to_frame(index=False)
    return rows.assign(basis=np.where(rows["neuron"] < (first_added(context) or width), "measured", "built in"))


class NeuronMeans:
    """The mean over the input of one value for each neuron, with intervals.

    Inputs are summed in blocks of whole groups, as `UnitStatistics` sums them, so memory stops growing with the input.
    """

    def __init__(self, context: Context, by: str | None) -> None:
        units = provenance.inputs_table(Tokenised(context.units))
        level = pd.factorize(splits.levels(units, by))[0] if by else 0
        self._sharded, self._bin = context.sharded, independent_groups(units) % MOST_BLOCKS + MOST_BLOCKS * level
        self._sums: dict[int, Float[np.ndarray, " 1+neuron"]] = {}  # The count, and then each neuron's sum.

    def add(self, unit: int, total: Float[np.ndarray, " neuron"], count: float = 1) -> None:
        """`total` is the sum of the values of an input that counts `count` times, as a document's tokens do."""
        self._accumulate(self._bin[unit], np.append(count, total))

    def _accumulate(self, number: int, sums: np.ndarray) -> None:
        self._sums[number] = self._sums.get(number, 0) + sums

    def finish(self) -> None:
        """Join what every process has added."""
        if self._sharded:
            shares, self._sums = processes.gathered([self._sums]), {}
            for number, sums in (entry for share in shares for entry in share.items()):
                self._accumulate(number, sums)

    @property
    def overall(self) -> Float[np.ndarray, " neuron"]:
        sums = sum(self._sums[number] for number in sorted(self._sums))
        return np.asarray(sums)[1:] / np.asarray(sums)[0]

    def columns(self, name: str, sample: UnitStatistics) -> dict[str, np.ndarray]:
        """`name`, `name_low` and `name_high` over the sample's inputs."""
        blocks: dict[int, np.ndarray] = {}
        for number in sorted(self._sums.keys() & set(self._bin[sample.hashes.index])):
            blocks[number % MOST_BLOCKS] = blocks.get(number % MOST_BLOCKS, 0) + self._sums[number]
        sums = np.stack([blocks.pop(block) for block in sorted(blocks)])
        return dict(zip([name, f"{name}_low", f"{name}_high"], mean_intervals(sums[:, 1:], sums[:, 0]), strict=True))
