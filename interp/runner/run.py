"""Ask questions of checkpoints, one checkpoint and one batch at a time."""

import gc
import sys
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from interp import processes
from interp.data.batches import Source
from interp.errors import UnsupportedError
from interp.files import check_writable, public_name
from interp.models.architecture.changed_norms import NormMode
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model
from interp.models.memory import halving_batches
from interp.results import splits
from interp.results.comparison import Measurements
from interp.results.crossed import identity
from interp.results.intervals import UnitStatistics
from interp.results.result import Result, unique_label
from interp.runner import provenance
from interp.runner.checkpoints import PreparedCheckpoint, prepare_checkpoints
from interp.runner.options import Options
from interp.runner.progress import Progress
from interp.runner.question import Context, Probe, Question, Rows
from interp.runner.resume import Finished, Store, key_of
from interp.runner.spill import Spill
from interp.runner.twin_gap import input_loss
from interp.runner.waiting import waiting

#: Calls from several threads take turns. They would otherwise hook, and share the tokenizer of, the same model.
_TURN = threading.RLock()


@dataclass(frozen=True)
class _Probing:
    """One question's probe in one checkpoint, and the statistics that it has given so far."""

    progress: Progress
    context: Context
    probe: Probe
    record: dict[str, Any]
    rows: list[Rows]


