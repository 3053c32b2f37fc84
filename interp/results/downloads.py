"""The tables that a page offers for download. Pages get shared, so they hold only the text that the page shows."""

import base64
import re
from collections.abc import Callable, Iterator

import pandas as pd

from interp.results import splits
from interp.results.contents import ResultContents
from interp.results.figures.rankings import MOST_RANKED
from interp.results.intervals import filtered
from interp.results.text import tables
from interp.results.text.latex import PageLayout
from interp.results.views import Ranking, View, drawn_columns

_MOST_ROWS = 1000  # Of a table that the page holds.
_ON_ONE_PAGE = 25  # Rows of a LaTeX table.
_COMPONENT = re.compile(r"input|logits|a\d+\.h\d+(<[qkv]>)?|m\d+(\.n\d+)?|L\d+H\d+")

#: A link's `label`, `file` and `url`.
Download = dict[str, str]


def links(name: str, content: Callable[[str], bytes], latex: str = "LaTeX") -> list[Download]:
    """Links that hold a table as CSV and as LaTeX."""
    return [
        {"label": label, "file": name + kind, "url": f"data:{mime};base64,{base64.b64encode(content(kind)).decode()}"}
        for label, kind, mime in (("CSV", ".csv", "text/csv"), (latex, ".tex", "application/x-tex"))
    ]


def _texts(table: pd.DataFrame) -> Iterator[tuple[str, set[str]]]:
    """Each column of text, with its values."""
    for name in table.select_dtypes(exclude=["number", "bool"]):
        yield name, {str(value) for value in table[name].dropna() if not isinstance(value, bool | int | float)}


def _drawn_rows(view: View, table: pd.DataFrame) -> pd.DataFrame:
    rows = filtered(table, view.where)
    return rows[rows[view.y] <= MOST_RANKED] if isinstance(view, Ranking) else rows


def _shown_text(result: ResultContents) -> set[str]:
    """What the result's section prints, draws or gives in its call."""
    shown = {"", *result.provenance, *result._metric_labels}
    shown |= {metric.name for metric in [*result._presentation.components, *result._presentation.improvements]}
    for option in result.options.values():
        shown |= set(map(str, option if isinstance(option, list) else [option]))
    shown |= set(map(str, result.summary[result._by])) if result._by else set()
    for view in result._views.values():
        rows = _drawn_rows(view, result.tables[view.table])
        # A hover has only the start of an input's text.
        columns = drawn_columns(view, hover=not splits.input_key(rows))
        shown.update(*(values for _, values in _texts(rows.filter([*dict.fromkeys([*columns, *view.where])]))))
    return shown


def _extra_columns(result: ResultContents, name: str) -> set[str]:
    """The columns that a table has from the user's input, but for the one that splits the result."""
    parts = result._parts.values()
    extra = {spelling for part in parts for x in splits.extra_columns(part.units) for spelling in (x, f"input_{x}")}
    own = {column for part in parts for column in part.tables.get(name, ())}
    return extra - own - {result._by} if own else set()


def shareable(result: ResultContents) -> dict[str, pd.DataFrame]:
    """The result's tables without the input's extra columns, and without any text that the page does not show."""
    shown, found = _shown_text(result), {}
    for name, table in result.tables.items():
        if name == "inputs" or table.empty:
            continue
        views = [view for view in result._views.values() if view.table == name]
        if views:
            table = table[table.index.isin(pd.concat([_drawn_rows(view, table)[[]] for view in views]).index)]
        table = table.drop(columns=list(_extra_columns(result, name) & set(table)))
        if len(table) <= _MOST_ROWS:
            hidden = [column for column, values in _texts(table) if not all(map(_COMPONENT.fullmatch, values - shown))]
            if hidden and not views and not splits.input_key(table):
                continue  # Its rows would have no names.
            table = table.drop(columns=[*hidden, *table.filter(regex="token_id$")])
        found[name] = table
    return found


def detailed_tables(result: ResultContents) -> dict[str, list[Download]]:
    """Each table's links. A very long table has none."""

    def own(name: str, table: pd.DataFrame) -> list[Download]:
        paper = PageLayout(longtable=len(table) > _ON_ONE_PAGE)
        label = "LaTeX (longtable)" if paper.longtable else "LaTeX"
        return links(f"{result.analysis}-{name}", lambda x: tables.render_rows(result, name, table, x, paper), label)

    return {name: own(name, table) if len(table) <= _MOST_ROWS else [] for name, table in shareable(result).items()}
