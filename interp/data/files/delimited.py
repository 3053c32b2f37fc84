"""Rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from interp.data.columns import KnownColumns, plain_name, refuse_repeats
from interp.data.files.opening import MAX_LINE_BYTES, FileRow, Wanted, format_of
from interp.errors import NormscopeError

HEADER_WITHIN = 30  # rows
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a file of one column, in which a comma is part of the text.
_HEAD_LINES, _HEAD_CHARACTERS = 2000, 2**20  # How much is looked at to tell a file's layout.
_DOUBLED_QUOTE = re.compile(r'(^|\t)"[^"\t]*""')


def head_of(lines: Iterator[str]) -> list[str]:
    """Take the first lines, from which the layout is told."""
    head, size = [], 0
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return head


def has_header(head: Sequence[str], columns: KnownColumns) -> bool:
    """Whether a text file is a spreadsheet's export: it starts with our column's name, or has it between tabs."""
    rows = [[cell.strip('"') for cell in line.split("\t")] for line in islice(filter(str.strip, head), HEADER_WITHIN)]
    starts_with_name = bool(rows) and plain_name(rows[0][0]) == plain_name(columns.wanted[0])
    return starts_with_name or any(len(cells) > 1 and columns.is_header(cells) for cells in rows)


def _find_header(path: Path, head: Sequence[str], columns: KnownColumns) -> tuple[str, int, list[str]]:
    """The separator, the line that the header ends on and its cells. Titles above the header are passed over."""
    seen: list[tuple[int, int, str, list[str]]] = []
    for separator in _SEPARATORS:
        reader = csv.reader((line + "\n" for line in head), delimiter=separator, skipinitialspace=True)
        rows = islice((cells for cells in reader if any(cells)), HEADER_WITHIN)
        seen += [(reader.line_num, -sum(map(bool, cells)), separator, cells) for cells in rows]
    candidates = ([row for row in seen if plain_name(name) in map(plain_name, row[3])] for name in columns.wanted)
    if not (found := next(filter(None, candidates), None)):
        tables = [row for row in seen if row[1] < -1 and "\n" not in "".join(row[3])]
        line, _, _, cells = min(tables or seen, default=(1, 0, "", []))
        raise columns.missing(f"{path}, line {line}", cells)
    line, minus_width, separator, cells = min(found)
    if minus_width == -1 and (later := [other[0] for other in found if other[0] > line]):
        raise NormscopeError(f"{path}: the header could be line {line} or line {min(later)}. Delete or rename one.")
    return _NO_SEPARATOR if len(cells) == 1 else separator, line, cells


def _is_row(line: str, width: int) -> bool:
    """Whether a line is a whole row of a tab-separated table, if its quotation marks are taken as text."""
    return line.count("\t") == width - 1


def _is_unquoted(body: Sequence[str], width: int) -> bool:
    """Whether a tab-separated file was written without quoting: each line is a row, and quoting would undo that."""
    filled = [line for line in body if line.strip()]
    if not all(_is_row(line, width) for line in filled):
        return False
    reader = csv.reader((line + "\n" for line in filled), delimiter="\t", strict=True)
    try:
        rows = list(reader)
    except csv.Error:  # The lines at hand may end inside a cell that is quoted as it should be.
        return reader.line_num < len(filled) or not _opens_a_cell(filled)
    indented = any("\n\t" in cell for cells in rows for cell in cells)
    return len(rows) < len(filled) and not indented and not any(map(_DOUBLED_QUOTE.search, filled))


def _opens_a_cell(head: Sequence[str]) -> bool:
    """Whether the head is only the start of the file, and its last line starts a quoted cell."""
    is_cut = len(head) >= _HEAD_LINES // 2 or sum(map(len, head)) > _HEAD_CHARACTERS // 2
    return is_cut and bool(re.search(r'\t"([^"]|"")*$', head[-1]))


def _check_quoted_lines(where: str, taken: Sequence[str], width: int) -> None:
    """A quoted cell of a tab-separated file spans the lines `taken`. They may instead be rows with stray quotes."""
    later = [line for line in taken[1:] if line.strip()]
    if rows := sum(_is_row(line, width) and not line.startswith("\t") for line in later):
        message = f"{where}: a quotation mark joins {len(taken)} lines into one cell, though they look like rows."
        if width > 1 and rows == len(later) and _is_row(taken[0], width):
            raise NormscopeError(f"{message} Save the file with quoting, or as JSON Lines.")
        warnings.warn(f"{message} If they are, save the file with quoting, or as JSON Lines.", stacklevel=2)


def _recording(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line + "\n"


def read_delimited(path: Path, lines: Iterator[str], wanted: Wanted) -> Iterator[FileRow]:
    csv.field_size_limit(MAX_LINE_BYTES)
    head = head_of(lines)
    separator, line, header = _find_header(path, head, wanted.columns)
    refuse_repeats(f"{path}, line {line}", header)
    width, body = len(header), head[line:]
    spaced = width > 1 and head[line - 1].count(separator + " ") == width - 1
    if spaced and wanted.exact_spaces:
        raise NormscopeError(
            f"{path}, line {line}: a space follows each separator, so it is unclear whether a cell starts with one. "
            "That changes its tokens. Remove the spaces that are not part of the text."
        )
    unquoted = separator == "\t" and _is_unquoted(body, width)
    tabbed = separator == "\t" or (width == 1 and format_of(path) != ".csv")
    doubtful = tabbed and not any(map(_DOUBLED_QUOTE.search, body))
    taken: list[str] = []  # The lines of the row in hand.
    reader = csv.reader(
        _recording(chain(body, lines), taken),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=spaced,
        strict=True,
    )
    while True:
        where = f"{path}, line {line + reader.line_num + 1}"
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise NormscopeError(f"{where}: broken quoting ({error}). Double each quote inside a cell.") from None
        if doubtful and len(taken) > 1:
            _check_quoted_lines(where, taken, width)
            doubtful = width > 1  # In one column every such cell is in doubt, and one warning is enough.
        if any(cell.strip() for cell in cells[width:]):
            raise NormscopeError(
                f"{where}: {len(cells)} cells, but the header has {width} ({', '.join(header)}). "
                f"Put quotes around text that holds {separator!r}."
            )
        if "".join(cells).strip(_SEPARATORS + " ") and cells not in (header, ["```"]):  # A code fence, from a chat.
            yield where, dict(zip(header, cells + [""] * width, strict=False))
