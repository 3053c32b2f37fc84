"""Ask questions of checkpoints, one checkpoint and one batch at a time."""

import gc
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from interp import processes
from interp.data.batches import Source
from interp.errors import UnsupportedError
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model
from interp.results.comparison import Measurements, compare_checkpoints, identity
from interp.results.intervals import UnitStatistics
from interp.results.result import Result
from interp.runner import provenance
from interp.runner.checkpoints import PreparedCheckpoint, prepare_checkpoints
from interp.runner.options import Options
from interp.runner.question import Context, Probe, Question, Rows
from interp.runner.resume import Finished, Store, key_of
from interp.runner.spill import Spill


@dataclass
class _Progress:
    """One question's progress over the checkpoints."""

    question: Question
    spill: Spill
    lenient: bool
    memo: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Measurements] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    key: str = ""  # Of the last part.
    restored: dict[str, Finished] = field(default_factory=dict)

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if not self.lenient:
                raise UnsupportedError(f"{label}: {error}") from None
            self.skipped[label] = str(error)


@dataclass(frozen=True)
class _Run:
    checkpoints: Sequence[PreparedCheckpoint]
    source: Source
    options: Options
    store: Store | None

    def _has_others(self, progress: _Progress) -> bool:
        return len(self.checkpoints) - len(progress.skipped) > 1

    def _open(self, checkpoint: PreparedCheckpoint) -> tuple[Model, pd.DataFrame, dict[str, Any]]:
        if checkpoint.by_name and (checkpoint is not self.checkpoints[0] or self.store):
            gc.collect()  # A bridge is full of cycles, so the last one's weights are still held.
        model, units = checkpoint.open(), checkpoint.tokenised.table()
        return model, units, provenance.record(model, checkpoint.tokenised, units, self.options.seed)

    def _inputs(self, checkpoint: PreparedCheckpoint, model: Model, units: pd.DataFrame, record: dict[str, Any]) -> str:
        """All that a checkpoint and its tokens bring to a part's key."""
        config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
        read = [self.source.options, units.to_dict("list"), model.encoder.vocabulary_digest]
        special = model.encoder.tokenizer.special_tokens_map
        record = record | {"device": model.device.type}  # Every process must reach the same key, whichever GPU it has.
        return key_of(checkpoint.label, record, config, read, special, self.options.batch_size)

    def _key(self, progress: _Progress, previous: str, inputs: str) -> str:
        return key_of(previous, repr(progress.question), self._has_others(progress), inputs)

    def restore(self, in_progress: Sequence[_Progress], store: Store) -> None:
        """Find the parts that are still good. Only a checkpoint's weights tell that, so each one is opened."""
        unbroken = dict.fromkeys(range(len(in_progress)), "")  # The last key of each question with no gap so far.
        for place, checkpoint in enumerate(self.checkpoints):
            inputs = ""
            for index, previous in list(unbroken.items()):
                progress = in_progress[index]
                if checkpoint.label in progress.skipped:
                    continue
                if found := store.get(progress.question.presentation.name, place):
                    inputs = inputs or self._inputs(checkpoint, *self._open(checkpoint))
                if found and found.key == self._key(progress, previous, inputs):
                    progress.restored[checkpoint.label], unbroken[index] = found, found.key
                else:
                    del unbroken[index]
        for index, progress in enumerate(in_progress):
            if progress.restored and progress.question.reads_baseline and index not in unbroken:
                del progress.restored[next(iter(progress.restored))]  # What the others read of it was not kept.
        if (count := sum(len(progress.restored) for progress in in_progress)) and processes.is_main():
            print(f"Resuming from {store.folder}. Finished parts reused: {count}.", file=sys.stderr)
        processes.wait()  # Until all have read the parts, none may replace one.

    def visit(self, place: int, in_progress: Sequence[_Progress]) -> None:
        """Put every question to one checkpoint. They share one forward pass."""
        checkpoint, options = self.checkpoints[place], self.options
        model, units, record = self._open(checkpoint)
        inputs = self._inputs(checkpoint, model, units, record) if self.store else ""
        active: list[tuple[_Progress, Context, Probe, list[Rows]]] = []
        with model.evaluating():
            for progress in in_progress:
                context = Context(
                    checkpoint.label,
                    model,
                    checkpoint.tokenised.units,
                    options.seed,
                    options.batch_size,
                    identity(record),
                    is_baseline=not progress.parts,
                    has_others=self._has_others(progress),
                    memo=progress.memo,
                    spill=progress.spill,
                    sharded=progress.question.sharded and processes.count() > 1,
                )
                with progress.attempt(checkpoint.label):
                    active.append((progress, context, progress.question.probe(context), []))

            for sharded in (False, True):
                _listen([(c, probe, rows) for _, c, probe, rows in active if probe.taps and c.sharded == sharded])

            for progress, context, probe, rows in active:
                rows += probe.revisit()
                stats = _gather(processes.gathered(rows) if context.sharded else rows)
                if not any(len(table) for table in stats.values()):
                    with progress.attempt(checkpoint.label):
                        noun = self.source.noun
                        raise UnsupportedError(f"Every {noun} is one token long, so there is nothing to predict.")
                    continue
                tables = probe.tables(UnitStatistics(stats, units.set_index("unit")["hash"], options.seed))
                notes = [*record["notes"], *context.notes, *provenance.overflow_notes(stats, self.source.noun)]
                progress.parts[checkpoint.label] = Measurements(
                    record | context.provenance | {"notes": notes}, units, stats, tables
                )
                if self.store:
                    progress.key = self._key(progress, progress.key, inputs)
                    memo = {} if progress.question.reads_baseline else progress.memo
                    finished = Finished(progress.key, progress.parts[checkpoint.label], memo)
                    self.store.put(progress.question.presentation.name, place, finished)


