"""`normscope report`: every analysis, on one page."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from analyses.cli import ff_maps, layers, norm_lab, patching
from analyses.cli.shared import DEFAULTS, Checkpoints, Flags
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.runner import Question

UNFINISHED = ".normscope-parts"
#: The costlier analyses, each on a small input of its own: a title, the folders that it writes, and what runs it.
_FURTHER = [
    ("Patching", ["patching"], patching.section),
    ("Maps through the feed-forward block", ["ff_maps"], ff_maps.section),
    ("Layer order", ["layer_order", "layer_similarity"], layers.section),
    ("What the norms compute", ["norm_curves"], norm_lab.section),
]


def text_questions() -> list["Question"]:
    """They share one forward pass. The loss comes first, because every other comparison is read beside it."""
    from analyses.questions.attention_sinks import AttentionSinks
    from analyses.questions.confidence import Confidence
    from analyses.questions.direct_effect import DirectEffect
    from analyses.questions.entropy_neurons import EntropyNeurons
    from analyses.questions.first_token_norms import FirstTokenNorms

    return [Confidence(), DirectEffect(), FirstTokenNorms(), AttentionSinks(), EntropyNeurons()]


def report(
    models: Checkpoints, /, *, brief: Annotated[bool, Parameter(negative=())] = False, flags: Flags = DEFAULTS
) -> None:
    """Run the analyses, print the comparison and write an HTML report (by default to normscope-report/).

    If it is interrupted, the same command goes on from the parts that were finished.

    Args:
        brief: Only the five analyses that read all the text.
    """
    from interp import processes
    from interp.results.text.prose import as_text
    from interp.runner import Settings, answer_all
    from interp.runner.resume import Store

    questions, further = text_questions(), [] if brief else _FURTHER
    out = flags.out or Path("normscope-report")
    flags, store = replace(flags, out=out), Store(out / UNFINISHED)
    flags.check_output(*(q.presentation.name for q in questions), *(name for _, names, _ in further for name in names))
    settings = Settings.of(flags.options)
    leading, skipped = answer_all(questions, models, settings.text(flags.texts()), settings, store=store)
    reasons = [f"{title} was skipped. {reason}" for title, reason in skipped.items()]
    if not leading:
        raise NormscopeError(" ".join(reasons))
    if processes.is_main():
        print(as_text(leading, headline=True, extra=reasons), flush=True)

    results = list(leading)
    for title, _, section in further:
        try:
            found, unanswered = section(models, flags, store)
        except NormscopeError as error:  # Its own input may not suit a model. That must not lose the rest.
            found, unanswered = [], {title: str(error)}
        results += found
        skipped |= unanswered
    flags.write({result.analysis: result for result in results}, flags.source, skipped, len(leading))
    store.clear()
