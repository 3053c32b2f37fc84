"""Tables for other programs: LaTeX and Markdown for reading, CSV for computing. Users' text stays text in each."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.marks import MARKS
from interp.results.text import prose
from interp.results.text.headers import column_titles, readable
from interp.results.text.selection import Selection, bounds_of, flattened, in_numeric_order

KINDS = (".tex", ".md", ".csv")
MOST_ROWS = 10_000  # In a table for reading.

_FORMULA_STARTS = ("=", "+", "-", "@")
#: Characters that LaTeX reads as commands or prints as others, and the symbols in normscope's own labels.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\ or a rule, they would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"−": "$-$", "÷": r"$\div$", "×": r"$\times$", "→": r"$\to$", "←": r"$\gets$", "≤": r"$\le$", "≥": r"$\ge$"}
    | {"ρ": r"$\rho$", "σ": r"$\sigma$", "ε": r"$\epsilon$", "α": r"$\alpha$", "γ": r"$\gamma$", "β": r"$\beta$"}
    | {"≡": r"\textsuperscript{$\equiv$}", "†": r"\textsuperscript{\dag}"}
    | {"²": r"$^2$", "Σ": r"$\Sigma$", "√": r"$\surd$", "‖": r"$\|$", "±": r"$\pm$", "≈": r"$\approx$"}
    | {
        "␣": r"\textvisiblespace{}",
        "Δ": r"$\Delta$",
        "μ": r"$\mu$",
        "·": r"$\cdot$",
        "⟨": r"$\langle$",
        "⟩": r"$\rangle$",
    }
)


@dataclass(frozen=True)
class Number:
    """A value and perhaps its interval, as they are printed."""

    value: str
    bounds: Sequence[str] = ()
    mark: str = ""  # The symbol for a value that is not measured, such as one that holds by algebra.


Cell = str | Number | None


def rounded(value: float, low: float, high: float, *, signed: bool = False, percent: bool = False) -> Number:
    """Round a value to the place of the second digit of the interval's half-width, with two to four significant digits.

    With no interval there are three. A percentage stops at two decimals, so that rounding error reads 0.00.
    """
    bounds = [low, high] if math.isfinite(low) and math.isfinite(high) else []
    if not math.isfinite(value):
        return Number(str(value))
    largest = max(map(abs, [value, *bounds]))
    first = math.floor(math.log10(largest)) if largest else 0
    last = math.floor(math.log10((high - low) / 2)) - 1 if bounds and high > low else first - 2
    last = min(first - 1, max(first - 3, last))
    plain = -5 < first < 7 or (percent and first < 0)
    form = f"z.{min(max(0, -last), 2 if percent else 9)}f" if plain else f"z.{first - last}e"
    return Number(format(value, "+" * signed + form), [format(bound, form) for bound in bounds])


def mark_key(table: prose.ComparisonTable) -> list[str]:
    """What each symbol in the table means."""
    used = {kind for line in table.lines for kind in line.marks.values()}
    return [f"{symbol} {meaning}" for kind, (symbol, meaning) in MARKS.items() if kind in used]


def _estimate(line: prose.Line, label: str, is_difference: bool) -> Number | None:
    if (estimate := (line.paired if is_difference else line.estimates).get(label)) is None:
        return None
    number = rounded(*estimate, signed=is_difference, percent=line.metric.unit == "%")
    return replace(number, mark=MARKS[line.marks[label]][0]) if label in line.marks and not is_difference else number


def _summary(table: prose.ComparisonTable, values: bool, differences: bool) -> list[list[Cell]]:
    """A row for each metric and a column for each value or difference, or the other way round if that is narrower."""
    columns = [(label, False) for label in table.checkpoints if values]
    columns += [(label, True) for label in table.paired if differences]
    rows: list[list[Cell]] = [["Metric", *(f"{x} − {table.checkpoints[0]}" if minus else x for x, minus in columns)]]
    for line in table.lines:
        metric, cells = line.metric, [_estimate(line, *column) for column in columns]
        if any(cells):
            rows.append([f"{metric.label} (points)" if metric.unit == "%" and not values else metric.title, *cells])
    if len(columns) > max(2 + (values and differences), len(rows) - 1):
        rows = [list(column) for column in zip(*rows, strict=True)]
        rows[0][0] = "Checkpoint"
    return rows


def _tidy(table: pd.DataFrame, titles: Mapping[str, str]) -> list[list[Cell]]:
    """The header and the rows. A column `c` takes in `c_low` and `c_high`."""
    bounded = bounds_of(table)
    names = [name for name in table if not any(name in pair for pair in bounded.values())]
    for name in table.select_dtypes(float).columns.difference(list(bounded)):  # Counts and indices that have gaps.
        known = table[name].dropna()
        if name in names and len(known) and (known.abs() < 1e9).all() and (known % 1 == 0).all():
            table = table.assign(**{name: table[name].astype("Int64")})

    def cell(row: dict[str, Any], name: str) -> Cell:
        if pd.isna(value := row[name]) and not isinstance(value, float):
            return None
        if isinstance(value, float):
            low, high = (row[end] for end in bounded[name]) if name in bounded else (math.nan, math.nan)
            return rounded(value, low, high, percent=titles.get(name, "").endswith("(%)"))
        return Number(str(value)) if type(value) is int else str(value)

    header: list[Cell] = [titles.get(name) or readable(name) for name in names]
    return [header, *([cell(row, name) for name in names] for row in table.to_dict("records"))]


def _latex_number(text: str) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text)
    return "$" + text.replace("inf", r"\infty").replace("nan", r"\mathrm{NaN}") + "$"


def _latex_cell(cell: Cell) -> str:
    if isinstance(cell, Number):
        bounds = rf" {{\scriptsize [{', '.join(map(_latex_number, cell.bounds))}]}}" if cell.bounds else ""
        return _latex_number(cell.value) + cell.mark.translate(_LATEX) + bounds
    return "--" if cell is None else re.sub(r"-(?=-)", "-{}", prose.visible(cell).translate(_LATEX))


def markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Number):
        return cell.value + f" {cell.mark}".rstrip() + (f" [{', '.join(cell.bounds)}]" if cell.bounds else "")
    return "–" if cell is None else re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", prose.visible(cell))


def _numeric(rows: Sequence[Sequence[Cell]]) -> list[bool]:
    return [any(isinstance(cell, Number) for cell in column) for column in zip(*rows, strict=True)]


def _latex(rows: Sequence[Sequence[Cell]], notes: Sequence[str]) -> list[str]:
    header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    columns = "".join("r" if numeric else "l" for numeric in _numeric(rows))
    comments = [f"% {prose.visible(note)}" for note in [r"Needs \usepackage{booktabs}.", *notes]]
    start, end = rf"\begin{{tabular}}{{{columns}}}", r"\end{tabular}"
    return [*comments, start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", end]


def markdown(rows: Sequence[Sequence[Cell]], notes: Sequence[str]) -> list[str]:
    header, *body = (f"| {' | '.join(map(markdown_cell, row))} |" for row in rows)
    rule = f"|{'|'.join('---:' if numeric else '---' for numeric in _numeric(rows))}|"
    return [header, rule, *body, *(line for note in notes for line in ("", f"Note: {markdown_cell(note)}"))]


def _spreadsheet(table: pd.DataFrame) -> bytes:
    """A CSV file with every digit. Text that a spreadsheet would run as a formula has an apostrophe in front."""

    def guard(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell

    return table.map(guard).rename(columns=guard).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def _printed(rows: Sequence[Sequence[Cell]], notes: Sequence[str] | None, kind: str) -> bytes:
    """`notes` is None for a user's own table, whose intervals may be of any kind."""
    bracketed = any(isinstance(cell, Number) and cell.bounds for row in rows for cell in row)
    notes = [*["Brackets hold 95% intervals."] * (bracketed and notes is not None), *(notes or ())]
    return "\n".join([*(_latex if kind == ".tex" else markdown)(rows, notes), ""]).encode()


