"""Rows with cells of any type, for benchmark items and labelled examples."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.data.columns import KnownColumns, plain_name
from interp.data.files.opening import Wanted
from interp.data.records import read_rows
from interp.errors import NormscopeError


def read_records(
    source: Any, header: Sequence[str], columns: Sequence[str], noun: str
) -> list[tuple[str, Mapping[str, Any]]]:
    """A file's or a table's rows, each with where it came from.

    A CSV file's header is the line with the column `header[0]`. Names in `columns` match in any letter case.
    """
    rows = list(read_rows(source, Wanted(KnownColumns(columns, header[:1], {})), noun).rows)
    if not rows:
        raise NormscopeError(f"There is not one {noun}.")
    spellings = {plain_name(name): name for name in columns}
    return [(where, _respelt(where, row, spellings)) for where, row in rows]


def _respelt(where: str, row: object, spellings: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise NormscopeError(f"{where}: expected an object with named columns, not {type(row).__name__}.")
    cells = {spellings.get(plain_name(key), key): cell for key, cell in row.items()}
    if len(cells) < len(row):
        raise NormscopeError(f"{where}: two of the columns {list(row)} differ only in letter case or spaces.")
    return cells
