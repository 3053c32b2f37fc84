"""Tables for other programs: LaTeX and Markdown for reading, CSV for computing. Users' text stays text in each."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import pandas as pd

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.marks import MARKS
from interp.results.notes import gaps_on_input, twin_notes
from interp.results.text import prose
from interp.results.text.cells import Cell, Number, numeric_columns, rounded
from interp.results.text.headers import column_titles, readable
from interp.results.text.latex import PageLayout, latex
from interp.results.text.selection import Selection, bounds_of, flattened, in_numeric_order, key_columns

TABLE_SUFFIXES = (".tex", ".md", ".csv")
MOST_ROWS = 10_000  # In a table for reading.

_ALL, _PAGE = Selection(), PageLayout()
_FORMULA_STARTS = ("=", "+", "-", "@")


def _estimate(line: prose.Line, label: str, is_difference: bool) -> Number | None:
    if (estimate := (line.paired if is_difference else line.estimates).get(label)) is None:
        return None
    number = rounded(*estimate, signed=is_difference, percent=line.metric.unit == "%")
    return replace(number, mark=MARKS[line.marks[label]][0]) if label in line.marks and not is_difference else number


def _summary(table: prose.ComparisonTable, values: bool, differences: bool, may_turn: bool = True) -> list[list[Cell]]:
    """A row for each metric and a column for each value or difference, or the other way round if that is narrower."""
    columns = [(label, False) for label in table.checkpoints if values]
    columns += [(label, True) for label in table.paired if differences]
    rows: list[list[Cell]] = [["Metric", *(f"{x} − {table.checkpoints[0]}" if minus else x for x, minus in columns)]]
    for line in table.lines:
        metric, cells = line.metric, [_estimate(line, *column) for column in columns]
        if any(cells):
            rows.append([f"{metric.label} (points)" if metric.unit == "%" and not values else metric.title, *cells])
    if may_turn and len(columns) > max(2 + (values and differences), len(rows) - 1):
        rows = [list(column) for column in zip(*rows, strict=True)]
        rows[0][0] = "Checkpoint"
    return rows


def _is_short(value: float) -> bool:
    return float(f"{value:.3g}") == value


def _tidy(table: pd.DataFrame, titles: Mapping[str, str], keys: Sequence[str]) -> list[list[Cell]]:
    """The header and the rows. A column `c` takes in `c_low` and `c_high`."""
    bounded = bounds_of(table)
    names = [name for name in table if not any(name in pair for pair in bounded.values())]
    for name in table.select_dtypes(float).columns.difference(list(bounded)):  # Counts and indices that have gaps.
        known = table[name].dropna()
        if name in names and len(known) and (known.abs() < 1e9).all() and (known % 1 == 0).all():
            table = table.assign(**{name: table[name].astype("Int64")})

    # Settings that name the rows, such as strengths, are printed as they were given.
    settings = [name for name in table[keys].select_dtypes(float) if table[name].map(_is_short).all()]

    def cell(row: dict[str, Any], name: str) -> Cell:
        if pd.isna(value := row[name]) and not isinstance(value, float):
            return None
        if name in settings and name not in bounded:
            return Number(f"{value:g}")
        if isinstance(value, float):
            low, high = (row[end] for end in bounded[name]) if name in bounded else (math.nan, math.nan)
            return rounded(value, low, high, percent=titles.get(name, "").endswith("(%)"))
        return Number(str(value)) if type(value) is int else str(value)

    header: list[Cell] = [titles.get(name) or readable(name) for name in names]
    return [header, *([cell(row, name) for name in names] for row in table.to_dict("records"))]


def markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Number):
        return cell.value + f" {cell.mark}".rstrip() + (f" [{', '.join(cell.bounds)}]" if cell.bounds else "")
    return "–" if cell is None else re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", prose.visible(cell))


def markdown(rows: Sequence[Sequence[Cell]], notes: Sequence[str]) -> list[str]:
    header, *body = (f"| {' | '.join(map(markdown_cell, row))} |" for row in rows)
    rule = f"|{'|'.join('---:' if numeric else '---' for numeric in numeric_columns(rows))}|"
    return [header, rule, *body, *(line for note in notes for line in ("", f"Note: {markdown_cell(note)}"))]


def _spreadsheet(table: pd.DataFrame) -> bytes:
    """A CSV file with every digit. Text that a spreadsheet would run as a formula has an apostrophe in front."""

    def guard(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell

    return table.map(guard).rename(columns=guard).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def _notes(results: Sequence[ResultContents], kind: str) -> list[str]:
    """LaTeX comments are published unseen with a paper's source, so they have no note that could quote the input."""
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    if kind != ".tex":
        return notes
    safe = [note for x in results for note in (*twin_notes(x.provenance), *gaps_on_input(x.provenance), *x._mark_notes)]
    safe = list(dict.fromkeys(safe))
    return safe if len(safe) >= len(notes) else [*safe, "Read the rest of result.notes before you quote a number."]


