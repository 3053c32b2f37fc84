"""An analysis is declared by its public function. Its validation, subcommand and saved options follow from that."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

import analyses
from analyses.options import DOCUMENTATION, INPUTS, RUNNER, SHARED, Result
from interp.errors import NormscopeError
from interp.validation import checked

if TYPE_CHECKING:
    from interp.runner import Question

F = TypeVar("F", bound=Callable[..., Result])


@dataclass(frozen=True)
class Section:
    """An analysis's place in the report. With no limits and no options, it reads all the text and opens the page."""

    place: int
    at_most: Mapping[str, int] = field(default_factory=dict)  # Limits on shared options, for a costly analysis.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def leads(self) -> bool:
        return not (self.at_most or self.options)


@dataclass(frozen=True)
class Declaration:
    function: Callable[..., Result]
    question_name: str
    section: Section | None
    has_command: bool

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        types, signature = get_type_hints(self.function, include_extras=True), inspect.signature(self.function)
        return {name: parameter.replace(annotation=types[name]) for name, parameter in signature.parameters.items()}

    def validated(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call, with the defaults filled in."""
        given = {name: parameter.default for name, parameter in self.parameters.items()} | dict(arguments)
        return {name: checked(name, self.parameters[name].annotation, x) for name, x in given.items()}

    def _with_pairs_in_place(self, given: dict[str, Any]) -> dict[str, Any]:
        """Pairs that were passed as `texts`, as in `ablate(model, pairs)`, become `pairs`."""
        from interp.data.pair_rows import holds_pairs

        if given.get("texts") is None or given.get("pairs") is not None:
            return given
        are_pairs, source = holds_pairs(given["texts"])
        if are_pairs and "pairs" not in given:
            raise NormscopeError(
                f"{self.function.__name__} reads only text, and these are pairs. To read their clean prompts as text, "
                "pass interp.read_texts(pairs, column='clean'), or --column clean on the command line."
            )
        return given | ({"texts": None, "pairs": source} if are_pairs else {"texts": source})

    def question(self, **arguments: Any) -> "Question":
        """The call as a question that has not been asked yet, so that several can share one pass over the text."""
        given = self._with_pairs_in_place(self.validated(arguments))
        shared = INPUTS | SHARED | RUNNER
        own = (p for p in self.parameters.values() if p.kind is p.KEYWORD_ONLY and p.name not in shared)
        defaults = {
            parameter.name: checked(parameter.name, parameter.annotation, parameter.default) for parameter in own
        }
        kind = getattr(import_module(f"{self.function.__module__}.question"), self.question_name)
        return kind(get_type_hints(kind)["options"].of(given), defaults)


def _completed(function: Callable[..., Result]) -> str:
    """The docstring, with the shared options among its Args, in the order of the signature."""
    start, _, end = inspect.cleandoc(function.__doc__ or "").partition("\n\nReturns:")
    start, _, own = start.partition("\n\nArgs:")
    entries = DOCUMENTATION | dict(re.findall(r"\n    (\w+): (.*(?:\n {8}.*)*)", own))
    arguments = "".join(f"\n    {name}: {entries[name]}" for name in inspect.signature(function).parameters)
    return f"{start}\n\nArgs:{arguments}\n\nReturns:{end}"


def analysis(question: str = "", *, report: Section | None = None, command: bool = True) -> Callable[[F], F]:
    """Declare an analysis.

    Args:
        question: The name of its `Question`, in `question.py` beside the declaration. It is imported on the first call.
        report: Its section of `normscope report`, if it has one.
        command: False for an analysis whose arguments a command line cannot express.
    """

    def declare(function: F) -> F:
        function.__doc__ = _completed(function)
        vars(function)["declaration"] = Declaration(function, question, report, command)
        return function

    return declare


def declared(function: Callable[..., Result]) -> Declaration:
    return vars(function)["declaration"]


def declarations() -> dict[str, Declaration]:
    return {name: declared(getattr(analyses, name)) for name in vars(analyses)["__all__"]}


def ask(function: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    """Answer a call to an analysis. Its whole body is `return ask(itself, locals())`."""
    from interp.runner import answer

    return answer(declared(function).question(**arguments))
