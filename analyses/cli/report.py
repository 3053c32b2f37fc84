"""`normscope report`: every analysis that declares a section, on one page."""

from dataclasses import replace
from inspect import Parameter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyses.cli.output import OutputFlags
from analyses.cli.subcommands import command
from analyses.declaration import Declaration, Section, declarations
from analyses.options import DOCUMENTATION
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.runner import Question

UNFINISHED = ".normscope-parts"
_HELP = """Run the analyses, print the comparison and write an HTML report (by default to normscope-report/).

If it is interrupted, the same command goes on from the parts that were finished.

Args:
    brief: Only the five analyses that read all the text.
"""


def _question(declaration: Declaration, section: Section, arguments: dict[str, Any]) -> "Question":
    given = {name: value for name, value in arguments.items() if name in declaration.parameters}
    limits = {name: min(given.get(name) or most, most) for name, most in section.at_most.items()}
    return declaration.question(**given | limits | dict(section.options) | ({} if section.leads else {"pack": False}))


def questions(**arguments: Any) -> list[list["Question"]]:
    """The report's questions, in groups that read one input. The first group reads all the text."""
    sections = sorted(((x.section, x) for x in declarations().values() if x.section), key=lambda pair: pair[0].place)
    groups = groupby(sections, lambda pair: (pair[0].leads, pair[0].at_most))
    return [[_question(declaration, section, arguments) for section, declaration in group] for _, group in groups]


def _run(arguments: dict[str, Any], output: OutputFlags, source: str) -> None:
    from interp import processes
    from interp.results.text.prose import as_text
    from interp.runner import answer_all
    from interp.runner.resume import Store

    out, groups = (
        output.out or Path("normscope-report"),
        questions(**arguments)[: 1 if arguments.get("brief") else None],
    )
    output, store = replace(output, out=out), Store(out / UNFINISHED)
    output.check(*(question.presentation.name for group in groups for question in group))
    leading, skipped = answer_all(groups[0], store=store)
    reasons = [f"{title} was skipped. {reason}" for title, reason in skipped.items()]
    if not leading:
        raise NormscopeError(" ".join(reasons))
    if processes.is_main():
        print(as_text(leading, headline=True, extra=reasons), flush=True)
    results = list(leading)
    for group in groups[1:]:
        try:
            found, unanswered = answer_all(group, store=store)
        except NormscopeError as error:  # The group's own input may not suit a model. That must not lose the rest.
            found, unanswered = [], {question.presentation.title: str(error) for question in group}
        results += found
        skipped |= unanswered
    output.write({result.analysis: result for result in results}, source, skipped, len(leading))
    store.clear()


_SHARED = declarations()["confidence"].parameters.values()  # It has no options of its own.
_BRIEF = Parameter("brief", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
_ARGUMENTS = "".join(f"    {parameter.name}: {DOCUMENTATION[parameter.name]}\n" for parameter in list(_SHARED)[2:])
report = command("report", _HELP + _ARGUMENTS, [*_SHARED, _BRIEF], _run)
