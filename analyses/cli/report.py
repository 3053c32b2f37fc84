"""`normscope report`: every analysis that declares a section, on one page."""

from dataclasses import dataclass, replace
from inspect import Parameter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyses.cli.output import OutputFlags
from analyses.cli.subcommands import command
from analyses.declaration import Declaration, Section, declarations
from analyses.options import DOCUMENTATION, Norms
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.data.batches import Tokenised
    from interp.data.encoder import Encoder
    from interp.data.tasks.ioi import BuiltInPrompts
    from interp.runner import Question

_STRIDE = 5  # One more than a scene has pairs, so that each of its four kinds of pair takes its turn.
_HELP = """Run the analyses, print the comparison and write an HTML report (by default to normscope-report/).

If it is interrupted, the same command goes on from the parts that were finished.

Args:
    brief: Only the five analyses that read all the text.
    norms: For the analyses that intervene: what the norms do in a changed run. crossed adds frozen norms to
        a checkpoint that has norms, and restored norms to one that has none.
"""


@dataclass(frozen=True)
class _OnePerScene:
    """Built-in IOI pairs that are each from another scene, since an interval counts a scene's four pairs as one."""

    prompts: "BuiltInPrompts"
    model: str  # The baseline's name.
    noun = "pair"

    @property
    def options(self) -> dict[str, Any]:
        return self.prompts.options

    def tokenise(self, encoder: "Encoder") -> "Tokenised":
        from interp.data.tasks.ioi import ioi

        count, seed = _STRIDE * (self.prompts.max_docs or 32), self.prompts.seed
        every = replace(self.prompts, max_docs=count).tokenise(encoder)
        units = [replace(unit, number=number) for number, unit in enumerate(every.units[::_STRIDE])]
        usual = ioi(count, seed) == ioi(count, seed, tokenizer=encoder.tokenizer)
        names = "" if usual else f", tokenizer=interp.load({self.model!r}).tokenizer"
        record = {"pairs": len(units), "source": f"interp.ioi({count}, seed={seed}{names})[::{_STRIDE}]"}
        return replace(every, units=units, record=every.record | record)


def _reads_prompts(declaration: Declaration) -> bool:
    """Whether its input is pairs, and not the report's text."""
    return list(declaration.parameters)[1] == "pairs"


def _question(declaration: Declaration, section: Section, arguments: dict[str, Any]) -> "Question":
    given = {name: value for name, value in arguments.items() if name in declaration.parameters}
    limits = {name: min(given.get(name) or most, most) for name, most in section.at_most.items()}
    if _reads_prompts(declaration):
        given = {name: value for name, value in given.items() if name not in ("texts", "by")}
    given = {"norms": "crossed"} | given if "norms" in declaration.parameters else given
    return declaration.question(**given | limits | dict(section.options) | ({} if section.leads else {"pack": False}))


def questions(**arguments: Any) -> list[list["Question"]]:
    """The report's questions, in groups that read one input. The first group reads all the text."""
    sections = sorted(((x.section, x) for x in declarations().values() if x.section), key=lambda pair: pair[0].place)
    groups = groupby(sections, lambda pair: (pair[0].leads, pair[0].at_most))
    return [[_question(declaration, section, arguments) for section, declaration in group] for _, group in groups]


def _run(arguments: dict[str, Any], output: OutputFlags, source: str) -> None:
    from interp import processes
    from interp.data.tasks.ioi import BuiltInPrompts
    from interp.files import public_name
    from interp.results.text.prose import as_text
    from interp.runner import answer_all
    from interp.runner.store import Store

    out, groups = (
        output.out or Path("normscope-report"),
        questions(**arguments)[: 1 if arguments.get("brief") else None],
    )
    output, store = replace(output, out=out), Store.under(out)
    output.check({one.presentation.name: one.presentation.name for group in groups for one in group})
    leading, skipped = answer_all(groups[0], store=store)
    reasons = [f"{title} was skipped. {reason}" for title, reason in skipped.items()]
    if not leading:
        raise NormscopeError(" ".join(reasons))
    if processes.is_main():
        print(as_text(leading, headline=True, extra=reasons), flush=True)
    results, baseline = list(leading), public_name(arguments["models"][0])
    for group in groups[1:]:
        try:
            read = group[0].source()
            read = _OnePerScene(read, baseline) if isinstance(read, BuiltInPrompts) else read
            found, unanswered = answer_all(group, source=read, store=store)
        except NormscopeError as error:  # The group's own input may not suit a model. That must not lose the rest.
            found, unanswered = [], {question.presentation.title: str(error) for question in group}
        results += found
        skipped |= unanswered
    output.write({result.analysis: result for result in results}, source, skipped, len(leading))
    store.clear()


_SHARED = declarations()["confidence"].parameters.values()  # It has no options of its own.
_NORMS = Parameter("norms", Parameter.KEYWORD_ONLY, default="crossed", annotation=Norms)
_BRIEF = Parameter("brief", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
_ARGUMENTS = "".join(f"    {parameter.name}: {DOCUMENTATION[parameter.name]}\n" for parameter in list(_SHARED)[2:])
report = command("report", _HELP + _ARGUMENTS, [*_SHARED, _BRIEF, _NORMS], _run)
