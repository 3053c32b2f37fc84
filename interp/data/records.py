"""The rows of a user's input, from files of any format or from memory, one at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd

from interp.data.columns import refuse_repeats
from interp.data.files import binary, delimited, json_rows, paths
from interp.data.files.opening import FileRow, Wanted, format_of, lines, opened
from interp.data.files.prose import Split, read_prose
from interp.errors import NormscopeError

MAX_FILE_BYTES = 2**30  # for an input that is read to its end

_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows.read_json_rows),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), binary.read_arrow),
    ".xlsx": binary.read_workbook,
}
#: Each format of running text, and how it is cut into documents by default.
_PROSE: dict[str, Split] = {".txt": "line", ".raw": "line", ".md": "paragraph", ".markdown": "paragraph"}
_TABLES = (".csv", ".tsv", *_READERS, ".txt")


@dataclass(frozen=True)
class Input:
    """A source and how to read it. It stays unread until an analysis knows how many rows it wants."""

    source: Any
    columns: Mapping[str, str] = field(default_factory=dict)
    table: str | None = None
    split: Split | None = None
    assistant_only: bool = False
    chat_options: Mapping[str, Any] = field(default_factory=dict)
    add_space: bool = False


@dataclass(frozen=True)
class InputRows:
    """An input's rows, each with where it came from."""

    name: str
    rows: Iterator[FileRow]
    from_files: bool


def _too_large(name: str) -> NormscopeError:
    return NormscopeError(
        f"{name} is over the limit of {MAX_FILE_BYTES >> 30} GiB for reading all of an input. "
        "Read its start with max_docs= (--max-docs on the command line)."
    )


def _file_rows(path: Path, file: IO[bytes], wanted: Wanted, prose: bool, split: Split | None) -> Iterator[FileRow]:
    if (kind := format_of(path)) in _READERS:
        return _READERS[kind](path, file, wanted)
    text = lines(path, file)
    if prose and kind in _PROSE:
        head = delimited.head_of(text) if kind == ".txt" and not split else []
        text = chain(head, text)
        if not delimited.has_header(head, wanted.columns):
            return read_prose(path, text, split or _PROSE[kind])
    return delimited.read_delimited(path, text, wanted)


def _memory_rows(rows: Any, noun: str) -> Iterator[FileRow]:
    """The rows of a DataFrame or of any iterable, counted from 0."""
    if isinstance(rows, pd.DataFrame):
        refuse_repeats("The DataFrame", names := list(rows.columns))
        rows = (dict(zip(names, cells, strict=True)) for cells in rows.itertuples(index=False, name=None))
    if not isinstance(rows, Iterable) or isinstance(rows, bytes):
        raise NormscopeError(f"Expected a list of {noun}s, a table or a file's path, not {type(rows).__name__}.")
    return ((f"{noun.capitalize()} {number}", row) for number, row in enumerate(rows))


def read_rows(
    source: Any, wanted: Wanted, noun: str, *, prose: bool = False, split: Split | None = None, any_size: bool = False
) -> InputRows:
    """The rows of files, a folder, a glob, a DataFrame or an iterable.

    Args:
        source: What the user gave.
        wanted: The columns and the table to look for.
        noun: What a row is, for messages.
        prose: Whether running text is allowed: a string that is no path, and files with no header.
        split: How running text is cut into rows, if not as its format's default.
        any_size: Whether the caller stops early, so that the input's size does not matter.
    """
    names, rows = paths.names_or_rows(source, text_allowed=prose)
    if names is None:
        return InputRows("The input", _memory_rows(rows, noun), from_files=False)
    files = paths.files_of(names, list(dict.fromkeys([*_TABLES, *_PROSE] if prose else _TABLES)), text_allowed=prose)
    name = str(files[0]) if len(files) == 1 else f"The input of {len(files)} files"
    if not any_size and sum(path.stat().st_size for path in files) > MAX_FILE_BYTES:
        raise _too_large(name)

    def read(files: Sequence[Path]) -> Iterator[FileRow]:
        for path in files:
            with opened(path) as file:
                packed = not any_size and path.suffix.lower() == ".gz"
                for row in _file_rows(path, file, wanted, prose, split):
                    if packed and file.tell() > MAX_FILE_BYTES:
                        raise _too_large(f"{path}, unpacked,")
                    yield row

    return InputRows(name, read(files), from_files=True)
