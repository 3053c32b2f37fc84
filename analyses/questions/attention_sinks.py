"""How many heads park their attention on the first token?

With A[t] a head's attention from query t to position 0, and query 0 included:

    sink_rate           = mean over documents and heads of 1[mean over t of A[t] > threshold]
    sink_rate_per_query = mean over documents and heads of mean over t of 1[A[t] > threshold]

The first is Gu et al.'s definition. The second is what the code of Baroni et al. (arXiv 2507.02559) computes.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.data.texts import Texts
from interp.errors import NormscopeError
from interp.models.lens.model import Activations, Tap
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented

_THRESHOLDS = [step / 20 for step in range(20)]
_RATES = {"sink_rate": "sink_rate", "sink_rate_per_query": "sink_rate_per_query"}
_LABELS = {
    "attention": "Mean attention to position 0",
    "sink_rate": "Sink rate (fraction of heads)",
    "sink_rate_per_query": "Sink rate per query (fraction)",
    "threshold": "Threshold on attention to position 0",
}


@documented
def attention_sinks(
    models: Models, texts: Texts | None = None, *, threshold: float = 0.3, **options: Unpack[Options]
) -> Result:
    """The share of heads whose attention to position 0 is above `threshold`.

    Tables: `heads`, `layers` and `thresholds`. The rate falls as documents grow, so compare at one length.
    """
    settings = Settings.of(options)
    return answer(AttentionSinks(threshold), models, settings.text(texts), settings)


@dataclass(frozen=True)
class AttentionSinks(Question):
    threshold: float = 0.3
    sharded = True

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, Real) or not 0 <= float(self.threshold) <= 1:
            raise NormscopeError(f"threshold is an attention weight, from 0 to 1, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))

    @property
    def presentation(self) -> Presentation:
        return Presentation(
            "attention_sinks",
            "Attention sinks",
            f"A head counts as a sink when its attention to the first token is above {self.threshold:g}, either on "
            "average over a document or query by query.",
            "A high rate means that many heads rest on the first token; it falls as documents get longer, so compare "
            "rates only at one length.",
            metrics=[
                Metric("sink_rate", "Sink rate", "heads", "sink_rate"),
                Metric("sink_rate_per_query", "Sink rate per query", "heads", "sink_rate_per_query"),
            ],
            headline=["sink_rate"],
            components=[
                Metric("attention", "Heads' attention to position 0", "heads", "attention", by=["layer", "head"])
            ],
            views=[
                View(
                    "heads",
                    "heatmap",
                    "heads",
                    "Attention to the first token",
                    "head",
                    "layer",
                    _LABELS,
                    "attention",
                    floor=1,
                ),
                View("layers", "line", "layers", "Sink rate by layer", "layer", list(_RATES), _LABELS, same_scale=True),
                View(
                    "thresholds",
                    "line",
                    "thresholds",
                    "Sink rate against the threshold",
                    "threshold",
                    list(_RATES),
                    _LABELS,
                    same_scale=True,
                ),
            ],
            published="Baroni et al. give 55.3% with LayerNorm and 45.3% without, per query, on 512-token rows of the "
            "Pile. They name no model size, and their script compares GPT-2 Medium fine-tunes.",
        )

    def probe(self, context: Context) -> Probe:
        if (context.model.origin.twin or {}).get("silenced_neurons"):
            context.notes.append("This twin's recipe rebuilds the original's sink, so its sinks are built in.")
        return _Sinks(self.threshold)


def _above(attention: Float[Tensor, "*shape"], threshold: float) -> Float[Tensor, "*shape"]:
    """NaN stays NaN. A plain comparison would count an overflowed head as one that is no sink."""
    return torch.where(attention.isnan(), attention, attention > threshold)


class _Sinks(Probe):
    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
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
        return {
            "heads": batch.frame(heads, {"attention": attention, **rates(self.threshold)}),
            "thresholds": batch.frame({"threshold": _THRESHOLDS}, curves),
        }

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return {
            "heads": sample.table("heads", ["layer", "head"], attention="attention", **_RATES),
            "layers": sample.table("heads", ["layer"], attention="attention", **_RATES),
            "thresholds": sample.table("thresholds", ["threshold"], **_RATES),
        }
