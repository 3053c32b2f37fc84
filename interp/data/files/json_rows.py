"""Rows of a JSON file: one on each line, in one array, under one key of an object, or by column.

Python's own decoder reads every value, at any size. An array is handed to it an item at a time, so that it streams.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from interp.data.columns import refuse_repeats
from interp.data.files.opening import MAX_LINE_BYTES, FileRow, Wanted, format_of, lines, several_tables
from interp.errors import NormscopeError

MAX_DEPTH = 100
CHUNK = 2**20  # bytes
_MARGIN = 16  # characters. What is read this near the end of a chunk may be cut short.
_SPACE = re.compile(r"\s*")


def _unique(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(fields)) < len(fields):
        refuse_repeats("in one object", [name for name, _ in fields])
    return found


def _depth(value: Any) -> int:
    inside = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inside), default=0) if isinstance(value, list | dict) else 0


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


class _Text:
    """JSON text that starts on `line` of a file, and goes on in `file` if there is one."""

    def __init__(self, path: Path, text: str = "", line: int = 1, file: IO[bytes] | None = None) -> None:
        self.path, self.text, self.line, self.file, self.at = path, text, line, file, 0
        self.decode = codecs.getincrementaldecoder("utf-8-sig")().decode

    def refusal(self, cause: str, at: int | None = None) -> NormscopeError:
        line = self.line + self.text.count("\n", 0, self.at if at is None else at)
        return NormscopeError(f"{self.path}, line {line}: {cause}")

    def _more(self) -> bool:
        if not (self.file and (chunk := self.file.read(max(CHUNK, len(self.text) - self.at)))):
            return False
        if len(self.text) - self.at > 4 * MAX_LINE_BYTES:
            raise self.refusal("one value is over the limit of 1 GiB. Save the rows as JSON Lines.")
        self.line += self.text.count("\n", 0, self.at)
        self.text, self.at = self.text[self.at :], 0
        try:
            self.text += self.decode(chunk)
        except UnicodeDecodeError as error:
            self.line += chunk.count(b"\n", 0, error.start)
            raise self.refusal("the file is not UTF-8. Save it again as UTF-8.", len(self.text)) from None
        return True

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self.at = next(_SPACE.finditer(self.text, self.at)).end()
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def expect(self, *marks: str) -> str:
        if (mark := self.peek()) not in marks:
            expected = " or ".join(repr(mark) if mark else "the end" for mark in marks)
            raise self.refusal(f"not valid JSON (expected {expected}). Several objects need a line each, in a .jsonl.")
        self.at += len(mark)
        return mark

    def value(self) -> Any:
        self.peek()
        try:
            value, end = self._decoded()
            too_deep = sum(self.text.count(x, self.at, end) for x in "[{") > MAX_DEPTH and _depth(value) > MAX_DEPTH
        except RecursionError:
            too_deep = True
        if too_deep:
            raise self.refusal(f"lists and objects are nested deeper than the limit of {MAX_DEPTH}.")
        self.at = end
        return value

    def _decoded(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _MARGIN > len(self.text) or error.msg.startswith("Unterminated")
                if not (is_cut and self._more()):
                    raise self.refusal(f"not valid JSON ({error.msg}).", error.pos) from None
            except ValueError as error:  # A repeated name, or a number of thousands of digits.
                raise self.refusal(str(error)) from None
            else:
                if end + _MARGIN <= len(self.text) or not self._more():
                    return value, end

    def inside(self) -> Iterator[Any]:
        """Stops before each value of the array or object that starts here, with its key. The caller reads the value."""
        closing = "]" if self.expect("[", "{") == "[" else "}"
        mark = self.expect(closing) if self.peek() == closing else ","
        while mark == ",":
            key = str(self.value()) if closing == "}" else None
            if closing == "}":
                self.expect(":")
            yield key
            mark = self.expect(",", closing)

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self.inside())

    def skim(self) -> Any:
        """The next value. Of an array, only the first item is kept."""
        return [x for index, x in enumerate(self.items()) if not index] if self.peek() == "[" else self.value()

    def whole(self) -> Any:
        value = self.value()
        self.expect("")
        return value


def _is_json_lines(path: Path, file: IO[bytes]) -> bool:
    """Told by the content, since JSON Lines is often named .json, and an array sometimes .jsonl."""
    first, *others = re.split(rb"[\r\n]+", file.read(2**22).removeprefix(codecs.BOM_UTF8).strip(), maxsplit=1)
    if not first or (format_of(path) != ".json" and first[:1] != b"[" and first.strip() != b"{"):
        file.seek(0)
        return len(list(islice(filter(str.strip, lines(path, file)), 2))) > 1
    try:
        return bool(others) and json.loads(first) is not None
    except (ValueError, RecursionError):
        return False


def _by_column(path: Path, columns: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The rows of {name: [cells]}, or of {name: {index: cell}} as pandas writes a table."""
    lists = {name: dict(enumerate(x)) if isinstance(x, list) else x for name, x in columns.items()}
    lists = {name: cells for name, cells in lists.items() if isinstance(cells, dict)}
    if len(lengths := {len(cells) for cells in lists.values()}) > 1:
        raise NormscopeError(f"{path}: the columns {', '.join(lists)} have different lengths, {sorted(lengths)}.")
    return ({name: cells.get(index) for name, cells in lists.items()} for index in next(iter(lists.values())))


