"""The `normscope` command. Nothing heavy is imported until a subcommand runs."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version

from cyclopts import App, Parameter

from analyses.cli import files, report
from analyses.cli.reproduce import reproduce
from analyses.cli.subcommands import subcommand
from analyses.declaration import declarations
from interp.errors import NormscopeError

app = App(
    name="normscope",
    version=lambda: version("normscope"),
    help="Compare transformers with and without LayerNorm.",
    default_parameter=Parameter(negative_iterable=()),
    result_action="return_none",
)
_ANALYSES = [subcommand(declaration) for declaration in declarations().values() if declaration.has_command]
COMMANDS: list[Callable[..., None]] = [
    report.report,
    *_ANALYSES,
    reproduce,
    files.remove_norm,
    files.fold_norms,
    files.describe,
    files.plot,
]
for order, command in enumerate(COMMANDS):
    app.command(command, sort_key=order)


def main(arguments: Sequence[str] | None = None) -> int:
    """A user's mistake is a short message and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that lacks σ must not lose the run.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            app(arguments)
    except (NormscopeError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0
