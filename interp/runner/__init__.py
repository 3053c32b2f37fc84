"""Takes questions over checkpoints and batches. An analysis imports what it needs from here."""

from interp.runner.options import Options
from interp.runner.question import Context, Probe, Question, Rows
from interp.runner.run import answer, answer_all

__all__ = ["Context", "Options", "Probe", "Question", "Rows", "answer", "answer_all"]
