"""`normscope report`: every analysis that declares a section, on one page."""

from collections.abc import Sequence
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
    from interp.runner import Options, Question
    from interp.runner.run import Answers
    from interp.runner.store import Store

_STRIDE = 5  # One more than a scene has pairs, so that each of its four kinds of pair takes its turn.
_HELP = """Run the analyses, print the comparison and write an HTML report (by default to normscope-report/).

The page is first written without the slower sections and the twins that are still to be made, and says so.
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


def _unmade_twins(options: "Options") -> list[int]:
    """The places of the twins that are not in the cache yet. The baseline cannot wait for the others."""
    from interp import processes
    from interp.loading.checkpoints import locate
    from interp.loading.names import Name

    twins = {place: name for place, name in enumerate(options.models) if Name.parse(name).recipe}
    unmade = [place for place, name in twins.items() if not locate(name, tokenizer=options.tokenizer).is_made()]
    return processes.gathered([[] if 0 in unmade else unmade])[0]


def _still_to_come(sections: Sequence["Question"], twins: Sequence[str]) -> list[str]:
    coming = [f"the sections {', '.join(one.presentation.title for one in sections)}"] if sections else []
    coming += [f"{name}, which must first be made" for name in twins]
    advice = "Reload this page later. If the command was stopped, run it again, and it goes on."
    return [f"Still to come: {'; '.join(coming)}.", advice] if coming else []


def _further(group: list["Question"], baseline: str, store: "Store", later: Sequence[int]) -> "Answers":
    """The answers of a group that has an input of its own. If that does not suit a model, the rest are not lost."""
    from interp.data.tasks.ioi import BuiltInPrompts
    from interp.runner.run import Answers, answer_all

    try:
        read = group[0].source()
        read = _OnePerScene(read, baseline) if isinstance(read, BuiltInPrompts) else read
        return answer_all(group, source=read, store=store, later=later)
    except NormscopeError as error:
        return Answers([], {question.presentation.title: str(error) for question in group})


def _run(arguments: dict[str, Any], output: OutputFlags, source: str) -> None:
    """With twins to make, the report is first made without them. The second round finds those parts in the store."""
    from interp import processes
    from interp.files import public_name
    from interp.results.text.prose import as_text
    from interp.runner import answer_all
    from interp.runner.store import Store

    out, names = output.out or Path("normscope-report"), [public_name(name) for name in arguments["models"]]
    first, *rest = questions(**arguments)[: 1 if arguments.get("brief") else None]
    output, store = replace(output, out=out), Store.under(out)
    output.check({one.presentation.name: one.presentation.name for group in (first, *rest) for one in group})
    unmade = _unmade_twins(first[0].options)
    rounds = [unmade, []] if unmade else [unmade]
    for later in rounds:
        leading, skipped = answer_all(first, store=store, later=later)
        reasons = [f"{title} was skipped. {reason}" for title, reason in skipped.items()]
        if not leading and later:
            continue
        if not leading:
            raise NormscopeError(" ".join(reasons))
        if processes.is_main():
            print(as_text(leading, headline=True, extra=reasons), flush=True)
        results, twins = {result.analysis: result for result in leading}, [names[place] for place in later]
        if rest and later == unmade:  # In a second round, the first one's page has more sections than this would.
            pending = _still_to_come([one for group in rest for one in group], twins)
            output.write(results, source, skipped, len(leading), pending)
        for group in rest:
            found, unanswered = _further(group, names[0], store, later)
            results |= {result.analysis: result for result in found}
            skipped |= unanswered
        output.write(results, source, skipped, len(leading), _still_to_come([], twins))
    store.clear()


_SHARED = declarations()["confidence"].parameters.values()  # It has no options of its own.
_NORMS = Parameter("norms", Parameter.KEYWORD_ONLY, default="crossed", annotation=Norms)
_BRIEF = Parameter("brief", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
_ARGUMENTS = "".join(f"    {parameter.name}: {DOCUMENTATION[parameter.name]}\n" for parameter in list(_SHARED)[2:])
report = command("report", _HELP + _ARGUMENTS, [*_SHARED, _BRIEF, _NORMS], _run)
