"""Figures and tables as files, and a result as a notebook shows it."""

import os
from pathlib import Path

from interp.errors import NormscopeError, check_choice
from interp.files import staged
from interp.results.contents import ResultContents
from interp.results.figures.styling import Styling
from interp.results.text import tables
from interp.results.text.html import fragment


def export_result(
    result: ResultContents,
    path: str | os.PathLike[str],
    name: str | None,
    size: str | float,
    layer: int | None,
    selection: tables.Selection,
    styling: Styling,
) -> Path:
    path = Path(path).expanduser()
    kind = path.suffix.lower()
    check_choice("file type", kind, (".pdf", ".svg", ".png", ".html", *tables.KINDS))
    if kind in tables.KINDS:
        if size != "screen" or layer is not None:
            raise NormscopeError(f"size and layer are for figures, and a {kind} file holds a table.")
        content = tables.render(result, name or "summary", kind)
        with staged(path) as scratch:
            scratch.write_bytes(content)
    else:
        from interp.results.figures.export import write_figures
        from interp.results.figures.plotting import plot

        write_figures({path: plot(result, name, size, layer, styling)}, size)
    return path


def show_in_notebook(result: ResultContents) -> None:
    from IPython.display import display

    from interp.results.figures.plotting import plot

    display({"text/html": fragment(result), "text/plain": repr(result)}, raw=True)
    if result._views:
        display(plot(result, None, "screen", None, {}))