def _listen(listeners: Sequence[tuple[Context, Probe, list[Rows]]]) -> None:
    if listeners:
        context, products = listeners[0][0], FastProducts()
        for batch in context.batches():
            with products:
                captured = context.model.capture(batch, [probe.taps for _, probe, _ in listeners])
            for _, probe, rows in listeners:
                rows.append(probe.observe(batch, captured.pop(0)))


def _gather(batches: Iterable[Rows]) -> dict[str, pd.DataFrame]:
    frames = defaultdict(list)
    for rows in batches:
        for name, frame in rows.items():
            frames[name].append(frame)
    return {
        name: pd.concat(parts).sort_values("unit", kind="stable", ignore_index=True) for name, parts in frames.items()
    }


def answer_all(
    questions: Sequence[Question], *, source: Source | None = None, lenient: bool = True, store: Store | None = None
) -> tuple[list[Result], dict[str, str]]:
    """The results, and for each question that no checkpoint could answer, its title and the reason.

    The questions share the first one's checkpoints and shared options, and its input unless `source` is given.
    If `lenient`, a checkpoint for which a question has no meaning is left out of that result, with a note.
    Each finished part is put in `store`, and those that are there from the same inputs are not computed again.
    """
    options, source = questions[0].options, source or questions[0].source()
    checkpoints = prepare_checkpoints(options.models, source, options)
    run = _Run(checkpoints, source, options, store)
    with ExitStack() as files:
        in_progress = [
            _Progress(question, Spill(files.enter_context(tempfile.TemporaryFile())), lenient) for question in questions
        ]
        for checkpoint in checkpoints:
            for progress in in_progress:
                with progress.attempt(checkpoint.label):
                    progress.question.check(checkpoint.architecture)
        if store:
            run.restore(in_progress, store)
        for place, checkpoint in enumerate(checkpoints):
            for progress in in_progress:
                if found := progress.restored.get(checkpoint.label):
                    progress.parts[checkpoint.label], progress.key = found.part, found.key
                    progress.memo |= found.memo
            if wanted := [
                i for i in in_progress if checkpoint.label not in i.skipped and checkpoint.label not in i.parts
            ]:
                run.visit(place, wanted)

    results, unanswered = [], {}
    for progress in in_progress:
        presentation = progress.question.presentation
        if progress.parts:
            saved = progress.question.saved_options | source.options | {"seed": options.seed}
            derived = compare_checkpoints(presentation, progress.parts, options.seed)
            derived.notes += [f"{label} is left out. {reason}" for label, reason in progress.skipped.items()]
            results.append(Result(presentation, saved, progress.parts, derived, progress.question.defaults))
        else:
            unanswered[presentation.title] = " ".join(dict.fromkeys(progress.skipped.values()))
    return results, unanswered


def answer(question: Question, source: Source | None = None) -> Result:
    return answer_all([question], source=source, lenient=False)[0][0]
