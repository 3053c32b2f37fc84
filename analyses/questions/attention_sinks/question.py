"""Each head's attention to the first token, and the share of heads that pass a threshold."""

import math
from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.models.lens.model import Activations, Tap
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines
from interp.runner import Context, Options, Probe, Question, Rows

_THRESHOLDS = [step / 20 for step in range(20)]
_RATES = {name: ratio(name, range=ranges.PROPORTION) for name in ("sink_rate", "sink_rate_per_query")}
#: Query 0 attends only to itself. In a document of T tokens that alone gives every head a mean of 1/T.
_LONG_ENOUGH = {"long_enough": [True]}
_LABELS = {
    "attention": "Mean attention to position 0",
    "sink_rate": "Sink rate (fraction of heads)",
    "sink_rate_per_query": "Sink rate per query (fraction)",
    "threshold": "Threshold on attention to position 0",
}


class SinkOptions(Options):
    threshold: float


class AttentionSinks(Question):
    options: SinkOptions
    sharded = True

    @property
    def presentation(self) -> Presentation:
        return Presentation(
            name="attention_sinks",
            title="Attention sinks",
            measures="A head counts as a sink when its attention to the first token is above "
            f"{self.options.threshold:g}, either on average over a document or query by query.",
            reading="A high rate means that many heads rest on the first token; it falls as documents get longer, so "
            "compare rates only at one length.",
            metrics=[
                Metric(
                    "sink_rate",
                    "Sink rate",
                    stats="heads",
                    top="sink_rate",
                    where=_LONG_ENOUGH,
                    range=ranges.PROPORTION,
                ),
                Metric(
                    "sink_rate_per_query",
                    "Sink rate per query",
                    stats="heads",
                    top="sink_rate_per_query",
                    range=ranges.PROPORTION,
                ),
            ],
            headline=["sink_rate"],
            components=[
                Metric(
                    "attention",
                    "Heads' attention to position 0",
                    stats="heads",
                    top="attention",
                    by=["layer", "head"],
                    range=ranges.ZERO_TO_ONE,
                )
            ],
            labels=_LABELS,
            views=[
                Heatmap(
                    name="heads", title="Attention to the first token", x="head", y="layer", value="attention", floor=1
                ),
                Lines(name="layers", title="Sink rate by layer", x="layer", y=list(_RATES), same_scale=True),
                Lines(
                    name="thresholds",
                    title="Sink rate against the threshold",
                    x="threshold",
                    y=list(_RATES),
                    same_scale=True,
                ),
            ],
            published="Baroni et al. give 55.3% with LayerNorm and 45.3% without, per query, on 512-token rows of the "
            "Pile. They name no model size, and their script compares GPT-2 Medium fine-tunes.",
        )

    def probe(self, context: Context) -> Probe:
        twin = context.model.origin.twin or {}
        if twin.get("silenced_neurons") and "marks" not in twin:
            context.notes.append("This twin's recipe rebuilds the original's sink, so its sinks are built in.")
        threshold, lengths = self.options.threshold, [len(unit.tokens) for unit in context.units]
        if single := lengths.count(1):
            context.notes.append(
                f"Inputs of one token are left out ({single}): a lone token can only attend to itself."
            )
        shortest = 1 / threshold if threshold else math.inf
        shortest = shortest if context.model.architecture.causal else 0
        if short := sum(1 < length < shortest for length in lengths):
            context.notes.append(
                f"sink_rate leaves out the inputs of fewer than 1 / threshold tokens ({short}). There, the first "
                "token's attention to itself would make every head a sink."
            )
        return _Sinks(threshold, shortest)


def _above(attention: Float[Tensor, "*shape"], threshold: float) -> Float[Tensor, "*shape"]:
    """NaN stays NaN. A plain comparison would count an overflowed head as one that is no sink."""
    return torch.where(attention.isnan(), attention, attention > threshold)


class _Sinks(Probe):
    def __init__(self, threshold: float, shortest: float) -> None:
        self.threshold, self.shortest = threshold, shortest
        self.taps = {"first": Tap("pattern", keep=lambda pattern: pattern[..., 0])}

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        first = torch.stack(activations["first"], 1).permute(0, 3, 1, 2)[batch.real]  # token, layer, head

        def mean(values: Float[Tensor, "token layer head"]) -> Float[Tensor, "row layer head"]:
            return batch.sum_rows(values, batch.real) / batch.lengths.cpu()[:, None, None]

        attention = mean(first)

        def rates(threshold: float) -> dict[str, Float[Tensor, "row layer head"]]:
            return {"sink_rate": _above(attention, threshold), "sink_rate_per_query": mean(_above(first, threshold))}

        swept = [rates(threshold) for threshold in _THRESHOLDS]
        curves = {name: torch.stack([at[name].mean((1, 2)) for at in swept], 1) for name in _RATES}
        heads = {"layer": range(first.shape[1]), "head": range(first.shape[2])}
        several, long_enough = batch.lengths > 1, (batch.lengths >= self.shortest)[:, None, None]
        columns = {"attention": attention, **rates(self.threshold), "long_enough": long_enough}
        return {
            "heads": batch.frame(heads, columns, several).astype({"long_enough": bool}),
            "thresholds": batch.frame({"threshold": _THRESHOLDS}, curves, several),
            "lengths": batch.frame({}, {"tokens": batch.lengths}),
        }

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        attention = ratio("attention", range=ranges.ZERO_TO_ONE)
        rates = _RATES | {"sink_rate": replace(_RATES["sink_rate"], where=_LONG_ENOUGH)}
        return {
            "heads": sample.table("heads", ["layer", "head"], attention=attention, **rates),
            "layers": sample.table("heads", ["layer"], attention=attention, **rates),
            "thresholds": sample.table("thresholds", ["threshold"], **_RATES),
        }
