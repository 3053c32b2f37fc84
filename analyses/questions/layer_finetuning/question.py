"""How `layer_finetuning` is measured and presented."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import processes
from interp.data.batches import Source
from interp.data.tasks.glue import LabelledTask
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.placement import is_spread
from interp.progress import progress_bar
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.runner import Context, Probe, Question, Rows
from interp.runner.plan_sweep import UNMODIFIED, PlanGroup, Sweep, SweepOptions, case_table, sweep_views
from interp.training.classify import Schedule, fine_tuned_outputs

_RANGES = {"accuracy": ranges.PROPORTION, "loss": ranges.NON_NEGATIVE}
_WIDE = 128  # Below this width, a garbage collection takes longer than the training and frees little.


class FinetuningOptions(SweepOptions):
    train: Any
    validation: Any
    head_only: bool
    epochs: int
    learning_rate: float | None
    train_batch_size: int


class LayerFinetuning(Question):
    options: FinetuningOptions

    def __init__(self, options: FinetuningOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.sweep = Sweep.of(options, by_default=False)
        options.refuse_packing("labelled examples")
        rate = options.learning_rate or (3e-2 if options.head_only else 2e-5)
        self.schedule = Schedule(options.head_only, options.epochs, rate, options.train_batch_size)
        limits = options.max_tokens, options.max_docs, options.bos
        self.task = LabelledTask.read(options.train, options.validation, *limits)

    def source(self) -> Source:
        return self.task

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | self.sweep.saved_options | asdict(self.schedule)

    @property
    def scores(self) -> dict[str, str]:
        if self.task.classes:
            return {"accuracy": "Validation accuracy", "loss": "Validation cross-entropy"}
        return {"loss": "Validation squared error"}

    @property
    def presentation(self) -> Presentation:
        groups = [("", PlanGroup(UNMODIFIED, UNMODIFIED)), *((f"{group.name}_", group) for group in self.sweep.groups)]
        metrics = [
            Metric(
                prefix + name,
                f"{title}, {group.label}",
                stats="examples",
                top=name,
                where=group.where,
                range=_RANGES[name],
            )
            for name, title in self.scores.items()
            for prefix, group in groups
        ]
        return Presentation(
            name="layer_finetuning",
            title="Fine-tuning under a layer plan",
            measures="The validation score of a copy of the model that was given a layer plan and a new head, then "
            "fine-tuned.",
            reading="The intervals are over validation examples, for one training seed, so a small gap may not repeat.",
            metrics=metrics,
            headline=[metrics[0].name],
            views=sweep_views(self.scores),
        )

    def check(self, architecture: Architecture) -> None:
        self.sweep.check(architecture.n_layers)

    def probe(self, context: Context) -> Probe:
        if processes.count() > 1:
            raise NormscopeError("layer_finetuning runs in one process: more would multiply its training batch.")
        if is_spread(context.model.bridge.original_model):
            raise UnsupportedError("Fine-tuning needs the model on one device, and device_map has spread this one.")
        return _Finetuning(self, context)


class _Finetuning(Probe):
    def __init__(self, question: LayerFinetuning, context: Context) -> None:
        self.question, self.task, self.context = question, question.task, context
        self.cases = question.sweep.cases(context.model.n_layers)
        if question.sweep.variants:
            context.provenance["pairs_with"] = f"plans of {context.model.n_layers} layers"

    def _scored(self, outputs: Float[Tensor, "example output"], labels: Tensor) -> pd.DataFrame:
        if self.task.classes:
            guess = outputs.argmax(1).double().where(outputs.isfinite().all(1), torch.nan)
            loss = torch.nn.functional.cross_entropy(outputs, labels, reduction="none")
            columns = {"loss": loss, "accuracy": (guess == labels).double().where(guess.isfinite(), torch.nan)}
        else:
            guess = outputs[:, 0].where(outputs[:, 0].isfinite(), torch.nan)
            columns = {"loss": (guess - labels).square()}
        columns |= {"x": guess, "y": labels.double()}
        return pd.DataFrame({name: x.numpy() for name, x in columns.items()}).rename_axis("unit").reset_index()

    def revisit(self) -> Iterator[Rows]:
        context, task, model = self.context, self.task, self.context.model
        rows, held = (task.features(examples, model.encoder) for examples in (task.train, task.validation))
        labels = torch.from_numpy(np.array([row["label"] for row in held]))
        plans = self.cases.groupby("plan", sort=False)
        for plan, cases in progress_bar(context.label, plans, unit=" plans"):
            outputs = fine_tuned_outputs(
                model,
                plan,
                rows,
                held,
                len(task.classes) or 1,
                self.question.schedule,
                context.seed,
                context.batch_size or 32,
            )
            if model.d_model >= _WIDE:
                gc.collect()  # A bridge is full of cycles, so the trained copy is still held.
            yield {"examples": self._scored(outputs, labels).merge(cases[["case", "group", "change"]], "cross")}

    def _correlation(self, sample: UnitStatistics) -> pd.DataFrame:
        """Pearson's, which for two classes is Matthews's. A constant prediction scores 0, as in GLUE."""
        rows = sample["examples"].eval("xx = x * x\nyy = y * y\nxy = x * y")
        moments = sample.with_stats({"moments": rows})
        draws = [
            moments.draw(Metric("", "", stats="moments", top=top, by=["case"])) for top in ("x", "y", "xx", "yy", "xy")
        ]
        x, y, xx, yy, xy = (found.values for found in draws if found)
        spread = np.sqrt(((xx - x * x) * (yy - y * y)).clip(0))
        values = np.divide(xy - x * y, spread, out=np.zeros_like(x), where=~(spread < 1e-12))
        assert draws[0]
        return draws[0].derived(values, -1, 1).table("correlation", "correlation_low", "correlation_high")

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        names = {name: ratio(name, range=_RANGES[name]) for name in self.question.scores}
        scores = sample.table("examples", ["case"], **names)
        if len(self.task.classes) <= 2:
            scores = scores.merge(self._correlation(sample))
        if self.task.classes:
            majority = pd.Series([example.label for example in self.task.validation]).value_counts(normalize=True).max()
            self.context.notes.append(f"Always guessing the commonest class would score {majority:.3f}.")
        figures = self.question.sweep.figure_tables(self.cases, sample.table("examples", ["change"], **names))
        return {"variants": case_table(self.context, self.cases, scores, "loss")} | figures
