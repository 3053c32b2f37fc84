"""Open a file, compressed or not, and read its lines as UTF-8."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from interp.data.columns import KnownColumns
from interp.errors import NormscopeError

MAX_LINE_BYTES = 2**28

#: Where a row came from, for error messages, and the row.
FileRow = tuple[str, Any]


@dataclass(frozen=True)
class Wanted:
    """What a caller looks for in a file."""

    columns: KnownColumns
    table: str | None = None  # The sheet of a workbook, or the key of a JSON object, that holds the rows.
    exact_spaces: bool = False  # Refuse a layout that leaves a cell's leading space in doubt.


def format_of(path: Path) -> str:
    """The suffix that names a file's format: `.csv` for `Rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        raise NormscopeError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def lines(path: Path, file: IO[bytes]) -> Iterator[str]:
    """A file's lines without their endings, read only as far as they are asked for."""
    empty, number = True, 0
    while chunk := file.readline(MAX_LINE_BYTES + 1):
        if len(chunk) > MAX_LINE_BYTES:
            raise NormscopeError(f"{path}, line {number + 1} is over the limit of {MAX_LINE_BYTES >> 20} MiB.")
        for raw in chunk.splitlines():
            number += 1
            try:
                line = raw.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise NormscopeError(f"{path}, line {number}: the file is not UTF-8. Save it again as UTF-8.") from None
            empty = empty and not line.strip()
            yield line
    if empty:
        raise NormscopeError(f"{path} is empty.")


def several_tables(path: Path, names: list[str], asked: str | None) -> NormscopeError:
    """The error for a file in which `table=` is needed, or names nothing."""
    problem = "holds more than one table" if asked is None else f"has no table {asked!r}"
    advice = f" Choose one with table= (--table on the command line): {', '.join(map(repr, names[:20]))}."
    return NormscopeError(f"{path} {problem}.{advice if names else ''}")
