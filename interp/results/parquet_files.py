"""Parquet files in which a flipped bit is an error, and never another number.

Parquet's own checksums cover each page's data, but neither the pages' headers nor the footer, which say how to decode
it. So the footer also holds a CRC-32 of the whole file, taken with its own digits as zeros.
"""

import mmap
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

_MARK, _BLANK = b"whole-file-crc32=", b"0" * 8


def _checksum(file: mmap.mmap) -> tuple[slice, bytes] | None:
    """Where the file's checksum stands, and what it should be. Files of earlier releases have none."""
    footer = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    if (mark := file.rfind(_MARK, max(footer, 0))) < 0:
        return None
    digits = slice(mark + len(_MARK), mark + len(_MARK) + len(_BLANK))
    with memoryview(file) as view:
        crc = zlib.crc32(view[digits.stop :], zlib.crc32(_BLANK, zlib.crc32(view[: digits.start])))
    return digits, b"%08x" % crc


def write_pieces(path: Path, pieces: Iterable[pd.DataFrame]) -> None:
    """One table, from one or more pieces with the same columns. Their indexes are not kept."""
    tables = (pa.Table.from_pandas(piece, preserve_index=False) for piece in pieces)
    first = next(tables)
    schema = first.schema.with_metadata(first.schema.metadata | {b"normscope": _MARK + _BLANK})
    with parquet.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    with path.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as file:
        found = _checksum(file)
        assert found
        file[found[0]] = found[1]


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_pieces(path, [table])


def read_table(path: Path) -> pd.DataFrame:
    """Raises an `OSError` that names the file, if it is missing or damaged."""
    try:
        with path.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file:
            if (found := _checksum(file)) and file[found[0]] != found[1]:
                raise ValueError("its checksum does not match")
        return pd.read_parquet(path, page_checksum_verification=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise OSError(f"{path} cannot be read: {error}") from None
