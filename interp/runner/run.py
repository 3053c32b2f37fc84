"""Ask questions of checkpoints, one checkpoint and one batch at a time."""

import gc
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from interp import processes
from interp.data.batches import Source
from interp.errors import UnsupportedError
from interp.files import check_writable, public_name
from interp.keys import key_of
from interp.models.architecture.changed_norms import NormMode
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model
from interp.models.memory import halving_batches
from interp.progress import say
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
from interp.runner.spill import Spill
from interp.runner.store import Store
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

    def baseline(self, progress: Progress) -> PreparedCheckpoint:
        return next(one for one in self.checkpoints if one.label not in progress.skipped)

    def _key(self, progress: Progress, checkpoint: PreparedCheckpoint, model: Model, record: dict[str, Any]) -> str:
        """All that one question's runs on one checkpoint read."""
        question, tokenizer = progress.question, model.encoder.tokenizer
        config = {name: repr(value) for name, value in model.config.to_dict().items() if not name.startswith("_")}
        units = [(unit.number, unit.identity) for unit in checkpoint.tokenised.units]
        read = [self.source.options, units, model.encoder.vocabulary_digest, repr(tokenizer.special_tokens_map)]
        record = record | {"device": model.device.type}  # Every process must reach the same key, whichever GPU it has.
        others: list[Any] = [self._has_others(progress), self.manifests if question.reads_manifests else None]
        if checkpoint is not self.baseline(progress):
            others += [progress.baseline_key, None if question.reads_baseline else progress.memo]
        settings = [question.presentation.name, question.key, self.options.batch_size, self._needs_twin_gap(progress)]
        return key_of(settings, checkpoint.label, record, config, read, others)

    def _reuse(self, store: Store, keys: Mapping[Progress, str], checkpoint: PreparedCheckpoint) -> list[Progress]:
        """Take up the parts that an earlier run finished, and return the questions that still need this checkpoint."""
        wanted = []
        for progress, key in keys.items():
            if checkpoint is self.baseline(progress):
                progress.baseline_key = key
            if kept := store.at(key).read():
                progress.finished[checkpoint.label] = {label: Measurements(**x) for label, x in kept["parts"].items()}
                progress.memo |= kept["memo"]
            else:
                wanted.append(progress)
        if count := len(keys) - len(wanted):
            say(f"Resuming {checkpoint.label}. Finished parts reused: {count}.")
        processes.wait()  # Until all have read the parts, none may write one.
        return wanted

    def visit(self, checkpoint: PreparedCheckpoint, in_progress: Sequence[Progress], reuse: bool = True) -> None:
        """Put every question to one checkpoint. They share one forward pass."""
        if checkpoint.by_name and (checkpoint is not self.checkpoints[0] or self.store):
            gc.collect()  # A bridge is full of cycles, so the last one's weights are still held.
        model, units = checkpoint.open(), provenance.inputs_table(checkpoint.tokenised)
        record = provenance.record(model, checkpoint.tokenised, units, self.options.seed)
        keys = {one: self._key(one, checkpoint, model, record) for one in in_progress if self.store}
        if self.store and reuse:
            in_progress = self._reuse(self.store, keys, checkpoint)
            # What a question reads of its baseline is too large to keep, so a reused baseline is then run again.
            if stale := [one for one in in_progress if one.question.reads_baseline and one.finished and not one.memo]:
                del model
                for progress in stale:
                    self.visit(self.baseline(progress), [progress], reuse=False)
                return self.visit(checkpoint, in_progress, reuse=False)
        return self._measure(checkpoint, model, units, record, in_progress, keys) if in_progress else None

    def _measure(
        self,
        checkpoint: PreparedCheckpoint,
        model: Model,
        units: pd.DataFrame,
        record: dict[str, Any],
        in_progress: Sequence[Progress],
        keys: Mapping[Progress, str],
    ) -> None:
        has_live_norms = any(norm.state == "live" for norm in model.norms.values())
        labels = [other.label for other in self.checkpoints]
        runs = {progress: progress.runs(checkpoint.label, has_live_norms, labels) for progress in in_progress}
        parts: dict[Progress, dict[str, Measurements]] = {progress: {} for progress in in_progress}

        def take(turn: int, memos: Mapping[Progress, dict[str, Any]]) -> None:
            """After an out-of-memory error this is called again, and starts each unfinished question afresh."""
            active = []
            for progress, own in runs.items():
                if len(parts[progress]) == turn < len(own) and checkpoint.label not in progress.skipped:
                    progress.memo = dict(memos[progress])
                    with progress.attempt(checkpoint.label):
                        active.append(self._start(progress, checkpoint, model, record, own, turn, keys.get(progress)))
            for sharded in (False, True):
                _listen([one for one in active if one.probe.taps and one.context.sharded == sharded])
            for one in active:
                progress = one.progress
                with progress.attempt(checkpoint.label):
                    parts[progress][one.context.label] = self._finish(one, units)
                if len(parts[progress]) == len(runs[progress]):
                    self._keep(progress, checkpoint, parts[progress], keys.get(progress))

        with model.evaluating():
            if any(map(self._needs_twin_gap, in_progress)):
                record["input_loss"] = input_loss(model, checkpoint.tokenised.units, self.options.batch_size)
            longest = max(len(unit.tokens) for unit in checkpoint.tokenised.units)
            for turn in range(max(map(len, runs.values()))):  # A later run may read what the live one chose.
                memos = {progress: progress.memo for progress in in_progress}
                halving_batches(partial(take, turn, memos), checkpoint.label, longest)

    def _start(
        self,
        progress: Progress,
        checkpoint: PreparedCheckpoint,
        model: Model,
        record: dict[str, Any],
        runs: Mapping[str, NormMode],
        turn: int,
        key: str | None,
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
            is_baseline=checkpoint is self.baseline(progress) and not turn,
            has_others=self._has_others(progress) or len(runs) > 1,
            memo=progress.memo,
            spill=progress.spill,
            sharded=progress.question.sharded and processes.count() > 1,
            norms=norms,
            manifests=self.manifests,
            journal=self.store and self.store.at(key, "groups").at(label, processes.index(), processes.count()),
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

    def _keep(
        self, progress: Progress, checkpoint: PreparedCheckpoint, parts: dict[str, Measurements], key: str | None
    ) -> None:
        progress.finished[checkpoint.label] = parts
        if self.store and processes.is_main():
            memo = {} if progress.question.reads_baseline else progress.memo
            self.store.at(key).write({"parts": {label: vars(part) for label, part in parts.items()}, "memo": memo})
            self.store.at(key, "groups").clear()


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
                progress.question.check_input(checkpoint.tokenised.units, checkpoint.encoder)


class Answers(NamedTuple):
    results: list[Result]
    unanswered: dict[str, str]  # For each question that no checkpoint could answer, its title and the reason.


def answer_all(
    questions: Sequence[Question],
    *,
    source: Source | None = None,
    lenient: bool = True,
    store: Store | None = None,
    later: Collection[int] = (),
) -> Answers:
    """The questions share the first one's checkpoints and shared options, and its input unless `source` is given.

    If `lenient`, a checkpoint for which a question has no meaning is left out of that result, with a note.
    Each finished part is put in `store`, and those that are there from the same inputs are not computed again.
    The twins at the places `later` are not made or run. The rest run as they would beside them.
    """
    options, source = questions[0].options, source or questions[0].source()
    with _TURN, ExitStack() as files:
        checkpoints = prepare_checkpoints(options.models, source, options)
        checkpoints = checkpoints if isinstance(options.models, Mapping) else _without_paths(checkpoints)
        in_progress = [
            Progress(question, Spill(files.enter_context(tempfile.TemporaryFile())), lenient) for question in questions
        ]
        _check(in_progress, checkpoints)
        labels, waits = [one.label for one in checkpoints], {checkpoints[place].label for place in later}
        manifests: dict[str, dict[str, Any] | None] = {}
        if len(checkpoints) > 1 or any(question.reads_manifests for question in questions):
            manifests = {one.label: {} if one.label in waits else one.manifest() for one in checkpoints}
        run = _Run(checkpoints, source, options, store, manifests)
        for checkpoint in checkpoints:
            wanted = [one for one in in_progress if checkpoint.label not in one.skipped]
            wanted = [one for one in wanted if waits.isdisjoint([checkpoint.label, run.baseline(one).label])]
            if wanted:
                run.visit(checkpoint, wanted)
    with waiting("Comparing the checkpoints"):
        results = [one.result(labels, source.options, options.seed) for one in in_progress if one.finished]
    unanswered = {
        one.question.presentation.title: " ".join(dict.fromkeys(one.skipped.values()))
        for one in in_progress
        if len(one.skipped) == len(checkpoints)
    }
    return Answers(results, unanswered)


def answer(question: Question, source: Source | None = None) -> Result:
    """One question's result. If it has the option `resume`, finished work is kept in that folder."""
    store = None
    if (folder := question.options.resume) is not None:
        store = Store.under(Path(folder).expanduser())
        check_writable(store.folder)
    return answer_all([question], source=source, lenient=False, store=store).results[0]