@dataclass(frozen=True)
class _Run:
    checkpoints: Sequence[PreparedCheckpoint]
    source: Source
    options: Options
    store: Store | None
    manifests: Mapping[str, dict[str, Any] | None]

    def _has_others(self, progress: Progress) -> bool:
        return len(self.checkpoints) - len(progress.skipped) > 1

    def _needs_twin_gap(self, progress: Progress) -> bool:
        kinds = {manifest is None for manifest in self.manifests.values()}
        return len(kinds) > 1 and progress.question.needs_twin_gap and self.source.noun in ("document", "row", "pair")

    def _open(self, checkpoint: PreparedCheckpoint) -> tuple[Model, pd.DataFrame, dict[str, Any]]:
        if checkpoint.by_name and (checkpoint is not self.checkpoints[0] or self.store):
            gc.collect()  # A bridge is full of cycles, so the last one's weights are still held.
        model, units = checkpoint.open(), provenance.inputs_table(checkpoint.tokenised)
        return model, units, provenance.record(model, checkpoint.tokenised, units, self.options.seed)

    def _inputs(self, checkpoint: PreparedCheckpoint, model: Model, units: pd.DataFrame, record: dict[str, Any]) -> str:
        """All that a checkpoint and its tokens bring to a resume key."""
        config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
        read = [self.source.options, units.to_dict("list"), model.encoder.vocabulary_digest]
        special = model.encoder.tokenizer.special_tokens_map
        record = record | {"device": model.device.type}  # Every process must reach the same key, whichever GPU it has.
        return key_of(checkpoint.label, record, config, read, special, self.options.batch_size)

    def _key(self, progress: Progress, previous: str, inputs: str) -> str:
        manifests = self.manifests if progress.question.reads_manifests else self._needs_twin_gap(progress)
        return key_of(previous, repr(progress.question), self._has_others(progress), inputs, manifests)

    def restore(self, in_progress: Sequence[Progress], store: Store) -> None:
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
            print(f"Resuming from {store.folder.name}. Finished parts reused: {count}.", file=sys.stderr)
        processes.wait()  # Until all have read the parts, none may replace one.

    def visit(self, place: int, in_progress: Sequence[Progress]) -> None:
        """Put every question to one checkpoint. They share one forward pass."""
        checkpoint = self.checkpoints[place]
        model, units, record = self._open(checkpoint)
        inputs = self._inputs(checkpoint, model, units, record) if self.store else ""
        has_live_norms = any(norm.state == "live" for norm in model.norms.values())
        labels = [other.label for other in self.checkpoints]
        runs = [(progress, progress.runs(checkpoint.label, has_live_norms, labels)) for progress in in_progress]
        longest = max(len(unit.tokens) for unit in checkpoint.tokenised.units)

        def take(turn: int, memos: Sequence[dict[str, Any]]) -> None:
            """After an out-of-memory error this is called again, and starts each unfinished question afresh."""
            active = []
            for (progress, own), memo in zip(runs, memos, strict=True):
                if (
                    turn < len(own)
                    and checkpoint.label not in progress.skipped
                    and list(own)[turn] not in progress.parts
                ):
                    progress.memo = dict(memo)
                    with progress.attempt(checkpoint.label):
                        active.append(self._start(progress, checkpoint, model, record, own, turn, inputs))
            for sharded in (False, True):
                _listen([one for one in active if one.probe.taps and one.context.sharded == sharded])
            for one in active:
                with one.progress.attempt(checkpoint.label):
                    one.progress.parts[one.context.label] = self._finish(one, units)
                own = next(own for progress, own in runs if progress is one.progress)
                if self.store and turn == len(own) - 1 and checkpoint.label not in one.progress.skipped:
                    self._keep(self.store, one.progress, list(own), place, inputs)

        with model.evaluating():
            if any(map(self._needs_twin_gap, in_progress)):
                record["input_loss"] = input_loss(model, checkpoint.tokenised.units, self.options.batch_size)
            for turn in range(max(len(own) for _, own in runs)):  # A frozen run may read what the live one chose.
                memos = [progress.memo for progress in in_progress]
                halving_batches(partial(take, turn, memos), checkpoint.label, longest)

    def _start(
        self,
        progress: Progress,
        checkpoint: PreparedCheckpoint,
        model: Model,
        record: dict[str, Any],
        runs: Mapping[str, NormMode],
        turn: int,
        inputs: str,
    ) -> _Probing:
        label, norms = list(runs.items())[turn]
        record = provenance.of_run(record, model, norms)
        if not self._needs_twin_gap(progress):
            record.pop("input_loss", None)
        context = Context(
            label,
            model,
            checkpoint.tokenised.units,
            self.options.seed,
            self.options.batch_size,
            identity(record),
            is_baseline=not progress.parts,
            has_others=self._has_others(progress) or len(runs) > 1,
            memo=progress.memo,
            spill=progress.spill,
            sharded=progress.question.sharded and processes.count() > 1,
            norms=norms,
            manifests=self.manifests,
            journal=self.store.journal(self._key(progress, progress.key, inputs), label) if self.store else None,
        )
        return _Probing(progress, context, progress.question.probe(context), record, [])

    def _finish(self, probing: _Probing, units: pd.DataFrame) -> Measurements:
        probing.rows.extend(probing.probe.revisit())
        with waiting(f"{probing.context.label}, tables and intervals"):
            return self._measurements(probing, units)

    def _measurements(self, probing: _Probing, units: pd.DataFrame) -> Measurements:
        context, probe, rows = probing.context, probing.probe, probing.rows
        stats = _gather(processes.gathered(rows) if context.sharded else rows)
        if not any(len(table) for table in stats.values()):
            raise UnsupportedError(f"Every {self.source.noun} is one token long, so there is nothing to predict.")
        sample = UnitStatistics.of(stats, units, self.options.seed)
        tables = probe.tables(sample)
        notes = [*probing.record["notes"], *context.notes, *provenance.overflow_notes(stats, self.source.noun)]
        record = probing.record | deepcopy(context.provenance) | {"notes": notes}

        def tables_of(subset: pd.DataFrame) -> dict[str, pd.DataFrame]:
            own = sample.only(subset["hash"])
            return probe.tables(own) if any(len(table) for table in own.stats.values()) else {}

        if by := probing.progress.question.options.by:
            tables |= splits.split_tables(tables, units, by, tables_of)
        return Measurements(record, units, stats, tables)

    def _keep(self, store: Store, progress: Progress, labels: Sequence[str], place: int, inputs: str) -> None:
        progress.key = self._key(progress, progress.key, inputs)
        memo = {} if progress.question.reads_baseline else progress.memo
        parts = {label: progress.parts[label] for label in labels}
        store.put(progress.question.presentation.name, place, Finished(progress.key, parts, memo))
        for label in labels:
            store.journal(progress.key, label).clear()