def _printed(
    rows: Sequence[Sequence[Cell]], keys: int, notes: Sequence[str] | None, kind: str, paper: PageLayout
) -> bytes:
    """`notes` is None for a user's own table, whose intervals may be of any kind."""
    bracketed = any(isinstance(cell, Number) and cell.bounds for row in rows for cell in row)
    notes = [*["Brackets hold 95% intervals."] * (bracketed and notes is not None), *(notes or ())]
    return "\n".join([*(latex(rows, keys, notes, paper) if kind == ".tex" else markdown(rows, notes)), ""]).encode()


def _check_length(table: pd.DataFrame, kind: str) -> None:
    if not 0 < len(table) <= MOST_ROWS:
        raise NormscopeError(
            f"The table has {len(table):,} rows, and a {kind} table takes 1 to {MOST_ROWS:,}. "
            "Give top=20 for the largest rows, or write a .csv file, which takes any number."
        )


def _frame(
    table: pd.DataFrame,
    kind: str,
    selection: Selection,
    paper: PageLayout,
    titles: Mapping[str, str],
    notes: Sequence[str] | None,
) -> bytes:
    table, headers = selection.apply(table if kind == ".csv" else in_numeric_order(table), titles)
    if kind == ".csv":
        return _spreadsheet(selection.renamed(table))
    _check_length(table, kind)
    keys = key_columns(table)
    leading = len(list(takewhile(keys.__contains__, table)))
    return _printed(_tidy(table, headers, keys), max(1, leading), notes, kind, paper)


def render_rows(
    result: ResultContents, name: str, rows: pd.DataFrame, kind: str, paper: PageLayout, selection: Selection = _ALL
) -> bytes:
    """Rows of a result's table as the content of a file of that `kind`."""
    return _frame(rows, kind, selection, paper, column_titles(result, name), _notes([result], kind))


def render(
    result: ResultContents, name: str, kind: str, selection: Selection = _ALL, paper: PageLayout = _PAGE
) -> bytes:
    """One of a result's tables as the content of a file of that `kind`."""
    tables = {"summary": result.summary, "differences": result.differences, **result.tables}
    check_choice("table", name, tables)
    if kind == ".csv" or name not in ("summary", "differences") or replace(selection, wide=False) != _ALL:
        return render_rows(result, name, tables[name], kind, paper, selection)
    _check_length(tables[name], kind)
    compared = prose.comparison_table([result])
    rows = _summary(compared, name == "summary", name == "differences", may_turn=not selection.wide)
    return _printed(rows, 1, _notes([result], kind), kind, paper)


def render_comparison(table: prose.ComparisonTable, kind: str, results: Sequence[ResultContents]) -> bytes:
    """A report's table of values and differences, with the notes of `results`, as the content of a file."""
    if kind != ".csv":
        return _printed(_summary(table, True, True), 1, prose.mark_key(table) + _notes(results, kind), kind, _PAGE)
    none = [math.nan] * 3
    rows = [
        (line.metric.name, line.metric.title, label, *estimate, *line.paired.get(label, none), line.marks.get(label))
        for line in table.lines
        for label, estimate in line.estimates.items()
    ]
    columns = ["metric", "title", "checkpoint", "value", "low", "high", "difference", "difference_low"]
    return _spreadsheet(
        pd.DataFrame(rows, columns=[*columns, "difference_high", "basis"]).fillna({"basis": "measured"})
    )


def render_frame(table: pd.DataFrame, kind: str, selection: Selection = _ALL, paper: PageLayout = _PAGE) -> bytes:
    """Any DataFrame as the content of a file of that `kind`."""
    return _frame(flattened(table), kind, selection, paper, {}, None)
