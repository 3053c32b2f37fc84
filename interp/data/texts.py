"""Documents, from a file, from memory or from the package."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from interp.data import records
from interp.errors import NormscopeError

#: Strings, a file's path, a DataFrame or a `datasets.Dataset`.
Texts = str | os.PathLike[str] | Iterable[Any]

#: Model-written text. The analyses read the first by default and twins are fitted on the second.
SAMPLE = Path(__file__).parent / "text" / "sample.jsonl"
FITTING = Path(__file__).parent / "text" / "fitting.jsonl"

_LINE_SUFFIXES = (".txt", ".raw")


def read_texts(source: str | os.PathLike[str] | Iterable[Any], *, column: str = "text") -> list[str]:
    """Read documents from a file, a DataFrame or a `datasets.Dataset`.

    A `.txt` file holds one document on each non-empty line. `.jsonl`, `.csv`, `.tsv` and `.parquet`
    files hold one in each row, under `column` in any letter case. Empty rows are skipped.

    Args:
        source: A file's path, a DataFrame or a Dataset.
        column: The column that holds the text.

    Returns:
        The documents, in order.

    Example:
        >>> interp.read_texts([{"Text": "One."}, {"Text": ""}, {"Text": "Two."}])
        ['One.', 'Two.']
    """
    return list(load_texts(Path(source) if isinstance(source, str) else source, column=column).values())


def _is_path(text: str) -> bool:
    """A lone string is a document, unless it is a file or looks like the name of one."""
    named_like_a_file = re.fullmatch(r"\S*[/\\]\S*|\S+\.\w{1,8}|.*\.(txt|jsonl|csv|tsv|parquet)", text, re.IGNORECASE)
    return bool(named_like_a_file) or os.path.isfile(text)  # noqa: PTH113  (Path.is_file raises on long text.)


def _from_file(path: Path, column: str, any_size: bool) -> Iterator[str]:
    records.check_file(path, _LINE_SUFFIXES + records.TABLE_SUFFIXES, streamed=any_size)
    if path.suffix.lower() in _LINE_SUFFIXES:
        texts: Iterable[str] = records.lines(path)
    else:
        texts = (records.select(where, row, [column])[column] for where, row in records.read_rows(path, [column]))
    return (text for text in texts if text.strip())


def _from_memory(rows: Any, column: str) -> Iterator[str]:
    if isinstance(rows, Mapping):
        raise NormscopeError(f"Expected documents, not a mapping of {', '.join(map(str, rows))}. Pass one of those.")
    for where, row in records.number_rows(rows, "document"):
        if isinstance(row, Mapping):
            yield records.select(where, row, [column])[column]
        else:
            yield records.as_text(where, column, row)


def stream_texts(source: Texts, *, column: str = "text", any_size: bool = False) -> Iterator[tuple[int, str]]:
    """The documents that are not empty, under the numbers that results give them, read as they are asked for.

    A number indexes the user's own list, or the list that `read_texts` returns for a file.
    """
    if isinstance(source, str):
        source = Path(source) if len(source) < 4096 and _is_path(source) else [source]
    if isinstance(source, os.PathLike):
        name, texts = str(source), _from_file(Path(source).expanduser(), column, any_size)
    else:
        name, texts = "The input", _from_memory(source, column)
    documents = ((number, text) for number, text in enumerate(texts) if text.strip())
    if (first := next(documents, None)) is None:
        raise NormscopeError(f"{name} holds no text: it has no rows, or only empty ones.")
    return chain([first], documents)


def load_texts(source: Texts, *, column: str = "text", limit: int | None = None) -> dict[int, str]:
    return dict(islice(stream_texts(source, column=column), limit))
