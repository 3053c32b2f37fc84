"""How `score` is measured and presented."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from interp.data.batches import PREVIEW, Batch, Source
from interp.data.pairs import Pair, Prompts
from interp.models.architecture.description import Architecture
from interp.models.architecture.readout import logit_rows
from interp.patching.groups import Grouping
from interp.patching.metrics import MetricFunction, Score, has_wrong, label_of, prompts_for, prompts_or_ioi, saved_name
from interp.patching.replacement import Replacement
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Lines, Points
from interp.runner import Context, Options, Probe, Question, Rows

_PROMPTS = ["clean", "corrupt"]


class ScoreOptions(Options):
    metric: str | MetricFunction | None


class TaskScore(Question):
    options: ScoreOptions
    sharded = True

    @cached_property
    def _prompts(self) -> Prompts:
        return prompts_or_ioi(self.options.pairs, self.options.prompts, self.options.seed)

    @cached_property
    def metric(self) -> str | MetricFunction:
        return self.options.metric or ("logit_difference" if has_wrong(self._prompts) else "log_probability")

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | {"metric": saved_name(self.metric)}

    def source(self) -> Source:
        return prompts_for(self._prompts, self.metric, corrupt=False)

    @property
    def presentation(self) -> Presentation:
        measured, unit = label_of(self.metric)
        title = measured.capitalize() + " (nats)" * (unit == "nats")
        return Presentation(
            name="score",
            title="Task score",
            measures=f"Each prompt is run as it is, and scored by its {measured}.",
            reading="An intervention explains a task only if the checkpoint can do it, and if the corrupt prompts "
            "score clearly lower than the clean ones.",
            metrics=[
                Metric(
                    "clean",
                    f"Clean {measured}",
                    stats="clean",
                    top="value",
                    unit=unit,
                    range=ranges.of_score(self.metric),
                ),
                Metric(
                    "corrupt",
                    f"Corrupt {measured}",
                    stats="corrupt",
                    top="value",
                    unit=unit,
                    range=ranges.of_score(self.metric),
                ),
                Metric("gap", "Clean minus corrupt", stats="corrupt", top="gap", unit=unit),
                Metric(
                    "accuracy",
                    "Clean prompts answered correctly",
                    stats="clean",
                    top="correct",
                    range=ranges.PROPORTION,
                ),
            ],
            headline=["clean", "accuracy"],
            labels={"score": title, "clean": title, "order": "Prompts", "percentile": "Clean prompts, worst first (%)"},
            views=[
                Points(name="scores", title=f"Mean {measured}", x="order", y="score", ticks={"order": "prompts"}),
                Lines(name="distribution", title=f"Each clean prompt's {measured}", x="percentile", y="clean"),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("Scoring a task")

    def probe(self, context: Context) -> Probe:
        return _Scores(self.metric, context)


class _Scores(Probe):
    def __init__(self, metric: str | MetricFunction, context: Context) -> None:
        self.metric, self.context, self.model = metric, context, context.model
        self.pairs = {unit.number: unit for unit in context.units if isinstance(unit, Pair)}

    def _scored(self, grouping: Grouping, prompts: Sequence[Pair]) -> Iterator[pd.DataFrame]:
        unembed, device = self.model.unembed, self.model.device
        for passes in grouping.over([Batch.of(prompts, device)] if prompts else []):
            final, rows = (
                passes.run(passes.embedded["clean"], ()).final,
                torch.arange(len(passes.pairs), device=device),
            )
            pieces = final[:, 0].split(logit_rows(len(unembed.bias), device))
            tops = [unembed.without_gradient(piece).softmax(-1).max(-1) for piece in pieces]
            columns = {
                "value": Score(self.metric, unembed, passes.pairs, final)(final, rows),
                "correct": Score("log_probability", unembed, passes.pairs, final).correct(final, rows),
                "prediction_probability": torch.cat([top.values for top in tops]),
            }
            frame = pd.DataFrame({name: x.cpu().double().numpy() for name, x in columns.items()})
            predictions = self.model.encoder.pieces(torch.cat([top.indices for top in tops]).tolist())
            yield frame.assign(unit=[pair.number for pair in passes.pairs], prediction=predictions)

    def revisit(self) -> Iterator[Rows]:
        # Nothing is replaced, and zero ablation is the replacement that asks nothing of a pair.
        grouping = Grouping(self.model, self.context.units, self.metric, Replacement("zero"), "live")
        for batch in self.context.batches():
            rows = {"clean": pd.concat(self._scored(grouping, batch.units), ignore_index=True)}
            if corrupted := [replace(pair, tokens=pair.corrupt) for pair in batch.units if pair.corrupt is not None]:
                corrupt = pd.concat(self._scored(grouping, corrupted), ignore_index=True)[["unit", "value"]]
                clean = corrupt["unit"].map(rows["clean"].set_index("unit")["value"])
                rows["corrupt"] = corrupt.assign(gap=clean - corrupt["value"])
            yield rows

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        pairs = sample.restrict(sample["clean"]).rename(columns={"value": "clean"})
        if "corrupt" in sample.stats:
            pairs = pairs.merge(sample["corrupt"].rename(columns={"value": "corrupt"}), how="left")
            if missing := (~pairs["unit"].isin(sample["corrupt"]["unit"])).sum():
                self.context.notes.append(f"`corrupt` and `gap` leave out the {missing} pairs with no corrupt prompt.")
        pairs["prompt"] = [self.pairs[unit].text[-PREVIEW:] for unit in pairs["unit"]]
        pairs["correct"] = pairs["correct"] == 1
        columns = ["unit", "prompt", "clean", "corrupt", "gap", "correct", "prediction", "prediction_probability"]
        means = [
            sample.table(name, [], score=ratio("value", range=ranges.of_score(self.metric))).assign(prompts=name)
            for name in _PROMPTS
            if name in sample.stats
        ]
        scores = pd.concat(means, ignore_index=True).dropna(subset="score")
        ordered = pairs["clean"].sort_values(ignore_index=True).to_frame()
        return {
            "pairs": pairs.filter(columns).rename(columns={"unit": "pair"}),
            "scores": scores.assign(order=scores["prompts"].map(_PROMPTS.index)),
            "distribution": ordered.assign(percentile=100 * (ordered.index + 0.5) / len(ordered)),
        }
