"""Takes questions over checkpoints and batches. An analysis imports what it needs from here."""

from interp.runner.checkpoints import Models
from interp.runner.options import Options, Settings, documented
from interp.runner.question import Context, Probe, Question, Rows
from interp.runner.run import answer, answer_all

__all__ = [
    "Context",
    "Models",
    "Options",
    "Probe",
    "Question",
    "Rows",
    "Settings",
    "answer",
    "answer_all",
    "documented",
]
