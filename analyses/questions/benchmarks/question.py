"""Accuracy on lm-eval's tasks, for each checkpoint as it is and under each layer plan."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from interp.data.batches import Source
from interp.data.tasks.benchmarks import DEFINITIONS, Suite, task_sources
from interp.errors import UnsupportedError
from interp.models.architecture.description import Architecture
from interp.results import ranges
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation
from interp.results.views import Points
from interp.runner import Context, Probe, Question, Rows
from interp.runner.plan_sweep import UNMODIFIED, PlanGroup, Sweep, SweepOptions, case_table, sweep_views

_MARGIN = 0.05  # The least lead over chance that is divided by.
_SCORE = Metric("score", "", stats="items", top="score", range=ranges.PROPORTION)
_PERPLEXITY = Metric("perplexity", "", stats="lambada", top="loss", across="geometric", range=ranges.NON_NEGATIVE)
_NORMALISED = Metric("normalised", "", stats="normalised", top="lead", bottom="unmodified_lead")
_MEDIAN = replace(_NORMALISED, by=["task"], across="cell_median")


class BenchmarkOptions(SweepOptions):
    tasks: Any
    shots: int | None


class Benchmarks(Question):
    options: BenchmarkOptions

    def __init__(self, options: BenchmarkOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.sweep = Sweep.of(options, by_default=False)
        options.refuse_packing("benchmarks")
        sources = task_sources(options.tasks)
        read = {"tasks": list(sources), "max_docs": options.max_docs, "max_tokens": options.max_tokens}
        self.suite = Suite.load(sources, options.shots, options.seed, read, options.bos)

    def source(self) -> Source:
        return self.suite

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | self.sweep.saved_options

    def _scores(self, group: PlanGroup) -> Iterator[Metric]:
        prefix, suffix = ("", "") if group.name == UNMODIFIED else (f"{group.name}_", f", {group.label}")
        for task in self.suite.tasks:
            where, title = group.where | {"task": [task]}, DEFINITIONS[task].title
            yield replace(_SCORE, name=prefix + task, label=f"{title} accuracy{suffix}", where=where)
            if task == "lambada":
                name = f"{prefix}lambada_perplexity"
                yield replace(_PERPLEXITY, name=name, label=f"{title} perplexity{suffix}", where=where)

    @property
    def presentation(self) -> Presentation:
        metrics = list(self._scores(PlanGroup(UNMODIFIED, "")))
        for group in self.sweep.groups:
            metrics += [] if group.name in self.sweep.variants else self._scores(group)
            name, label = f"{group.name}_normalised", f"Normalised median, {group.label}"
            metrics.append(replace(_MEDIAN, name=name, label=label, where=group.where))
        labels = {"number": "Task", "score": "Accuracy (fraction)"}
        unmodified = Points(name="tasks", title="The unmodified models", x="number", y="score", labels=labels)
        return Presentation(
            name="benchmarks",
            title="Benchmarks",
            measures="Accuracy on each task as lm-eval scores it, and for each layer plan the median over tasks of the "
            "share of the unmodified model's lead over chance that is left.",
            reading="A normalised score of 1 is the unmodified model, and 0 is a guess.",
            metrics=metrics,
            headline=list(self.suite.tasks),
            views=[
                *sweep_views({"normalised_median": "Normalised median score"}),
                replace(unmodified, ticks={"number": "title"}, hover=["chance", "items"]),
            ],
            published="On all of LAMBADA, lm-eval gives GPT-2 small an accuracy of 0.3256 and a perplexity of 40.06.",
        )

    def check(self, architecture: Architecture) -> None:
        if not architecture.causal:
            raise UnsupportedError(
                f"lm-eval needs a next-token prediction, and {architecture.name} is a masked language model. "
                "Use layer_order or layer_finetuning."
            )
        self.sweep.check(architecture.n_layers)

    def probe(self, context: Context) -> Probe:
        return _Benchmarks(self, context)


def _near_chance(items: pd.DataFrame) -> bool:
    if items["score"].isna().any():
        return True
    interval = binomtest(int(items["score"].sum()), len(items)).proportion_ci(method="wilson")
    return bool(items["score"].mean() - items["chance"].mean() < _MARGIN or interval.low <= items["chance"].mean())


class _Benchmarks(Probe):
    def __init__(self, question: Benchmarks, context: Context) -> None:
        self.sweep, self.suite, self.context = question.sweep, question.suite, context
        self.cases = self.sweep.cases(context.model.n_layers)
        self.kept: list[str] = []
        self.bos = question.options.bos
        context.provenance["lm_eval"] = version("lm_eval")

    def _score(self, name: str) -> pd.DataFrame:
        """One task's scores, with a row for each layer plan and item."""
        from interp.layer_plans.lm_eval_model import LmEvalModel

        context, options, definition = self.context, self.suite.options, DEFINITIONS[name]
        length = min(options["max_tokens"] or sys.maxsize, context.model.encoder.context)
        plans = list(dict.fromkeys(self.cases["plan"]))
        harness = LmEvalModel(context.model, plans, length, self.bos, context.batch_size, f"{context.label}, {name}")
        items = {item.index: (unit, item.chance) for unit, item in enumerate(self.suite.items) if item.task == name}
        rows = []
        for plan in plans:
            for found in harness.score(self.suite.tasks[name], plan, options["max_docs"], context.seed):
                if found["filter"] == definition.filter:
                    scores = [found[definition.metric], -found.get("perplexity", 0.0)]
                    rows.append((plan, *items[found["doc_id"]], *([np.nan] * 2 if found["overflowed"] else scores)))
        if harness.cut:
            context.notes.append(f"{len(harness.cut)} of {name}'s prompts lost their start, to fit {length} tokens.")
        scored = pd.DataFrame(rows, columns=["plan", "unit", "chance", "score", "loss"]).astype({"score": float})
        return self.cases[["case", "group", "change", "plan"]].merge(scored).drop(columns="plan").assign(task=name)

    def revisit(self) -> Iterator[Rows]:
        for name in self.suite.tasks:
            items = self._score(name)
            unmodified = items[items["case"] == 0].set_index("unit")
            rows = {"items": items.drop(columns="loss")} | ({"lambada": items} if name == "lambada" else {})
            if not _near_chance(unmodified):
                self.kept.append(name)
                leads = {"lead": items["score"], "unmodified_lead": items["unit"].map(unmodified["score"])}
                leads = {column: score - items["chance"] for column, score in leads.items()}
                rows["normalised"] = items[["unit", "case", "group", "change", "task"]].assign(**leads)
            yield rows
        if self.sweep.groups:
            over = ", ".join(self.kept) or "no task"
            self.context.provenance["pairs_with"] = f"plans of {self.context.model.n_layers} layers over {over}"
        if left_out := [name for name in self.suite.tasks if name not in self.kept]:
            self.context.notes.append(
                f"The unmodified model is near chance on {', '.join(left_out)}"
                + (f", so the normalised median covers {over}." if self.sweep.groups else ".")
            )

    def _medians(self, sample: UnitStatistics, by: str) -> pd.DataFrame:
        names = ["normalised_median", "normalised_median_low", "normalised_median_high"]
        found = []
        for key, rows in sample["normalised"].groupby(by):
            draws = replace(sample, stats={"normalised": rows}).draw(_MEDIAN)
            found += [draws.table(*names).assign(**{by: key})] if draws else []
        return pd.concat(found, ignore_index=True)[[by, *names]]

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tasks = []
        for name in self.suite.tasks:  # Each task is resampled by itself, as in the summary.
            own = sample.only(set(sample.hashes[sample["items"]["unit"][sample["items"]["task"] == name]]))
            table = own.table("items", ["case"], score=_SCORE).assign(task=name)
            for metric in (_PERPLEXITY, _NORMALISED):
                names = [metric.name, f"{metric.name}_low", f"{metric.name}_high"]
                draws = own.draw(replace(metric, by=["case"]))
                table = table.merge(draws.table(*names)) if draws else table.assign(**dict.fromkeys(names, np.nan))
            tasks.append(table)
        scores = pd.concat(tasks, ignore_index=True)
        scores.insert(1, "task", scores.pop("task"))

        base = sample["items"][sample["items"]["case"] == 0].groupby("task")["chance"]
        unmodified = scores[scores["case"] == 0].drop(columns="case").filter(regex="^(?!normalised)")
        unmodified = unmodified.reset_index(drop=True).assign(
            metric=lambda rows: [DEFINITIONS[task].metric for task in rows["task"]],
            chance=lambda rows: rows["task"].map(base.mean()),
            items=lambda rows: rows["task"].map(base.size()),
            near_chance=lambda rows: ~rows["task"].isin(self.kept),
            title=lambda rows: [DEFINITIONS[task].title for task in rows["task"]],
            number=lambda rows: rows.index,
        )
        tables = {"tasks": unmodified, "scores": case_table(self.context, self.cases, scores, "score")}
        if self.kept and self.sweep.groups:
            medians = self._medians(sample, "case")
            tables["variants"] = case_table(self.context, self.cases[1:], medians, "normalised_median")
            tables |= self.sweep.figure_tables(self.cases, self._medians(sample, "change"))
        return tables
