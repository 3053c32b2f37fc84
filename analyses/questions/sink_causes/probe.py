"""Find the huge channels and their writers at position 0, and then run each intervention."""

from collections.abc import Collection, Iterator, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.questions.sink_causes.passes import (
    INTERVENTIONS,
    UNTOUCHED,
    SinkPass,
    edits_for,
    middle_layer,
)
from interp import processes
from interp.components import neuron_name
from interp.data.batches import Batch
from interp.models.architecture.changed_norms import NormRecord
from interp.models.architecture.norms import precise
from interp.models.lens.packed_blocks import blocks_of
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows

#: A token is huge if the chosen channels alone are this many times as long as its document's median residual.
HUGE = 5
_LISTED = 20  # The channels and the writers in their tables, unless more are chosen.

EFFECTS = {
    "attention": ratio("attention", range=ranges.ZERO_TO_ONE),
    "sink_left": ratio("attention", "untouched_attention", 100, range=ranges.NON_NEGATIVE),
    "first_norm": ratio("first_norm", range=ranges.NON_NEGATIVE),
    "loss_change": ratio("loss_change", "predictions"),
}


def _largest(values: Float[Tensor, " entry"], chosen: int) -> list[int]:
    return values.argsort(descending=True, stable=True)[: max(chosen, _LISTED)].tolist()


