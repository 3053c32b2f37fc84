"""Rows of Parquet, Arrow and Feather files, and of Excel workbooks."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import pyarrow.parquet as pq

from interp.data.columns import plain_name, refuse_repeats
from interp.data.files.delimited import HEADER_WITHIN
from interp.data.files.opening import FileRow, Wanted, format_of, several_tables
from interp.errors import NormscopeError

MAX_WORKBOOK_BYTES = 2**30  # unpacked
_BATCH = 128  # rows
_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?")
_DATE_FORMATS = ("yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss")


def read_arrow(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[FileRow]:
    """A Parquet or Feather file, or the Arrow stream that `Dataset.save_to_disk` writes."""
    kind, number = format_of(path)[1:].capitalize(), 0
    try:
        if kind == "Parquet":
            batches = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH, use_threads=False)
        elif file.read(6) == b"ARROW1":
            table = pa.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            file.seek(0)
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            refuse_repeats(str(path), batch.schema.names)
            named = [
                name for name in batch.schema.names if not name.startswith("__index_level_")
            ]  # Not pandas's index.
            for row in batch.select(named).to_pylist():
                number += 1
                yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise NormscopeError(f"{path} is not a readable {kind} file: {error}") from None


def _shown(cell: Any) -> str | None:
    """A workbook's cell as a spreadsheet shows it, or None if its number format is not one that is known here."""
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if (form := cell.number_format.lower().replace("\\", "")) in ("general", "@"):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if isinstance(value, datetime) and form in _DATE_FORMATS:
        return value.isoformat(" ")[: len(form)]
    if not (isinstance(value, int | float) and (parts := _NUMBER_FORMAT.fullmatch(form))):
        return None
    places = len(parts["decimals"] or "")
    width = len(parts["whole"]) + (places and places + 1) + (value < 0) + bool(parts["percent"])
    with localcontext(rounding=ROUND_HALF_UP):
        return format(Decimal(str(value)), f"0{width}{',' * bool(parts['commas'])}.{places}{parts['percent'] or 'f'}")


def _text(cell: Any) -> str:
    return str(cell.value).removesuffix(" 00:00:00") if (shown := _shown(cell)) is None else shown


def _header(sheet: Any, wanted: Wanted) -> tuple[int, list[str]]:
    """The header's row number and cells: the first row with our column, or else the first with the most cells."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = ((number, list(map(_text, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))
    start = list(islice((row for row in rows if any(row[1])), HEADER_WITHIN))
    # The widest, so that a title which is just our column's name is passed over.
    headers = [row for row in start if wanted.columns.is_header(row[1])]
    return max(headers or start, key=lambda row: sum(map(bool, row[1])), default=(1, []))


def _sheet_rows(
    where: str, values: Any, formulas: Any, start: int, header: list[str], ours: set[str]
) -> Iterator[FileRow]:
    refuse_repeats(f"{where}, row {start}", header)
    formulas.reset_dimensions()
    both = zip(values.iter_rows(min_row=start + 1), formulas.iter_rows(min_row=start + 1), strict=True)
    for number, (cells, typed) in enumerate(both, start + 1):
        for name, cell, source in zip(header, cells, typed, strict=False):
            uncomputed = source.data_type == "f" and cell.value is None and cell.data_type == "n"
            if plain_name(name) in ours and (uncomputed or cell.data_type == "e"):
                raise NormscopeError(
                    f"{where}, row {number}: {name!r} is {source.value!r:.60}, a formula with no value. "
                    "Format the cell as text, or let a spreadsheet program compute it and save the file again."
                )
            if plain_name(name) in ours - {"group"} and _shown(cell) is None:
                raise NormscopeError(
                    f"{where}, cell {cell.coordinate}: {name!r} is {cell.value} in the format {cell.number_format!r}, "
                    "so its text is in doubt. Format the cell as text and type it again, or save the sheet as CSV."
                )
        texts = list(map(_text, cells))
        if any(text.strip() for text in texts) and texts != header:
            yield f"{where}, row {number}", dict(zip(header, chain(texts, [""] * len(header)), strict=False))


def read_workbook(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[FileRow]:
    """The sheet `wanted.table`, or else the one visible sheet that has our column."""
    from openpyxl import load_workbook  # Slow to import, and seldom needed.

    columns = wanted.columns
    try:
        with ExitStack() as books:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
                raise NormscopeError(f"{path} unpacks to more than the limit of 1 GiB. Save it as CSV, which streams.")
            values, formulas = (
                books.enter_context(closing(load_workbook(file, read_only=True, data_only=computed)))
                for computed in (True, False)
            )
            shown = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            if wanted.table is not None and wanted.table not in values.sheetnames:
                raise several_tables(path, shown, wanted.table)
            headers = {name: _header(values[name], wanted) for name in ([wanted.table] if wanted.table else shown)}
            if len(names := [name for name, (_, cells) in headers.items() if columns.is_header(cells)]) > 1:
                raise several_tables(path, names, None)
            name = names[0] if names else max(headers, key=lambda name: len(headers[name][1]))
            where, (start, header) = f"{path}, sheet {name!r}", headers[name]
            if not names:
                raise columns.missing(f"{where}, row {start}", header)
            ours = set(map(plain_name, [*columns.known, *columns.mapping.values()]))
            yield from _sheet_rows(where, values[name], formulas[name], start, header, ours)
    except NormscopeError:
        raise
    except (zipfile.BadZipFile, KeyError, ParseError, ValueError) as error:
        raise NormscopeError(f"{path} is not a readable Excel workbook: {error}") from None