def _check_length(table: pd.DataFrame, subject: str, kind: str) -> None:
    if not 0 < len(table) <= MOST_ROWS:
        raise NormscopeError(
            f"{subject} has {len(table):,} rows, and a {kind} table takes 1 to {MOST_ROWS:,}. "
            "Give top=20 for the largest rows, or write a .csv file, which takes any number."
        )


def render(result: ResultContents, name: str, kind: str, selection: Selection | None = None) -> bytes:
    """One of a result's tables as the content of a file of that `kind`."""
    tables, selection = (
        {"summary": result.summary, "differences": result.differences, **result.tables},
        selection or Selection(),
    )
    check_choice("table", name, tables)
    if kind == ".csv":
        return _spreadsheet(selection.renamed(selection.apply(tables[name])))
    table = selection.apply(in_numeric_order(tables[name]))
    _check_length(table, f"The table {name!r}", kind)
    if name in ("summary", "differences") and selection == Selection():
        compared = prose.comparison_table([result])
        rows = _summary(compared, name == "summary", name == "differences")
        return _printed(rows, result.notes, kind)
    return _printed(_tidy(table, column_titles(result, name) | selection.titles), result.notes, kind)


def render_comparison(table: prose.ComparisonTable, kind: str, notes: Sequence[str]) -> bytes:
    """A report's table of values and differences, as the content of a file of that `kind`."""
    if kind != ".csv":
        return _printed(_summary(table, True, True), notes, kind)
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


def render_frame(table: pd.DataFrame, kind: str, selection: Selection) -> bytes:
    """Any DataFrame as the content of a file of that `kind`."""
    if kind == ".csv":
        return _spreadsheet(selection.renamed(selection.apply(flattened(table))))
    table = selection.apply(in_numeric_order(flattened(table)))
    _check_length(table, "The table", kind)
    return _printed(_tidy(table, selection.titles), None, kind)
