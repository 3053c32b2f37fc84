"""Figures and tables as files, and a result as a notebook shows it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import NormscopeError, check_choice
from interp.files import staged
from interp.results import explorer
from interp.results.contents import ResultContents
from interp.results.figures.sizes import size_of
from interp.results.figures.styling import checked_styling
from interp.results.renaming import for_printing, renamed
from interp.results.text import tables
from interp.results.text.html import fragment
from interp.results.text.latex import PAGE_INCHES, PageLayout
from interp.results.text.selection import Selection

_FIGURE_SUFFIXES = (".pdf", ".svg", ".png", ".html")


def _write(path: Path, content: bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(content)


def _refuse_selection(selection: Selection, longtable: bool, kind: str) -> None:
    if selection != Selection() or longtable:
        raise NormscopeError(f"top, by, columns, wide and longtable are for tables, and a {kind} file holds a figure.")


def _paper(size: str | float | None, longtable: bool, kind: str) -> PageLayout:
    is_sized = size not in (None, "screen")
    if kind != ".tex" and (is_sized or longtable):
        raise NormscopeError(f"size and longtable are for LaTeX tables, and a {kind} file has no pages.")
    return PageLayout(size_of(size).inches if size is not None and is_sized else PAGE_INCHES, longtable)


def export_result(
    result: ResultContents,
    path: str | os.PathLike[str],
    name: str | None,
    size: str | float,
    layer: int | None,
    selection: Selection,
    longtable: bool,
    keywords: Mapping[str, Any],
) -> Path:
    """What `Result.export` does."""
    path, styling = Path(path).expanduser(), checked_styling(keywords)
    kind = path.suffix.lower()
    check_choice("file type", kind, (*_FIGURE_SUFFIXES, *tables.TABLE_SUFFIXES))
    if kind in tables.TABLE_SUFFIXES:
        if layer is not None or set(styling) - {"names", "checkpoints"}:
            raise NormscopeError(
                f"layer, quantities, titles and limits are for figures, and a {kind} file holds a table."
            )
        result = for_printing(result, styling.get("names", {}), styling.get("checkpoints"))
        _write(path, tables.render(result, name or "summary", kind, selection, _paper(size, longtable, kind)))
        return path
    from interp.results.figures.export import write_figures
    from interp.results.figures.plotting import plot

    _refuse_selection(selection, longtable, kind)
    if kind == ".html" and name is None and explorer.serves(result):
        if size != "screen" or layer is not None or set(styling) - {"names"}:
            raise NormscopeError("The explorer takes only names. For a figure, give one of the result's views.")
        _write(path, explorer.page(renamed(result, styling.get("names", {}))).encode())
        return path
    write_figures({path: plot(result, name, size, layer, styling)}, size)
    return path


def export(
    content: Any,
    path: str | os.PathLike[str],
    *,
    size: str | float | None = None,
    top: int | None = None,
    by: str | None = None,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    wide: bool = False,
    longtable: bool = False,
) -> Path:
    """Write any plotly Figure at its true size and with vector heat maps, or any DataFrame as a table for a paper.

    Args:
        content: A plotly Figure, such as one from `Result.plot` or `interp.compose` that you have restyled, or a
            DataFrame.
        path: For a figure, a `.pdf`, `.svg`, `.png` or `.html` file. For a table, `.tex`, `.md` or `.csv`.
        size: "screen", "column", "two-columns", "slide", or a width in inches. normscope's own figures keep the size
            that they were drawn for. A LaTeX table fits it, and by default fits 6.5 inches.
        top: For a table, keep only this many rows (of each checkpoint): those in which `by` is largest in size.
        by: The column that orders the rows. By default, the first that has an interval.
        columns: For a table, the columns to keep, or a dict from each to its header.
        wide: For a table, give each checkpoint a column in place of rows. `top` then counts the rows of the whole.
        longtable: For a LaTeX table, let it break over pages. It then needs the package longtable.

    Returns:
        The path.

    Example:
        >>> heads = analyses.direct_effect("gpt2", max_docs=4).tables["heads"]
        >>> interp.export(heads, "heads.tex", top=5, by="dla", columns=["layer", "head", "dla"]).name
        'heads.tex'
    """
    from plotly.graph_objects import Figure

    path, selection = Path(path).expanduser(), Selection(top, by, columns, wide)
    kind = path.suffix.lower()
    if isinstance(content, pd.DataFrame | pd.Series):
        check_choice("file type for a table", kind, tables.TABLE_SUFFIXES)
        _write(path, tables.render_frame(pd.DataFrame(content), kind, selection, _paper(size, longtable, kind)))
    elif isinstance(content, Figure):
        from interp.results.figures.export import sized, write_figures

        check_choice("file type for a figure", kind, _FIGURE_SUFFIXES)
        _refuse_selection(selection, longtable, kind)
        figure, true_size = sized(content, size)
        write_figures({path: figure}, true_size)
    else:
        hint = " A result has its own: result.export(path)." * isinstance(content, ResultContents)
        raise NormscopeError(f"export takes a plotly Figure or a DataFrame, not a {type(content).__name__}.{hint}")
    return path


def show_in_notebook(result: ResultContents) -> None:
    """Display the summary, and under it the main figure or the explorer."""
    from IPython.display import display

    from interp.results.figures.plotting import plot

    shown = fragment(result) + (explorer.frame(result) if explorer.serves(result) else "")
    display({"text/html": shown, "text/plain": repr(result)}, raw=True)
    if result._views and not explorer.serves(result):
        # Displaying the Figure itself would need nbformat, which a bare kernel does not have.
        display(plot(result, None, "screen", None, {})._repr_mimebundle_(), raw=True)