class SinkProbe(Probe):
    def __init__(self, context: Context, layers: Sequence[int], channels: int, writers: int) -> None:
        self.context, self.model, self.layers = context, context.model, layers
        residual, activations = self._first_token_means()
        #: What a unit of each neuron's activation writes along the first token's mean residual.
        self.along = self._written_along(residual / residual.norm())
        self.channels, self.chosen_channels = _largest(residual.abs(), channels), channels
        flat = _largest((activations * self.along).flatten(), writers)
        self.writers, self.chosen_writers = [divmod(index, self.along.shape[1]) for index in flat], writers
        self.edits = edits_for(self.model, self.channels[:channels], self.writers[:writers])

    def _batches(self, stage: str, finished: Collection[int] = ()) -> Iterator[Batch]:
        """A lone token has no later query, so it is left out."""
        for batch in self.context.batches(stage):
            if units := [unit for unit in batch.units if len(unit.tokens) > 1 and unit.number not in finished]:
                yield Batch.of(units, self.model.device)

    def _first_token_means(self) -> tuple[Float[Tensor, " d_model"], Float[Tensor, "layer neuron"]]:
        """The middle residual and the neurons up to it. Position 0 sees no other, so only that token is run."""
        model, depth = self.model, middle_layer(self.model) + 1
        residual = torch.zeros(model.d_model, dtype=torch.float64)
        neurons = torch.zeros(depth, model.architecture.d_mlp, dtype=torch.float64)
        for batch in self._batches("first tokens"):
            run = SinkPass(model, Batch(batch.units, batch.tokens[:, :1], batch.lengths), (), NormRecord())
            residual += run.run(depth)[:, 0].cpu().double().sum(0)
            neurons += torch.stack(run.first_neurons, 1).cpu().double().sum(0)
        count = sum(len(unit.tokens) > 1 for unit in self.context.units)
        return processes.summed(residual) / count, processes.summed(neurons) / count

    def _written_along(self, direction: Float[Tensor, " d_model"]) -> Float[Tensor, "layer neuron"]:
        along = []
        for block in blocks_of(self.model)[: middle_layer(self.model) + 1]:
            weight, norm = precise(block.mlp_writer.weight), block.norm_after("mlp")
            landed = norm.centre(weight) * norm.gain if norm else weight
            along.append(landed.cpu().double() @ direction)
        return torch.stack(along)

    def _tokens(self, batch: Batch, middle: Float[Tensor, "row position d_model"]) -> Iterator[pd.DataFrame]:
        """Each document's first token, its largest later one, and any others that are huge."""
        sizes = middle[..., self.channels[: self.chosen_channels]].norm(dim=-1).cpu().double()
        for unit, size, norm in zip(batch.units, sizes, middle.norm(dim=-1).cpu().double(), strict=True):
            size = size[: len(unit.tokens)]
            times = size / norm[1 : len(size)].quantile(0.5)
            huge = times >= HUGE
            kept = sorted({0, 1 + int(size[1:].argmax()), *huge.nonzero()[:, 0].tolist()})
            names = {
                "unit": unit.number,
                "position": kept,
                "token": self.model.encoder.labels(unit.tokens[kept].tolist()),
            }
            columns = {"size": size, "times_median": times, "huge": huge}
            yield pd.DataFrame(names | {name: values[kept].numpy() for name, values in columns.items()})

    def _found(self, batch: Batch, run: SinkPass) -> Rows:
        """The untouched pass's channels, writers and tokens."""
        later, listed = batch.real & (batch.positions > 0), run.middle[..., self.channels]
        channels = {
            "value": listed[:, 0],
            "later": batch.sum_rows(listed[later], later),
            "count": later.sum(1)[:, None],
        }
        layers, neurons = map(list, zip(*self.writers, strict=True))
        written = torch.stack(run.first_neurons, 1)[:, layers, neurons].cpu() * self.along[layers, neurons]
        tokens = pd.concat(self._tokens(batch, run.middle), ignore_index=True)
        huge = tokens["unit"][tokens["huge"] & (tokens["position"] > 0)]
        later_huge = torch.tensor([(huge == unit.number).any() for unit in batch.units])
        return {
            "channels": batch.frame({"rank": range(1, len(self.channels) + 1)}, channels),
            "writers": batch.frame({"rank": range(1, len(self.writers) + 1)}, {"value": written}),
            "tokens": tokens,
            "documents": batch.frame({}, {"later_huge": later_huge}),
        }

    def _measure(self, batch: Batch) -> Rows:
        record = NormRecord(self.context.norms)
        untouched = SinkPass(self.model, batch, self.layers, record)
        measured = [untouched.measure()]
        measured += [SinkPass(self.model, batch, self.layers, record, edit).measure() for edit in self.edits.values()]
        loss, attention, first_norm = (torch.stack(column, 1) for column in zip(*measured, strict=True))
        columns = {
            "loss": loss,
            "loss_change": loss - loss[:, :1],
            "predictions": batch.predicting.sum(1)[:, None],
            "attention": attention,
            "untouched_attention": attention[:, :1],
            "first_norm": first_norm,
        }
        interventions = batch.frame({"intervention": [UNTOUCHED, *self.edits]}, columns)
        return {"interventions": interventions, **self._found(batch, untouched)}

    def revisit(self) -> Iterator[Rows]:
        def measure(finished: Collection[int]) -> Iterator[tuple[list[int], Rows]]:
            for batch in self._batches("interventions", finished):
                yield [unit.number for unit in batch.units], self._measure(batch)

        return (rows for _, rows in self.context.resumed(measure, self.channels, self.writers))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        effects = sample.table("interventions", ["intervention"], **EFFECTS)
        effects["order"] = effects["intervention"].map(INTERVENTIONS.index)
        channels = sample.table("channels", ["rank"], value="value", later=ratio("later", "count"))
        channels.insert(0, "channel", [self.channels[rank - 1] for rank in channels["rank"]])
        writers = sample.table("writers", ["rank"], value="value")
        writers.insert(0, "neuron", [neuron_name(*self.writers[rank - 1]) for rank in writers["rank"]])
        return {
            "interventions": effects.sort_values("order", ignore_index=True),
            "channels": channels.assign(chosen=channels["rank"] <= self.chosen_channels),
            "writers": writers.assign(chosen=writers["rank"] <= self.chosen_writers),
            "tokens": sample.restrict(sample["tokens"]).sort_values(["unit", "position"], ignore_index=True),
        }
