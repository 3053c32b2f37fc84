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
from interp.data.units import Source
from interp.errors import UnsupportedError
from interp.models.families import family_of
from interp.models.kernels import FastProducts
from interp.models.model import Model
from interp.results.contrast import Part, contrast, identity
from interp.results.estimate import Sample
from interp.results.result import Result
from interp.runner import provenance
from interp.runner.entries import Entry, Models, entries_of
from interp.runner.options import Settings
from interp.runner.question import Context, Probe, Question, Rows
from interp.runner.resume import Finished, Store, key_of
from interp.runner.spill import Spill


@dataclass
class _Inquiry:
    """One question's progress over the checkpoints."""

    question: Question
    spill: Spill
    lenient: bool
    memo: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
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
    entries: Sequence[Entry]
    source: Source
    settings: Settings
    store: Store | None

    def _has_others(self, inquiry: _Inquiry) -> bool:
        return len(self.entries) - len(inquiry.skipped) > 1

    def _open(self, entry: Entry) -> tuple[Model, pd.DataFrame, dict[str, Any]]:
        if entry.by_name and (entry is not self.entries[0] or self.store):
            gc.collect()  # A bridge is full of cycles, so the last one's weights are still held.
        model, units = entry.open(), entry.tokenised.table()
        return model, units, provenance.record(model, entry.tokenised, units, self.settings.seed)

    def _inputs(self, entry: Entry, model: Model, units: pd.DataFrame, record: dict[str, Any]) -> str:
        """All that a checkpoint and its tokens bring to a part's key."""
        config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
        read = [self.source.options, units.to_dict("list"), model.encoder.vocabulary_digest]
        special = model.encoder.tokenizer.special_tokens_map
        record = record | {"device": model.device.type}  # Every process must reach the same key, whichever GPU it has.
        return key_of(entry.label, record, config, read, special, self.settings.batch_size)

    def _key(self, inquiry: _Inquiry, previous: str, inputs: str) -> str:
        return key_of(previous, repr(inquiry.question), self._has_others(inquiry), inputs)

    def restore(self, inquiries: Sequence[_Inquiry], store: Store) -> None:
        """Find the parts that are still good. Only a checkpoint's weights tell that, so each one is opened."""
        unbroken = dict.fromkeys(range(len(inquiries)), "")  # The last key of each question with no gap so far.
        for place, entry in enumerate(self.entries):
            inputs = ""
            for index, previous in list(unbroken.items()):
                inquiry = inquiries[index]
                if entry.label in inquiry.skipped:
                    continue
                if found := store.get(inquiry.question.layout.name, place):
                    inputs = inputs or self._inputs(entry, *self._open(entry))
                if found and found.key == self._key(inquiry, previous, inputs):
                    inquiry.restored[entry.label], unbroken[index] = found, found.key
                else:
                    del unbroken[index]
        for index, inquiry in enumerate(inquiries):
            if inquiry.restored and inquiry.question.reads_baseline and index not in unbroken:
                del inquiry.restored[next(iter(inquiry.restored))]  # What the others read of it was not kept.
        if (count := sum(len(inquiry.restored) for inquiry in inquiries)) and processes.is_main():
            print(f"Resuming from {store.folder}. Finished parts reused: {count}.", file=sys.stderr)
        processes.wait()  # Until all have read the parts, none may replace one.

    def visit(self, place: int, inquiries: Sequence[_Inquiry]) -> None:
        """Put every question to one checkpoint. They share one forward pass."""
        entry, settings = self.entries[place], self.settings
        model, units, record = self._open(entry)
        inputs = self._inputs(entry, model, units, record) if self.store else ""
        active: list[tuple[_Inquiry, Context, Probe, list[Rows]]] = []
        with model.evaluating():
            for inquiry in inquiries:
                context = Context(
                    entry.label,
                    model,
                    entry.tokenised.units,
                    settings.seed,
                    settings.batch_size,
                    identity(record),
                    is_baseline=not inquiry.parts,
                    has_others=self._has_others(inquiry),
                    memo=inquiry.memo,
                    spill=inquiry.spill,
                    sharded=inquiry.question.sharded and processes.count() > 1,
                )
                with inquiry.attempt(entry.label):
                    active.append((inquiry, context, inquiry.question.probe(context), []))

            for sharded in (False, True):
                _listen([(c, probe, rows) for _, c, probe, rows in active if probe.taps and c.sharded == sharded])

            for inquiry, context, probe, rows in active:
                rows += probe.revisit()
                stats = _gather(processes.gathered(rows) if context.sharded else rows)
                if not any(len(table) for table in stats.values()):
                    with inquiry.attempt(entry.label):
                        noun = self.source.noun
                        raise UnsupportedError(f"Every {noun} is one token long, so there is nothing to predict.")
                    continue
                tables = probe.tables(Sample(stats, units.set_index("unit")["hash"], settings.seed))
                notes = [*record["notes"], *context.notes, *provenance.overflow_notes(stats, self.source.noun)]
                inquiry.parts[entry.label] = Part(record | context.provenance | {"notes": notes}, units, stats, tables)
                if self.store:
                    inquiry.key = self._key(inquiry, inquiry.key, inputs)
                    memo = {} if inquiry.question.reads_baseline else inquiry.memo
                    finished = Finished(inquiry.key, inquiry.parts[entry.label], memo)
                    self.store.put(inquiry.question.layout.name, place, finished)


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
    questions: Sequence[Question],
    models: Models,
    source: Source,
    settings: Settings,
    *,
    lenient: bool = True,
    store: Store | None = None,
) -> tuple[list[Result], dict[str, str]]:
    """The results, and for each question that no checkpoint could answer, its title and the reason.

    If `lenient`, a checkpoint for which a question has no meaning is left out of that result, with a note.
    Each finished part is put in `store`, and those that are there from the same inputs are not computed again.
    """
    entries = entries_of(models, source, settings)
    run = _Run(entries, source, settings, store)
    with ExitStack() as files:
        inquiries = [
            _Inquiry(question, Spill(files.enter_context(tempfile.TemporaryFile())), lenient) for question in questions
        ]
        for entry in entries:
            for inquiry in inquiries:
                with inquiry.attempt(entry.label):
                    inquiry.question.check(family_of(entry.config), entry.config)
        if store:
            run.restore(inquiries, store)
        for place, entry in enumerate(entries):
            for inquiry in inquiries:
                if found := inquiry.restored.get(entry.label):
                    inquiry.parts[entry.label], inquiry.key = found.part, found.key
                    inquiry.memo |= found.memo
            if wanted := [i for i in inquiries if entry.label not in i.skipped and entry.label not in i.parts]:
                run.visit(place, wanted)

    results, unanswered = [], {}
    for inquiry in inquiries:
        layout = inquiry.question.layout
        if inquiry.parts:
            options = inquiry.question.options | source.options | {"seed": settings.seed}
            derived = contrast(layout, inquiry.parts, settings.seed)
            derived.notes += [f"{label} is left out. {reason}" for label, reason in inquiry.skipped.items()]
            results.append(Result(layout, options, inquiry.parts, derived))
        else:
            unanswered[layout.title] = " ".join(dict.fromkeys(inquiry.skipped.values()))
    return results, unanswered


def answer(question: Question, models: Models, source: Source, settings: Settings) -> Result:
    return answer_all([question], models, source, settings, lenient=False)[0][0]
