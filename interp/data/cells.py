"""Read one cell of a user's table as text, token ids, chat messages or a label."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, TypeGuard

import pandas as pd

from interp.errors import NormscopeError

#: Chat messages, each with a `role` and its `content`.
Messages = list[dict[str, Any]]
#: What a prompt or a document is given as.
Content = str | list[int] | Messages
#: The value of an extra column.
Label = str | int | float | bool

CHAT_OPTIONS = "chat_template_kwargs"  # The column's name in TRL and vLLM.
MAX_LABEL = 200  # characters
_MAX_LIST_TEXT = 1_000_000  # characters; longer text is never parsed as a list
#: A string, a number or an object's end, and then the space before another item, if no comma parts them.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\d++|\})(\s*(?=['"\d{]))?""")
_STRAIGHTENED = [{}, str.maketrans("“”„", '"' * 3), str.maketrans("“”„‘’", '"' * 3 + "''")]
#: The keys of `apply_chat_template` that would change more than what the template writes.
_NOT_OPTIONS = re.compile(r"chat_template|add_generation_prompt|continue_final_message|tokenize.*|return_.*")


def plain(cell: Any) -> Any:
    """Python's own list or scalar in place of a tuple, a set, an array or a tensor."""
    if isinstance(cell, tuple | set):
        return sorted(cell, key=repr) if isinstance(cell, set) else list(cell)
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _all_plain(cell: Any) -> Any:
    if isinstance(cell := plain(cell), Mapping):
        return {key: _all_plain(inner) for key, inner in cell.items()}
    return list(map(_all_plain, cell)) if isinstance(cell, list) else cell


def is_empty(cell: Any) -> bool:
    cell = plain(cell)
    return not cell if isinstance(cell, str | list) else bool(pd.api.types.is_scalar(cell) and pd.isna(cell))


def is_chat(content: object) -> TypeGuard[Messages]:
    return isinstance(content, list) and bool(content) and isinstance(content[0], Mapping)


def is_whole(cell: Any) -> bool:
    """True for 3, and for 3.0, which is what pandas makes of 3 in a column with gaps."""
    return isinstance(cell, Real) and not isinstance(cell, bool) and cell % 1 == 0


def spelled(cell: Any) -> Any:
    """The list or dict that text spells, as JSON, Python, NumPy or a word processor does. Any other cell is kept."""
    if not isinstance(cell, str) or len(cell) > _MAX_LIST_TEXT or not re.fullmatch(r"(?s)\s*[\[({].*[])}]\s*", cell):
        return plain(cell)
    for text in dict.fromkeys(cell.strip().translate(marks) for marks in _STRAIGHTENED):
        # NumPy leaves out the commas, and Python would then join '33' '34' into '3334'.
        python = _ITEM.sub(lambda item: item[1] + "," * (item[2] is not None), text)
        for parse, spelling in ((json.loads, text), (ast.literal_eval, python)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = plain(parse(spelling))
                return found if isinstance(found, list | dict) else cell
    return cell


def list_in(cell: Any) -> list[Any] | None:
    """The list in a cell, or None. A spreadsheet holds a list as text."""
    return [plain(item) for item in cell] if isinstance(cell := spelled(cell), list) else None


def text_in(where: str, name: str, cell: object) -> str:
    """A cell's text. A missing value is empty; anything else that is not text is refused."""
    if not isinstance(cell, str):
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return ""
        raise NormscopeError(f"{where}: {name!r} must be text, not {type(cell).__name__}.")
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise NormscopeError(
            f"{where}: character {error.start} is half of a surrogate pair ({cell[error.start]!a}), "
            "which no tokenizer can read. Remove it."
        ) from None
    return str(cell)


def as_ids(where: str, name: str, cell: Any) -> list[int]:
    """One token id or a list of them."""
    ids = []
    for item in [plain(cell)] if (items := list_in(cell)) is None else items:
        if isinstance(item, str) and not item.endswith(".000"):  # 20.000 may be twenty thousand.
            with suppress(ValueError):
                item = float(item)
        if not is_whole(item) or not 0 <= item < 2**31:
            raise NormscopeError(f"{where}: {name!r} must hold token ids, whole numbers from 0, not {item!r:.40}.")
        ids.append(int(item))
    return ids


def _message(where: str, name: str, given: Any) -> dict[str, Any]:
    """A message with its content as one text. Templates print parts and nulls as Python spells them, or fail."""
    message = (
        {key: x for key, x in _all_plain(given).items() if x not in (None, [])} if isinstance(given, Mapping) else {}
    )
    if not isinstance(message.get("role"), str) or given.keys().isdisjoint(("content", "tool_calls")):
        raise NormscopeError(
            f'{where}: {name!r} must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
            f"but holds {given!r:.80}."
        )
    if isinstance(content := message.get("content"), list):
        if others := [part for part in content if not (isinstance(part, dict) and isinstance(part.get("text"), str))]:
            raise NormscopeError(f"{where}: only the text parts of a message can be read, not {others[0]!r:.80}.")
        content = "".join(part["text"] for part in content)
    return message | {"content": text_in(where, name, content)}


def as_messages(where: str, name: str, cell: Any) -> Messages:
    return [_message(where, name, message) for message in list_in(cell) or [cell]]


def chat_options(where: str, row: Mapping[Any, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What a chat's template is told: the row's `tools` and `chat_template_kwargs`, and over those, `given`."""
    own, tools = (_all_plain(spelled(row.get(key))) for key in (CHAT_OPTIONS, "tools"))
    own = {} if is_empty(own) else own
    if not isinstance(own, dict) or any(_NOT_OPTIONS.fullmatch(str(key)) for key in [*own, *given]):
        raise NormscopeError(
            f'{where}: {CHAT_OPTIONS} takes the options of a template, as {{"enable_thinking": false}}.'
        )
    options = {"tools": tools if tools and isinstance(tools, list) else None, **own, **given}
    return {key: value for key, value in options.items() if value is not None}


def as_content(where: str, name: str, cell: Any) -> Content:
    """Text, token ids or chat messages. Text that spells a list of numbers stays text."""
    items = list_in(cell)
    if items and isinstance(items[0], Mapping) and (not isinstance(cell, str) or "role" in items[0]):
        return as_messages(where, name, items)
    return text_in(where, name, cell) if items is None or isinstance(cell, str) else as_ids(where, name, items)


def _tidy(label: object) -> str:
    """Labels that look the same are the same: spaces around one and the spelling of its accents do not count."""
    return unicodedata.normalize("NFC", str(label).strip()).encode(errors="replace").decode()


def as_group(cell: Any) -> str:
    """A group's name, the same whether the file held it as a number or as text."""
    return str(int(cell)) if is_whole(cell := plain(cell)) else _tidy(cell)


def _labels(name: str, cell: Any) -> Iterator[tuple[str, Label]]:
    cell = plain(cell)
    if isinstance(cell, Mapping):
        for key, inner in cell.items():
            yield from _labels(f"{name}.{key}", inner)
    elif not (isinstance(cell, list | bytes) or is_empty(cell) or str(cell).isspace()):
        yield name, cell if isinstance(cell, int | float) else _tidy(str(cell)[:MAX_LABEL])


def extra_labels(row: Mapping[Any, Any]) -> dict[str, Label]:
    """A row's other cells, as labels. An object's fields become `outer.inner`; lists and empty cells are left out."""
    others = ((str(key).strip(), cell) for key, cell in row.items())
    return dict(label for name, cell in others if name for label in _labels(name, cell))
