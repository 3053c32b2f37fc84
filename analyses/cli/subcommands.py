"""A subcommand for each analysis, with flags that follow from the parameters of its declaration."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from inspect import Parameter as Declared
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from cyclopts import Parameter

from analyses.cli.inputs import INPUT_FLAGS, SAMPLE_IN_WORDS, TableFlags
from analyses.cli.output import OutputFlags
from analyses.declaration import Declaration
from analyses.options import SHARED, Flag
from interp.validation import parts_of

_MODELS = Flag(list[str], "Hub names or folders, as in gpt2 gpt2:ln-free. The first is the baseline.", name="MODEL")
#: What an analysis reads if no file is named, by the first of these parameters that it has.
_DEFAULT_INPUTS = {"texts": SAMPLE_IN_WORDS, "pairs": "IOI prompts", "prompt": "one prompt", "tasks": "lm-eval's tasks"}
#: Does a subcommand's work, given the function's arguments, the output flags and a name for the input.
Work = Callable[[dict[str, Any], OutputFlags, str], None]


def _spelling(parameter: Declared) -> Flag:
    """The option's own `Flag`, or else the first type in its annotation that a command line can parse."""
    parts = list(parts_of(parameter.annotation))
    if own := [part for part in parts if isinstance(part, Flag)] + [_MODELS] * (parameter.name == "models"):
        return own[0]
    kind = next((part for part in parts if get_origin(part) is Literal or part in (int, float, bool)), str)
    return Flag(list[kind] if any(get_origin(part) is list for part in parts) else kind)  # type: ignore[valid-type]


def _has_own_flag(parameter: Declared) -> bool:
    return any(isinstance(part, Flag) for part in parts_of(parameter.annotation))


def _flag(parameter: Declared, first: bool) -> Declared:
    if flags := INPUT_FLAGS.get(parameter.name):
        return Declared(parameter.name, Declared.KEYWORD_ONLY, default=flags(), annotation=flags)
    flag, default = _spelling(parameter), parameter.default
    settings: dict[str, Any] = {key: text for key, text in (("name", flag.name), ("help", flag.help)) if text}
    settings |= {"group": "Input and output"} if parameter.name in SHARED else {}
    settings |= {"negative": ()} if default is False else {}
    if _has_own_flag(parameter) and default not in (None, Declared.empty):
        # Python's default need not be of the flag's type. Left out, the flag is not passed, and that default applies.
        settings |= {"show_default": lambda _: parameter.default}
        default = None
    if get_origin(flag.kind) is list and not first:
        settings |= {"consume_multiple": True, "json_list": False}
        default = default if default is None else [default]
    kind = flag.kind | None if default is None else flag.kind
    place = Declared.POSITIONAL_ONLY if first else Declared.KEYWORD_ONLY
    return Declared(parameter.name, place, default=default, annotation=Annotated[kind, Parameter(**settings)])


def command(name: str, doc: str | None, parameters: Iterable[Declared], run: Work) -> Callable[..., None]:
    """A subcommand as the function that cyclopts takes. The first parameter is positional, and the rest are flags."""
    declared = {parameter.name: parameter for parameter in parameters}
    flags = [_flag(parameter, not index) for index, parameter in enumerate(declared.values())]
    if declared.keys() & INPUT_FLAGS.keys():
        flags.append(Declared("table_flags", Declared.KEYWORD_ONLY, default=TableFlags(), annotation=TableFlags))
    signature = inspect.Signature(
        [*flags, Declared("output", Declared.KEYWORD_ONLY, default=OutputFlags(), annotation=OutputFlags)]
    )

    def call(*positional: Any, **keywords: Any) -> None:
        given = signature.bind(*positional, **keywords).arguments
        output, sources = given.pop("output", OutputFlags()), []
        table_flags = given.pop("table_flags", None)
        for key, value in given.items():
            if key in INPUT_FLAGS:
                given[key] = value.read(given.get("seed", 0), table_flags)
                sources.append(value.source)
            elif value is not None:
                given[key] = _spelling(declared[key]).read(value)
                sources += [value.name] if isinstance(value, Path) else []
        default = next((_DEFAULT_INPUTS[key] for key in declared if key in _DEFAULT_INPUTS), "inputs of its own")
        run(given, output, " and ".join(filter(None, sources)) or default)

    annotations = {flag.name: flag.annotation for flag in signature.parameters.values()}
    call.__name__, call.__doc__, call.__annotations__, vars(call)["__signature__"] = name, doc, annotations, signature
    return call


def subcommand(declaration: Declaration) -> Callable[..., None]:
    """An analysis's subcommand, which runs it, prints the summary and writes the files."""
    function, parameters = declaration.function, dict(declaration.parameters)
    keeps_runs = parameters.pop("out", None)  # Such an analysis fills --out itself, and its result goes inside.
    resumes = parameters.pop("resume", None)  # It keeps its finished work under --out, until the result is written.

    def run(arguments: dict[str, Any], output: OutputFlags, source: str) -> None:
        from interp import processes
        from interp.runner.store import Store

        if keeps_runs and output.out:
            arguments["out"], output = output.out, replace(output, out=output.out / "result")
        output.check({"": function.__name__})
        result = function(**arguments | ({"resume": output.out} if resumes else {}))
        if processes.is_main():
            print(result)
        output.write({"": result}, source, {})
        if resumes and output.out:
            Store.under(output.out).clear()

    return command(function.__name__, function.__doc__, parameters.values(), run)
