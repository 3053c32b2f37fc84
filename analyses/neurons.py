"""What the analyses of neurons share: means without a row for each input, the largest rows, and a twin's neurons."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp import processes
from interp.components import neuron_name
from interp.data.batches import Tokenised
from interp.measures.written import added_neurons
from interp.results import splits
from interp.results.intervals import MOST_BLOCKS, UnitStatistics, independent_groups, mean_intervals
from interp.results.views import Points
from interp.runner import Context, provenance

#: What tables, views and metrics call the part of an MLP's effect that comes from the neurons that a twin added.
ADDED_NEURONS = "added_neurons"
ADDED_NOTE = (
    "† Each MLP's effect includes that of the neurons that the twin's recipe added. Their part is built in, and so not "
    f"a finding. The table `{ADDED_NEURONS}` gives it apart."
)
_FIRST_PREDICTION = (
    "† The twin's recipe rebuilt the prediction from a text's first token, and a change can spoil it by several nats. "
    "That part of an effect is built in, and it weighs less in longer texts."
)
_DRAWN = 15


def first_added(context: Context) -> int | None:
    """The first of the neurons that a twin's recipe added to each MLP. The original's own all come before it."""
    added = added_neurons(context.model.origin.twin)
    return added.start if added else None


def first_prediction_notes(context: Context) -> list[str]:
    """For a change that is scored on text, in a twin whose recipe rebuilt the sink."""
    return [_FIRST_PREDICTION] if (context.model.origin.twin or {}).get("silenced_neurons") else []


def neuron_rows(context: Context, layers: Sequence[int]) -> pd.DataFrame:
    """A row for each neuron of some layers. Its `basis` is "built in" if a twin's recipe added or silenced it."""
    width = context.model.architecture.d_mlp
    places = pd.MultiIndex.from_product([layers, range(width)], names=["layer", "neuron"])
    by_layer = (context.model.origin.twin or {}).get("silenced_neurons", {})
    silenced = [(int(layer), neuron) for layer, neurons in by_layer.items() for neuron in neurons]
    rows = places.to_frame(index=False)
    built_in = ~is_original(rows, context) | places.isin(silenced)
    return rows.assign(basis=np.where(built_in, "built in", "measured"))


def is_original(rows: pd.DataFrame, context: Context) -> pd.Series:
    """Whether each row's neuron is one that a twin shares with its original, under the same number."""
    return rows["neuron"] < (first_added(context) or np.inf)


def neuron_names(rows: pd.DataFrame) -> list[str]:
    return list(map(neuron_name, rows["layer"], rows["neuron"]))


def with_ranks(rows: pd.DataFrame, value: str, context: Context) -> pd.DataFrame:
    """The rows of the original neurons, with a `rank` for those whose `value` is largest in the baseline."""
    rows = rows[is_original(rows, context)]
    order = rows.loc[rows[value].abs().nlargest(_DRAWN).index, ["layer", "neuron"]].to_numpy().tolist()
    order = context.memo.setdefault(f"largest {value} {rows['layer'].nunique()} {len(rows)}", order)
    ranks = pd.DataFrame(order, columns=["layer", "neuron"]).assign(rank=range(len(order)))
    return rows.merge(ranks, how="left").assign(name=neuron_names)


def ranked_view(value: str, label: str, **view: Any) -> Points:
    """Draws the rows to which `with_ranks` gave a rank."""
    labels, ranks = {"rank": "Neuron", value: label}, list(range(_DRAWN))
    return Points(x="rank", y=value, ticks={"rank": "name"}, where={"rank": ranks}, labels=labels, **view)


class VectorMeans:
    """The mean over the input of a long vector, such as one value for each neuron, with intervals.

    Inputs are summed in blocks of whole groups, as `UnitStatistics` sums them, so memory stops growing with the input.
    """

    def __init__(self, context: Context, by: str | None) -> None:
        units = provenance.inputs_table(Tokenised(context.units))
        level = pd.factorize(splits.levels(units, by))[0] if by else 0
        self._sharded, self._bin = context.sharded, independent_groups(units) % MOST_BLOCKS + MOST_BLOCKS * level
        self._sums: dict[int, Float[np.ndarray, " 1+entry"]] = {}  # The count, and then each entry's sum.

    def add(self, unit: int, total: Float[np.ndarray, " entry"], count: float = 1) -> None:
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
    def overall(self) -> Float[np.ndarray, " entry"]:
        sums = np.asarray(sum(self._sums[number] for number in sorted(self._sums)))
        return sums[1:] / sums[0]

    def columns(self, name: str, sample: UnitStatistics) -> dict[str, np.ndarray]:
        """`name`, `name_low` and `name_high` over the sample's inputs."""
        blocks: dict[int, np.ndarray] = {}
        for number in sorted(self._sums.keys() & set(self._bin[sample.hashes.index])):
            blocks[number % MOST_BLOCKS] = blocks.get(number % MOST_BLOCKS, 0) + self._sums[number]
        sums = np.stack([blocks.pop(block) for block in sorted(blocks)])
        return dict(zip([name, f"{name}_low", f"{name}_high"], mean_intervals(sums[:, 1:], sums[:, 0]), strict=True))
