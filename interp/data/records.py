"""Named text columns from JSON Lines, CSV, TSV and Parquet files, and from rows in memory."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interp.errors import NormscopeError

MAX_FILE_BYTES = 2**30
HEADER_WITHIN = 30  # rows
_SEPARATORS = ",;\t|"

#: A row, and where it came from, for error messages.
Located = tuple[str, Any]


def check_file(path: Path, suffixes: Sequence[str], *, streamed: bool = False) -> None:
    """A file that is `streamed` may have any size, unless it is a table that has to be read whole."""
    if not path.is_file():
        raise NormscopeError(f"{path} is a folder, not a file." if path.is_dir() else f"There is no file {path}.")
    if path.suffix.lower() not in suffixes:
        raise NormscopeError(f"{path}: cannot read this kind of file. Use one of: {', '.join(suffixes)}.")
    if path.stat().st_size > MAX_FILE_BYTES and (not streamed or path.suffix.lower() in (".csv", ".tsv")):
        raise NormscopeError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Pass a part of it.")


def lines(path: Path) -> Iterator[str]:
    """Read only as far as they are asked for."""
    empty = True
    with path.open("rb") as file:
        for number, raw in enumerate((part for chunk in file for part in chunk.splitlines()), 1):
            try:
                line = raw.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise NormscopeError(f"{path}, line {number}: the file is not UTF-8. Save it again as UTF-8.") from None
            empty = empty and not line.strip()
            yield line
    if empty:
        raise NormscopeError(f"{path} is empty.")


def decode(path: Path) -> str:
    return "\n".join(lines(path))


def plain_name(name: object) -> str:
    return str(name).strip().casefold()


def _json_lines(path: Path) -> Iterator[Located]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise NormscopeError(
                    f"{path}, line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                    "JSON Lines holds one object on each line."
                ) from None


def _parquet(path: Path) -> Iterator[Located]:
    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise NormscopeError(f"{path} is not a readable Parquet file: {error}") from None


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the line that the header ends on and its cells. Titles above the header are passed over."""
    found: list[tuple[int, int, str, list[str]]] = []
    seen: list[tuple[int, list[str]]] = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in islice((row for row in reader if any(row)), HEADER_WITHIN):
            seen.append((reader.line_num, cells))
            if set(map(plain_name, required)) <= set(map(plain_name, cells)):
                found.append((reader.line_num, -sum(map(bool, cells)), separator, cells))
    if not found:
        line, cells = min(seen, key=lambda row: (row[0], -len(row[1])), default=(1, []))
        missing = [name for name in required if plain_name(name) not in map(plain_name, cells)]
        raise _no_column(f"{path}, line {line}", missing, cells)
    line, minus_width, separator, cells = min(found)
    if minus_width == -1 and (later := [other[0] for other in found if other[0] > line]):
        raise NormscopeError(f"{path}: the header could be line {line} or line {min(later)}. Delete or rename one.")
    if len(cells) == 1:  # Nothing needs separating, so a comma in a row is part of its text.
        separator = "\x1f"
    return separator, line, cells


def _delimited(path: Path, required: Sequence[str], exact_spaces: bool) -> Iterator[Located]:
    text = decode(path)
    csv.field_size_limit(MAX_FILE_BYTES)
    separator, line, header = _find_header(path, text, required)
    *_, header_line, body = (text + "\n").split("\n", line)
    spaced = len(header) > 1 and header_line.count(separator + " ") == len(header) - 1
    if spaced and exact_spaces:
        raise NormscopeError(
            f"{path}, line {line}: a space follows each separator, so it is unclear whether a cell starts with one. "
            "That changes its tokens. Remove the spaces that are not part of the text."
        )
    names = [plain_name(name) for name in header]
    if repeated := [name for name in required if names.count(plain_name(name)) > 1]:
        raise NormscopeError(f"{path}, line {line}: more than one column is called {repeated[0]!r}.")
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        where = f"{path}, line {line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise NormscopeError(f"{where}: broken quoting ({error}). Double each quote inside a cell.") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            raise NormscopeError(
                f"{where}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)}). "
                f"Put quotes around text that holds {separator!r}."
            )
        if "".join(cells).strip(_SEPARATORS + " ") and cells != header:
            yield where, dict(zip(header, cells + [""] * len(header), strict=False))


def _no_column(where: str, missing: Sequence[str], found: Iterable[object]) -> NormscopeError:
    return NormscopeError(
        f"{where}: no column called {', '.join(map(repr, missing))}. "
        f"Columns found: {', '.join(repr(str(name)[:40]) for name in islice(found, 20)) or 'none'}."
    )


TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def read_rows(path: Path, required: Sequence[str], *, exact_spaces: bool = False) -> Iterator[Located]:
    """A table file's rows. `exact_spaces` refuses a layout that leaves a cell's leading space in doubt."""
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _delimited(path, required, exact_spaces)
        case ".parquet":
            return _parquet(path)
    return _json_lines(path)


def number_rows(rows: Any, noun: str) -> Iterator[Located]:
    """The rows of a DataFrame or of any iterable, counted from 0."""
    rows = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
    if not isinstance(rows, Iterable):
        raise NormscopeError(f"Expected a list of {noun}s, a table or a file's path, not {type(rows).__name__}.")
    return ((f"{noun.capitalize()} {number}", row) for number, row in enumerate(rows))


def as_text(where: str, name: str, value: object) -> str:
    """A cell's text. A missing value is empty; anything else that is not text is refused."""
    if not isinstance(value, str):
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return ""
        raise NormscopeError(f"{where}: {name!r} must be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise NormscopeError(
            f"{where}: character {error.start} is half of a surrogate pair ({value[error.start]!a}), "
            "which no tokenizer can read. Remove it."
        ) from None
    return value


def select(where: str, row: object, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, str]:
    """The wanted cells of one row, whatever the letter case of their names."""
    if not isinstance(row, Mapping):
        raise NormscopeError(f"{where}: expected an object with {', '.join(required)}, not {type(row).__name__}.")
    cells = {}
    for name in (*required, *optional):
        keys = [key for key in row if plain_name(key) == plain_name(name)]
        if len(keys) > 1:
            raise NormscopeError(f"{where}: more than one column could be {name!r}: {keys}.")
        if keys:
            cells[name] = as_text(where, name, row[keys[0]])
    if missing := [name for name in required if name not in cells]:
        raise _no_column(where, missing, row)
    return cells
