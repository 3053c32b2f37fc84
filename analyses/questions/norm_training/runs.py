"""An experiment's finished training runs as tidy rows, and the tables that all three presets share."""

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from analyses.questions.norm_training.presets import Experiment, Job
from interp.data.training_text import TrainingText
from interp.files import shortest_spelling
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.intervals import ratio
from interp.runner.seeds import SeededExperiment
from interp.training.scratch import Trial, run_trial

FinishedRun = tuple[str, Trial, dict[str, Any]]  # An arm, one of its runs, and that run's record.

AXIS_TITLES = {
    "loss": "Test loss (nats)",
    "validation": "Validation loss (nats)",
    "training": "Training loss (nats)",
    "rate": "Peak learning rate",
    "unigram": "Token frequencies alone",
}
_STALLED = 0.98  # Of the loss that token frequencies alone give.
_MOST_EPOCHS = 1.5
_LONG_RUN = 2000  # From this many steps, each run has a progress bar of its own.
_STATES = {"layernorm": "live", "rmsnorm": "live", "dyt": "dyt"}


@dataclass
class Runs:
    preset: str
    experiment: Experiment
    streams: TrainingText
    device: torch.device
    folder: Path | None
    found: list[FinishedRun] = field(default_factory=list)

    @cached_property
    def unigram(self) -> dict[str, float]:
        rows = {
            split: self.streams.held_out(split, self.experiment.held_out_tokens) for split in ("validation", "test")
        }
        return {split: self.streams.unigram_loss(tokens) for split, tokens in rows.items()}

    def do(self, job: Job) -> list[FinishedRun]:
        """Train a job's runs, and return all runs so far: a worker process has only a copy of this object."""
        job(self._run)
        return self.found

    def _run(self, arm: str, trial: Trial) -> dict[str, Any]:
        """A run that ends worse than a uniform guess has diverged, even if it is finite. Its losses become infinite."""
        record = run_trial(trial, self.streams, self.device, self.folder, arm if trial.steps >= _LONG_RUN else None)
        loss, status = record["validation"], "trained"
        if not (loss <= math.log(trial.architecture.vocab_size) and math.isfinite(record["test"])):
            status, record = "diverged", record | {"validation": math.inf, "test": math.inf}
        elif loss > _STALLED * self.unigram["validation"]:
            status = "stalled"
        self.found.append((arm, trial, record | {"status": status}))
        return record

    def table(self, arm: str) -> pd.DataFrame:
        """A row for each of an arm's runs."""
        rows = []
        for run, (name, trial, record) in enumerate(self.found):
            model, status = trial.architecture, record["status"]
            if name == arm:
                row = {"run": run, "unit": trial.seed, "optimizer": trial.optimizer, "warmup": trial.warmup}
                row |= {"rate": trial.rate}
                if self.preset == "alpha":
                    row |= {"initial": model.alpha, "at_attention": model.attention_alpha or model.alpha}
                row |= {"status": status, "validation": record["validation"], "loss": record["test"]}
                row |= {"diverged": int(status == "diverged"), "failed": int(status != "trained")}
                row |= {"diverged_at": record["diverged_at"], "cpu_seconds": record["cpu_seconds"]}
                rows.append(row | {"folder": shortest_spelling(self.folder / record["key"]) if self.folder else ""})
        return pd.DataFrame(rows).astype({"diverged_at": "Int64"})

    def curves(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The training loss. A run's curve ends where it overflows, or climbs to twice a uniform guess's loss."""
        rows, most = [], 2 * math.log(self.experiment.architecture.vocab_size)
        for run in runs["run"]:
            trial, record = self.found[run][1:]
            losses = dict(record["curve"])
            for step in trial.marks[1:]:
                loss = losses.get(step, math.nan)
                rows.append((run, step, loss if loss < most or record["status"] != "diverged" else math.nan))
        curves = pd.DataFrame(rows, columns=["run", "step", "training"])
        gone = curves["training"].isna().groupby(curves["run"]).cumsum()
        curves = curves.assign(training=curves["training"].mask(gone > 0), diverged=(gone == 1).astype(int))
        return curves.merge(runs.drop(columns="diverged"))

    def measured(self, runs: pd.DataFrame, kind: str) -> pd.DataFrame:
        """One `kind` of measurement taken during training, with a row for each run, step and module."""
        rows = [
            (run, step, name.removeprefix(f"{kind}/"), value)
            for run in runs["run"]
            for step, name, value in self.found[run][2]["measured"]
            if name.startswith(f"{kind}/")
        ]
        return pd.DataFrame(rows, columns=["run", "step", "name", kind])

    @property
    def seeded(self) -> SeededExperiment:
        tokens = self.experiment.steps * self.experiment.batch_size * self.streams.context
        return SeededExperiment(self.experiment.seeds, self.streams.digest, tokens, self.device)

    def means(self, rows: pd.DataFrame, by: list[str], *columns: str) -> pd.DataFrame:
        """Means over seeds, with intervals. A mean that would hide a diverged run is left empty, and it is counted."""
        finite = rows.assign(**{name: rows[name].where(np.isfinite(rows[name])) for name in columns})
        means = {name: ratio(name, range=ranges.ANY if name == "alpha" else ranges.NON_NEGATIVE) for name in columns}
        table = self.seeded.sample({"rows": finite}).table("rows", by, **means)
        counts = rows.groupby(by)[[name for name in ("diverged", "failed") if name in rows]].sum()
        return table.join(counts.assign(seeds=rows.groupby(by).size()), on=by)

    @property
    def options(self) -> dict[str, Any]:
        """The options that the result records. The arms are left out, so that arms run apart can be compared."""
        options = {name: value for name, value in asdict(self.experiment).items() if name not in ("arms", "seeds")}
        options["alphas"] = [list(pair) for pair in self.experiment.alphas]
        own = {"preset": self.preset, "bos": self.streams.bos, "seeds": len(self.experiment.seeds)}
        return own | options | {"seed": self.experiment.seeds[0]}

    def part(
        self, arm: str, stats: dict[str, pd.DataFrame], tables: dict[str, pd.DataFrame], notes: list[str]
    ) -> Measurements:
        runs, seeded = self.table(arm), self.seeded
        notes = [
            "A run has diverged if it overflowed or ended worse than a uniform guess, and its loss then counts as "
            f"infinite. It has stalled if it ended within 2% of what token frequencies alone give, "
            f"{self.unigram['validation']:.3f} nats.",
            *notes,
        ]
        if (epochs := seeded.tokens / len(self.streams.tokens["train"])) > _MOST_EPOCHS:
            notes.append(f"Each run reads the training text {epochs:.1f} times over, so it may overfit. Add text.")
        if failures := runs["status"][runs["failed"] > 0].value_counts().to_dict():
            notes.append(f"Of {len(runs)} runs, {' and '.join(f'{n} {status}' for status, n in failures.items())}.")
        listed = runs.drop(columns=["run", "diverged", "failed"]).rename(columns={"unit": "seed"})
        made_by = [record["key"] for name, _, record in self.found if name == arm]
        state = _STATES.get(self.experiment.trial(arm, 1, 0).architecture.norm, "absent")
        sample = seeded.sample(stats)
        return seeded.part(arm, made_by, state, sample, {"runs": listed} | tables, notes)


def best_settings(runs: pd.DataFrame, by: list[str], over: list[str]) -> pd.Series:
    """Whether each run has the values of `over` with the least mean validation loss, within its cell of `by`."""
    means = runs.assign(whole=0).groupby(["whole", *by, *over])["validation"].mean()
    best = means.groupby(["whole", *by]).idxmin()
    return pd.Series(runs.assign(whole=0).set_index(["whole", *by, *over]).index.isin(best), runs.index)
