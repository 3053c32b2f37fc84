"""Read a task's prompts and answers from a file or a table. Nothing here needs a tokenizer."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, tee
from typing import Any

from interp.data import cells, roles
from interp.data.columns import KnownColumns, MappingCheck
from interp.data.files.opening import FileRow, Wanted
from interp.data.problems import Problems
from interp.data.records import Input, read_rows
from interp.data.texts import CONTENT
from interp.errors import NormscopeError
from interp.validation import Count, validated

#: Dicts, a DataFrame, a Dataset or files.
Pairs = str | os.PathLike[str] | Iterable[Any] | Input

#: The columns that have a meaning in a pair. Any other is an extra column.
PAIR_COLUMNS = ("clean", "corrupt", "answer", "wrong", "answer_id", "wrong_id", "roles", cells.CHAT_OPTIONS, "group")
_LIKE_A_SET = re.compile(r"""(?s)\s*(array\()?\[\s*(np\.|['"“„‘]).*[])]\s*""")


@validated
def read_pairs(
    source: Pairs,
    *,
    columns: Mapping[str, str] | None = None,
    table: str | None = None,
    max_docs: Count | None = None,
    add_space: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Read a task: prompts with their answers, from files, a DataFrame, a Dataset or dicts.

    Only `clean` is always needed. Spaces are kept as typed, because " Mary" and "Mary" are different tokens.
    In a spreadsheet, write a list or a dict as JSON or as Python prints it.

    - `clean` and `corrupt`: text, a list of token ids, or chat messages.
    - `answer` and `wrong`: text (one token or a phrase), or a list of texts of which any one counts.
    - `answer_id` and `wrong_id`, in their place: a token id, or a list of ids of which any one counts.
    - `roles`: names for positions, as in {"IO": " Mary", "S2": [" John", 1], "END": -1}. Each is text of the clean
      prompt, text and its occurrence counted from 0, or a token's position.
    - `group`: pairs with the same value are not independent, and count as one in an interval.
    - Any other column stays with its pair, for the result's tables and for `by=`.

    Args:
        source: A file, a folder, a glob or a list of files; or a DataFrame, a Dataset or dicts.
        columns: Your names for our columns, as in {"corrupt": "corrupted", "answer_id": "correct_idx"}.
        table: The sheet of a workbook, or the key of a JSON object, if several hold rows.
        max_docs: Read only this many pairs. The files may then have any size.
        add_space: Put a space before each answer that starts a word and lacks one, so "Mary" becomes " Mary".
        chat_template_kwargs: Options for the chat template, as in `read_texts`.

    Returns:
        A dict for each pair, without the rows and cells that are empty.

    Example:
        >>> rows = [{"Prompt": "The keys", "Answer": " are", "number": "plural"}]
        >>> interp.read_pairs(rows, columns={"clean": "prompt"})
        [{'clean': 'The keys', 'answer': ' are', 'number': 'plural'}]
    """
    given = source if isinstance(source, Input) else Input(source, {} if columns is None else columns, table)
    given = replace(
        given, add_space=add_space or given.add_space, chat_options=chat_template_kwargs or given.chat_options
    )
    names = KnownColumns(PAIR_COLUMNS, ["clean"], given.columns, "interp.read_pairs")
    found = read_rows(
        [given.source] if isinstance(given.source, Mapping) else given.source,
        Wanted(names, given.table, exact_spaces=True),
        "pair",
        any_size=max_docs is not None,
    )
    reader = _PairReader(names, given)
    pairs = list(islice(reader.pairs(found.rows), max_docs))
    if not pairs:
        raise NormscopeError(f"{found.name} holds no pairs.")
    reader.mapped.finish()
    reader.problems.refuse()
    for message in reader.doubts.values():
        warnings.warn(message, stacklevel=3)
    return pairs


def holds_pairs(source: Any) -> tuple[bool, Any]:
    """Whether an input's first row is a pair and no document, and the input with none of its rows used up."""
    source, copy = tee(source) if isinstance(source, Iterator) else (source, source)
    given = copy if isinstance(copy, Input) else Input([copy] if isinstance(copy, Mapping) else copy)
    with suppress(NormscopeError, StopIteration), warnings.catch_warnings(action="ignore"):  # Its reader will speak.
        main = [*CONTENT, "clean"]
        names = KnownColumns(main, main, {ours: theirs for ours, theirs in given.columns.items() if ours in main})
        rows = read_rows(given.source, Wanted(names, given.table), "pair", prose=True, split=given.split, any_size=True)
        return names.split(*next(rows.rows))[0].keys().isdisjoint(CONTENT), source
    return False, source


def lacks_space(prompt: str, answer: str) -> bool:
    """Whether an answer looks like a new word without its space. Digits continue a number, and Chinese has none."""
    end, start = prompt[-1:] or " ", answer[0]
    joins = end.isspace() or end in "([{<\"'“‘`$#@/-_=" or (end.isdigit() and start.isdigit())
    return start.isalnum() and not joins and unicodedata.east_asian_width(start) != "W"


class _PairReader:
    """Turns rows into pairs, and remembers what was wrong or doubtful in them."""

    def __init__(self, columns: KnownColumns, given: Input) -> None:
        self.given = given
        self.columns, self.mapped, self.problems = columns, MappingCheck(columns), Problems("pair")
        self.doubts: dict[str, str] = {}  # The first warning of each kind.

    def pairs(self, rows: Iterable[FileRow]) -> Iterator[dict[str, Any]]:
        for where, row in rows:
            try:
                ours, others = self.columns.split(where, row)
            except NormscopeError as error:
                if not self.mapped.first:  # A first row without our column: no other will have it.
                    raise
                self.problems.add("No clean prompt", str(error))
                continue
            self.mapped.see(where, ours, row)
            if not all(cells.is_empty(cell.strip() if isinstance(cell, str) else cell) for cell in ours.values()):
                yield self._pair(where, ours, others) | cells.extra_labels(others)

    def _pair(self, where: str, row: Mapping[str, Any], others: Mapping[Any, Any]) -> dict[str, Any]:
        given = {name: row[name] for name in PAIR_COLUMNS if name in row and not cells.is_empty(row[name])}
        if "clean" not in given:
            self.problems.add("No clean prompt", f"{where}: 'clean' is empty.")
        for name in ("answer", "wrong"):
            if name in given and f"{name}_id" in given:
                self.problems.add(f"Both {name} and {name}_id", f"{where}: give {name!r} or '{name}_id', not both.")
        pair: dict[str, Any] = {}
        for name, cell in given.items():
            with self.problems.noting(f"Unreadable {name}"):
                if name in ("clean", "corrupt"):
                    pair[name] = self._prompt(where, name, cell, "answer_id" in given or "wrong_id" in given)
                elif name in ("answer", "wrong"):
                    pair[name] = self._answer(where, name, cell, pair.get("clean"))
                elif name in ("answer_id", "wrong_id"):
                    ids = cells.as_ids(where, name, cell)
                    pair[name] = ids[0] if cells.list_in(cell) is None else ids
                elif name == "roles":
                    pair[name] = roles.read_roles(where, cell)
                elif name == "group":
                    pair[name] = cells.as_group(cell)
        if cells.is_chat(pair.get("clean")):
            pair[cells.CHAT_OPTIONS] = cells.chat_options(where, {**others, **row}, self.given.chat_options)
        return {name: value for name, value in pair.items() if value not in ([], {}, "")}

    def _prompt(self, where: str, name: str, cell: Any, answers_are_ids: bool) -> cells.Content:
        if isinstance(cell, str) and (items := cells.list_in(cell)) and all(map(cells.is_whole, items)):
            if answers_are_ids:
                return cells.as_ids(where, name, items)
            self.doubts.setdefault(
                "list",
                f"{where}: {name} {cell!r:.40} is read as text. If these are token ids, give the answer as "
                "'answer_id', or use a file that has real lists, such as JSON Lines.",
            )
        return cells.as_content(where, name, cell)

    def _answer(self, where: str, name: str, cell: Any, prompt: cells.Content | None) -> str | list[str]:
        items = cells.list_in(cell)
        if isinstance(cell, str) and _LIKE_A_SET.fullmatch(cell) and not all(isinstance(x, str) for x in items or [0]):
            raise NormscopeError(f'{where}: {name} {cell!r:.40} cannot be read as a set. Write one as ["33", "34"].')
        if isinstance(cell, str) and items is not None and not (items and all(isinstance(x, str) for x in items)):
            self.doubts.setdefault(
                "set",
                f'{where}: {name} {cell!r:.40} is read as one phrase. Write a set of answers as ["33", "34"], '
                f"and put token ids under '{name}_id'.",
            )
            items = None
        texts = []
        for item in [cells.plain(cell)] if items is None else items:
            if cells.is_whole(item):
                item = str(int(item))
                self.doubts.setdefault(
                    "integer",
                    f"{where}: {name} {item} is read as the text {item!r}. If it is a token id, put it under "
                    f"'{name}_id'.",
                )
            texts.append(cells.text_in(where, name, item))
        if not all(texts):
            raise NormscopeError(f"{where}: the set under {name!r} has an empty answer.")
        if self.given.add_space and isinstance(prompt, str):  # A set may hold both spellings on purpose.
            texts = [f" {x}" if lacks_space(prompt, x) and f" {x}" not in texts else x for x in texts]
        return texts[0] if items is None else texts
