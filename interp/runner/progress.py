"""One question's progress over the checkpoints of a call."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from interp.errors import UnsupportedError
from interp.models.architecture.changed_norms import NormMode
from interp.results.comparison import Measurements, compare_checkpoints
from interp.results.crossed import SUFFIXES
from interp.results.result import Result, unique_label
from interp.runner.question import Question
from interp.runner.spill import Spill

#: The folders of an absolute path that opens a message, as a checkpoint's name does.
_ABSOLUTE = re.compile(r"^(?:[A-Z]:|~)?[/\\][^:,]*[/\\]")


@dataclass(eq=False)
class Progress:
    question: Question
    spill: Spill
    lenient: bool
    memo: dict[str, Any] = field(default_factory=dict)
    #: By checkpoint, and then by the label of each of its runs.
    finished: dict[str, dict[str, Measurements]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    baseline_key: str = ""  # In a run that can be resumed, the key of the first checkpoint's part.

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """If `lenient`, a checkpoint for which the question has no meaning is left out, and the rest go on."""
        try:
            yield
        except UnsupportedError as error:
            if not self.lenient:
                raise UnsupportedError(f"{label}: {error}") from None
            self.skipped[label] = _ABSOLUTE.sub("", str(error))

    def runs(self, label: str, has_live_norms: bool, labels: Sequence[str]) -> dict[str, NormMode]:
        """The labels under which a checkpoint is run, each with what its norms do in a changed run."""
        wanted, live = self.question.options.norms, dict[str, NormMode]({label: "live"})
        other: NormMode = "frozen" if has_live_norms else "restored"
        changed = {unique_label(label + SUFFIXES[other], labels): other}
        if wanted == "crossed" or (wanted == "both" and has_live_norms):
            return live | changed
        return changed if wanted == other else live

    def result(self, labels: Sequence[str], source_options: dict[str, Any], seed: int) -> Result:
        question = self.question
        parts = {run: part for label in labels for run, part in self.finished.get(label, {}).items()}
        saved = question.saved_options | question.runner_options | source_options | {"seed": seed}
        derived = compare_checkpoints(question.presentation, parts, seed, question.options.by)
        derived.notes += [f"{label} is left out. {reason}" for label, reason in self.skipped.items()]
        return Result(question.presentation, saved, parts, derived, question.defaults)
