"""Rows of a JSON file: one on each line, in one array, or under one key of an object."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from interp.data.columns import refuse_repeats
from interp.data.files.opening import Located, Wanted, format_of, lines, several_tables
from interp.errors import NormscopeError

MAX_DEPTH = 100
WHOLE_BYTES = 2**22  # A JSON file up to this size is parsed at once, and a larger one is streamed.
_STRING = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?')
_TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_DEPTH}."
_Event = tuple[str, Any]


def _parse(path: Path, line: int, text: str, advice: str = "") -> Any:
    """The JSON value in `text`, which starts on `line` of the file."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        codes = np.frombuffer(_STRING.sub("", text).encode(), np.uint8)
        steps = np.isin(codes, list(b"[{")).astype(np.int8) - np.isin(codes, list(b"]}"))
        if (too_deep := steps.cumsum(dtype=np.int32) > MAX_DEPTH).any():
            raise NormscopeError(f"{path}, line {line + (codes[: too_deep.argmax()] == 10).sum()}: {_TOO_DEEP}")

    def unique(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(fields)) < len(fields):
            refuse_repeats(str(path) if "\n" in text else f"{path}, line {line}", [name for name, _ in fields])
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        where, cause = f"{path}, line {line + error.lineno - 1}", f"{error.msg}, column {error.colno}"
    except NormscopeError:
        raise
    except ValueError:
        where, cause = f"{path}, line {line}", "a number has thousands of digits"
    raise NormscopeError(f"{where}: not valid JSON ({cause}).{advice}")


def _is_json_lines(path: Path, head: bytes) -> bool:
    """Told by the content, since JSON Lines is often named .json, and an array sometimes .jsonl."""
    first, *others = re.split(rb"[\r\n]+", head.strip(), maxsplit=1)
    if format_of(path) != ".json" and first[:1] != b"[" and first.strip() != b"{":
        return bool(others) or len(head) > WHOLE_BYTES
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(others)


def _numbered(path: Path, rows: Iterable[Any]) -> Iterator[Located]:
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _by_column(path: Path, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of {name: [cells]}, or of {name: {index: cell}} as pandas writes a table."""
    lists = {name: dict(enumerate(x)) if isinstance(x, list) else x for name, x in columns.items()}
    lists = {name: cells for name, cells in lists.items() if isinstance(cells, dict)}
    if len(lengths := {len(cells) for cells in lists.values()}) > 1:
        raise NormscopeError(f"{path}: the columns {', '.join(lists)} have different lengths, {sorted(lengths)}.")
    return [{name: cells.get(index) for name, cells in lists.items()} for index in next(iter(lists.values()))]


def _rows_of_object(path: Path, value: dict[str, Any], wanted: Wanted) -> list[Any] | None:
    """The rows that an object holds, or None if it is itself the only row."""
    lists = {key: cells for key, cells in value.items() if isinstance(cells, list) and cells}
    if wanted.table is not None:
        if wanted.table not in lists:
            raise several_tables(path, list(lists), wanted.table)
        return lists[wanted.table]
    if main := [value[key] for key in value if wanted.columns.is_header([key])]:
        first = main[0][0] if isinstance(main[0], list) and main[0] else None
        return _by_column(path, value) if isinstance(main[0], dict) or isinstance(first, str | list) else None
    if {"columns", "data"} <= lists.keys() and all(isinstance(cells, list) for cells in lists["data"]):
        return [dict(zip(map(str, value["columns"]), cells, strict=False)) for cells in value["data"]]
    objects = [key for key, cells in lists.items() if isinstance(cells[0], dict)]
    keys = [key for key in objects if wanted.columns.is_header(lists[key][0])] or objects or list(lists)
    if len(keys) > 1:
        raise several_tables(path, keys, None)
    return lists[keys[0]] if keys else None


def _whole(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[Located]:
    value = _parse(path, 1, "\n".join(lines(path, file)))
    rows = _rows_of_object(path, value, wanted) if isinstance(value, dict) else value
    return _numbered(path, rows) if isinstance(rows, list) else iter([(f"{path}, line 1", value)])


def _built(where: str, first: _Event, events: Iterator[_Event]) -> Any:
    """The value that starts with the event `first`."""
    builder, depth, (kind, value) = ijson.ObjectBuilder(), 0, first
    while True:
        builder.event(kind, value)
        depth += kind.startswith("start_") - kind.startswith("end_")
        if depth > MAX_DEPTH:
            raise NormscopeError(f"{where}: {_TOO_DEEP}")
        if not depth:
            return builder.value
        kind, value = next(events)


def _items(path: Path, events: Iterator[_Event]) -> Iterator[Located]:
    """The items of an array that has just started."""
    for where, event in _numbered(path, events):
        if event[0] == "end_array":
            return
        yield where, _built(where, event, events)


def _streamed_object(path: Path, events: Iterator[_Event], wanted: Wanted) -> Iterator[Located]:
    """The rows under the key `wanted.table`, or else under the one key whose rows have our column."""
    arrays, chosen, sample = [], [], None
    for kind, key in events:
        if kind == "end_map":
            break
        if (first := next(events))[0] != "start_array":
            _built(f"{path}, key {key!r}", first, events)
            continue
        arrays.append(key)
        for index, (where, row) in enumerate(_items(path, events)):
            if not index and isinstance(row, dict):
                sample = sample or (where, row)
            has_column = not index and wanted.columns.is_header(row if isinstance(row, dict) else [key])
            if not index and (has_column if wanted.table is None else key == wanted.table):
                chosen.append(key)
            if len(chosen) > 1:
                raise several_tables(path, chosen, None)
            if key in chosen:
                yield where, row
    if not chosen and sample and wanted.table is None:
        raise wanted.columns.missing(*sample)
    if not chosen:
        raise several_tables(path, arrays, wanted.table or wanted.columns.wanted[0])


def _streamed(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[Located]:
    events, where = iter(ijson.basic_parse(file, use_float=True)), f"{path}, start"
    try:
        kind, _ = next(events)
        for where, row in _items(path, events) if kind == "start_array" else _streamed_object(path, events, wanted):
            yield where, row
        next(events, None)  # Anything after the end is an error.
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise NormscopeError(f"{where}: what follows is not valid JSON ({str(error).splitlines()[0]}).") from None


def read_json(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[Located]:
    head = file.read(WHOLE_BYTES + 1)
    file.seek(len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))
    if _is_json_lines(path, head.removeprefix(codecs.BOM_UTF8)):
        advice = " JSON Lines holds one object on each line."
        filled = ((number, line) for number, line in enumerate(lines(path, file), 1) if line.strip())
        return ((f"{path}, line {number}", _parse(path, number, line, advice)) for number, line in filled)
    return _whole(path, file, wanted) if len(head) <= WHOLE_BYTES else _streamed(path, file, wanted)
