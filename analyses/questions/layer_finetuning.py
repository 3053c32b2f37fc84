"""How much of a layer plan's damage does fine-tuning mend?

This is the BERT protocol of Sun et al. (arXiv 2407.09298): change the plan, add a new head, fine-tune on a GLUE task
and score its validation set. Every plan starts from the checkpoint's own weights, the same head and the same seed.
"""

import gc
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from interp import processes
from interp.data.tasks.glue import LabelledTask
from interp.errors import NormscopeError, check_choice, check_count
from interp.models.architecture.families import Family
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented
from interp.runner.plan_sweep import UNMODIFIED, Group, Numbers, Plans, Sweep, case_table, views
from interp.training.classify import Schedule, fine_tuned_outputs

_WIDE = 128  # A narrower model trains in less time than a collection takes, and its copies are small.


@documented
def layer_finetuning(
    models: Models,
    train: Any,
    validation: Any,
    *,
    plans: Plans | None = None,
    variants: str | Iterable[str] | None = None,
    starts: Numbers | None = None,
    loops: Numbers = 3,
    permutations: int = 10,
    head_only: bool = False,
    epochs: int = 3,
    learning_rate: float | None = None,
    train_batch_size: int = 32,
    **options: Unpack[Options],
) -> Result:
    """Fine-tune a copy of each checkpoint on a GLUE-format task, once unmodified and once under each layer plan.

    Args:
        train, validation: In place of `texts`: files, Datasets or rows, with GLUE's text columns and `label`.
            Whole numbers and names are classes. Other numbers are scores, as in STS-B.
        plans, variants, starts, loops, permutations: As in `layer_order`. With none of the first three, only the
            unmodified model is trained.
        head_only: Freeze everything but the new head.
        epochs, learning_rate, train_batch_size: The paper's by default. Its rate is 2e-5, or 3e-2 for the head alone.

    Here `max_tokens` is by default 128, and `max_docs` and `batch_size` apply to the validation set.
    Table: `variants`, with loss, accuracy and correlation (Matthews's for two classes, Pearson's for scores).
    """
    settings = Settings.of({"max_tokens": 128, **options})
    if settings.pack:
        raise NormscopeError("pack=True joins documents, and has no meaning for labelled examples.")
    check_choice("head_only", head_only, (True, False))
    check_count("epochs", epochs)
    check_count("train_batch_size", train_batch_size)
    rate = (3e-2 if head_only else 2e-5) if learning_rate is None else learning_rate
    if not isinstance(rate, Real) or not 0 < rate < math.inf:
        raise NormscopeError(f"learning_rate must be a positive number, not {rate!r}.")
    sweep = Sweep.of(variants, starts, loops, permutations, plans, settings.seed, by_default=False)
    task = LabelledTask.read(train, validation, settings.max_tokens, settings.max_docs, bool(settings.bos))
    schedule = Schedule(bool(head_only), int(epochs), float(rate), int(train_batch_size))
    return answer(LayerFinetuning(sweep, schedule, task), models, task, settings)


@dataclass(frozen=True)
class LayerFinetuning(Question):
    sweep: Sweep
    schedule: Schedule
    task: LabelledTask

    @property
    def options(self) -> dict[str, Any]:
        return self.sweep.options | asdict(self.schedule)

    @property
    def scores(self) -> dict[str, str]:
        if self.task.classes:
            return {"accuracy": "Validation accuracy", "loss": "Validation cross-entropy"}
        return {"loss": "Validation squared error"}

    @property
    def presentation(self) -> Presentation:
        groups = [("", Group(UNMODIFIED, UNMODIFIED)), *((f"{group.name}_", group) for group in self.sweep.groups)]
        metrics = [
            Metric(prefix + name, f"{title}, {group.label}", "examples", name, where=group.where)
            for name, title in self.scores.items()
            for prefix, group in groups
        ]
        return Presentation(
            "layer_finetuning",
            "Fine-tuning under a layer plan",
            "The validation score of a copy of the model that was given a layer plan and a new head, then fine-tuned.",
            "The intervals are over validation examples, for one training seed, so a small gap may not repeat.",
            metrics=metrics,
            headline=[metrics[0].name],
            views=views(self.scores),
        )

    def check(self, family: Family, config: Any) -> None:
        self.sweep.check(config.num_hidden_layers)

    def probe(self, context: Context) -> Probe:
        if processes.count() > 1:
            raise NormscopeError("layer_finetuning runs in one process: more would multiply its training batch.")
        if context.model.dtype.itemsize < 4:
            raise NormscopeError("Fine-tuning needs float32: in half precision most updates round to nothing.")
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
        for plan, cases in tqdm(plans, desc=context.label, unit=" plans", delay=2, leave=False):
            outputs = fine_tuned_outputs(
                model, plan, rows, held, len(task.classes) or 1, self.question.schedule, context.seed,
                context.batch_size or 32,
            )  # fmt: skip
            if model.d_model >= _WIDE:
                gc.collect()  # A bridge is full of cycles, so the trained copy is still held.
            yield {"examples": self._scored(outputs, labels).merge(cases[["case", "group", "change"]], "cross")}

    def _correlation(self, sample: UnitStatistics) -> pd.DataFrame:
        """Pearson's, which for two classes is Matthews's. A constant prediction scores 0, as in GLUE."""
        rows = sample["examples"].eval("xx = x * x\nyy = y * y\nxy = x * y")
        moments = replace(sample, stats={"moments": rows})
        draws = [moments.draw(Metric("", "", "moments", top, by=["case"])) for top in ("x", "y", "xx", "yy", "xy")]
        x, y, xx, yy, xy = (found.values for found in draws if found)
        spread = np.sqrt(((xx - x * x) * (yy - y * y)).clip(0))
        values = np.divide(xy - x * y, spread, out=np.zeros_like(x), where=~(spread < 1e-12))
        assert draws[0]
        return replace(draws[0], values=values).table("correlation", "correlation_low", "correlation_high")

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        names = {name: name for name in self.question.scores}
        scores = sample.table("examples", ["case"], **names)
        if len(self.task.classes) <= 2:
            scores = scores.merge(self._correlation(sample))
        if self.task.classes:
            majority = pd.Series([example.label for example in self.task.validation]).value_counts(normalize=True).max()
            self.context.notes.append(f"Always guessing the commonest class would score {majority:.3f}.")
        figures = self.question.sweep.figure_tables(self.cases, sample.table("examples", ["change"], **names))
        return {"variants": case_table(self.context, self.cases, scores, "loss")} | figures