def _rows_of_object(outline: dict[str, Any], text: _Text, wanted: Wanted) -> Iterable[Any] | None:
    """The rows that an object holds, or None if it is the only row. `outline` has its fields, skimmed."""
    is_header, path = wanted.columns.is_header, text.path
    firsts = {key: cells[0] for key, cells in outline.items() if isinstance(cells, list) and cells}
    if wanted.table is None:
        if main := next((key for key in outline if is_header([key])), None):
            is_column = isinstance(outline[main], dict) or isinstance(firsts.get(main), str | list)
            return _by_column(path, text.whole()) if is_column else None
        if outline and all(isinstance(row, dict) and is_header(row) for row in outline.values()):  # orient="index"
            return outline.values()
        if "columns" in firsts and isinstance(firsts.get("data"), list):  # orient="split"
            table = text.whole()
            return (dict(zip(map(str, table["columns"]), cells, strict=False)) for cells in table["data"])
    objects = [key for key, first in firsts.items() if isinstance(first, dict)]
    keys = [key for key in objects if is_header(firsts[key])] or objects or list(firsts)
    if wanted.table not in firsts if wanted.table else len(keys) > 1:
        raise several_tables(path, list(firsts) if wanted.table else keys, wanted.table)
    if not keys:
        return None
    for key in text.inside():
        if key == (wanted.table or keys[0]):
            break
        text.skim()
    if isinstance(schema := outline.get("schema"), dict) and schema.get("primaryKey") == ["index"]:  # orient="table"
        return ({name: cell for name, cell in row.items() if name != "index"} for row in text.items())
    return text.items()


def read_json_rows(path: Path, file: IO[bytes], wanted: Wanted) -> Iterator[FileRow]:
    is_lines = _is_json_lines(path, file)
    file.seek(0)
    if is_lines:
        filled = ((number, line) for number, line in enumerate(lines(path, file), 1) if line.strip())
        yield from ((f"{path}, line {number}", _Text(path, line, number).whole()) for number, line in filled)
        return
    text = _Text(path, file=file)
    if text.peek() == "{":  # Where its rows are, and whether it has several tables, is known only at its end.
        fields = [(key, text.skim()) for key in text.inside()]
        refuse_repeats(str(path), [key for key, _ in fields])
        text.expect("")
        text.file = None
        file.seek(0)
        if (rows := _rows_of_object(dict(fields), _Text(path, file=file), wanted)) is None:
            file.seek(0)
            yield f"{path}, line 1", _Text(path, file=file).whole()
            return
    else:
        rows = text.items() if text.peek() == "[" else [text.value()]
    yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    text.expect("")