def _listen(listeners: Sequence[_Probing]) -> None:
    """The forward pass that the probes share."""
    if listeners:
        context, products = listeners[0].context, FastProducts()
        for batch in context.batches():
            with products:
                captured = context.model.capture(batch, [listener.probe.taps for listener in listeners])
            for listener in listeners:
                listener.rows.append(listener.probe.observe(batch, captured.pop(0)))


def _gather(batches: list[Rows]) -> dict[str, pd.DataFrame]:
    """Empties `batches`, so that no more than one table is held twice."""
    frames = defaultdict(list)
    for rows in batches:
        for name, frame in rows.items():
            frames[name].append(frame)
    batches.clear()
    tables = {name: pd.concat(frames.pop(name), ignore_index=True) for name in [*frames]}
    for table in tables.values():
        order = table["unit"].to_numpy().argsort(kind="stable")
        for column in table:  # One at a time, where `sort_values` would copy them all.
            table[column] = table[column].array.take(order)
    return tables


def _without_paths(checkpoints: Sequence[PreparedCheckpoint]) -> list[PreparedCheckpoint]:
    """Label a checkpoint that was given by its absolute path with the path's end: one part, or two to tell it apart."""
    ends = Counter(public_name(one.label) for one in checkpoints)
    labels: list[str] = []
    for one in checkpoints:
        labels.append(unique_label(public_name(one.label, min(2, ends[public_name(one.label)])), labels))
    return [replace(one, label=label) for one, label in zip(checkpoints, labels, strict=True)]


def _check(in_progress: Sequence[Progress], checkpoints: Sequence[PreparedCheckpoint]) -> None:
    """Refuse what can be refused before any weights are read."""
    for progress in in_progress:
        if progress.question.options.by:
            splits.levels(provenance.inputs_table(checkpoints[0].tokenised), progress.question.options.by)
    for checkpoint in checkpoints:
        for progress in in_progress:
            with progress.attempt(checkpoint.label):
                progress.question.check(checkpoint.architecture)


def answer_all(
    questions: Sequence[Question], *, source: Source | None = None, lenient: bool = True, store: Store | None = None
) -> tuple[list[Result], dict[str, str]]:
    """The results, and for each question that no checkpoint could answer, its title and the reason.

    The questions share the first one's checkpoints and shared options, and its input unless `source` is given.
    If `lenient`, a checkpoint for which a question has no meaning is left out of that result, with a note.
    Each finished part is put in `store`, and those that are there from the same inputs are not computed again.
    """
    options, source = questions[0].options, source or questions[0].source()
    with _TURN, ExitStack() as files:
        checkpoints = prepare_checkpoints(options.models, source, options)
        checkpoints = checkpoints if isinstance(options.models, Mapping) else _without_paths(checkpoints)
        in_progress = [
            Progress(question, Spill(files.enter_context(tempfile.TemporaryFile())), lenient) for question in questions
        ]
        _check(in_progress, checkpoints)
        wants_manifests = len(checkpoints) > 1 or any(question.reads_manifests for question in questions)
        manifests = {one.label: one.manifest() for one in checkpoints} if wants_manifests else {}
        run = _Run(checkpoints, source, options, store, manifests)
        if store:
            run.restore(in_progress, store)
        for place, checkpoint in enumerate(checkpoints):
            wanted = []
            for progress in in_progress:
                if found := progress.restored.get(checkpoint.label):
                    progress.parts |= found.parts
                    progress.memo |= found.memo
                    progress.key = found.key
                elif checkpoint.label not in progress.skipped:
                    wanted.append(progress)
            if wanted:
                run.visit(place, wanted)

    with waiting("Comparing the checkpoints"):
        results = [progress.result(source.options, options.seed) for progress in in_progress if progress.parts]
    unanswered = {
        progress.question.presentation.title: " ".join(dict.fromkeys(progress.skipped.values()))
        for progress in in_progress
        if not progress.parts
    }
    return results, unanswered


def answer(question: Question, source: Source | None = None) -> Result:
    """One question's result. If it has the option `resume`, finished work is kept in that folder."""
    store = None
    if (folder := question.options.resume) is not None:
        store = Store.under(Path(folder).expanduser())
        check_writable(store.folder)
    return answer_all([question], source=source, lenient=False, store=store)[0][0]
