"""A view and its rows as they are drawn: only the quantities that were asked for, and heads under one spelling."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.errors import NormscopeError
from interp.results.figures.axes import title
from interp.results.intervals import filtered
from interp.results.views import Chart, Heatmap, View, drawn_columns, value_columns

#: Results that were saved earlier wrote "L9H9", "L0N14", and in the column `cell` "9.9".
_OLD_NAMES = {r"^L(\d+)H(\d+)\b": r"a\1.h\2", r"^L(\d+)N(\d+)\b": r"m\1.n\2"}
_OLD_CELL = {r"^(\d+)\.(\d+)\b": r"a\1.h\2"}


def respelled(view: View, table: pd.DataFrame) -> pd.DataFrame:
    """The rows with each head's name as "a9.h9". Labels and the input's text stay as they were typed."""
    changed = {}
    for column in drawn_columns(view):
        is_users = column in ("checkpoint", "text", "run", "tick") or "token" in column
        if not is_users and column in table and pd.api.types.infer_dtype(table[column]) == "string":
            names = {name: name for name in table[column].dropna().unique()}
            for old, new in (_OLD_NAMES | _OLD_CELL if column == "cell" else _OLD_NAMES).items():
                names = {name: re.sub(old, new, text) for name, text in names.items()}
            changed[column] = table[column].map(names)
    return table.assign(**changed)


def _choices(view: View, rows: pd.DataFrame) -> dict[tuple[str, Any], list[str]]:
    """Each quantity, as a column of values or as ("column", one of its values), with the names that it answers to."""
    choices: dict[tuple[str, Any], list[str]] = {}
    for column in value_columns(view):
        choices["", column] = [column.removesuffix("_normalised"), column, title(view, column)]
    for role in ("panel", "series", "colour") if isinstance(view, Chart) else ("panel",):
        if (column := getattr(view, role, "")) and column != "checkpoint":
            for value in filter(str, rows[column].dropna().unique().tolist()):
                choices[column, value] = [str(value), view.labels.get(str(value), str(value))]
    return choices


def only_quantities(view: View, table: pd.DataFrame, asked: Sequence[str]) -> View:
    """A quantity is one of several columns that a view draws, or the name of a panel or a line."""
    choices, kept = _choices(view, filtered(table, view.where)), dict[str, list[Any]]()
    for name in asked:
        found = [key for key, names in choices.items() if name.casefold() in map(str.casefold, names)]
        if not found:
            known = ", ".join(dict.fromkeys(repr(names[0]) for names in choices.values()))
            raise NormscopeError(f"The view {view.name!r} has no quantity {name!r}. Choose from: {known}.")
        for column, value in found:
            kept[column] = list(dict.fromkeys([*kept.get(column, ()), value]))
    columns = kept.pop("", [])
    view = replace(view, where=view.where | kept)
    if columns and isinstance(view, Chart):
        return replace(view, y=columns)
    if columns and isinstance(view, Heatmap) and value_columns(view)[1:]:
        # A single map has no heading for its quantity, so the colour bar says both that and the unit.
        unit = view.labels.get("value", "") if len(columns) == 1 else ""
        unit = unit and f": {unit[0].lower() if unit[1:2].islower() else unit[0]}{unit[1:]}"
        return replace(view, value=columns, labels=view.labels | {columns[0]: title(view, columns[0]) + unit})
    return view
