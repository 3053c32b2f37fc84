"""Documents, from files, from memory or from the package."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from interp.data import cells
from interp.data.columns import KnownColumns, MappingCheck
from interp.data.files.opening import Wanted
from interp.data.files.prose import Split
from interp.data.problems import Problems
from interp.data.records import Input, read_rows
from interp.errors import NormscopeError
from interp.validation import Count, validated

#: Strings, files, a DataFrame or a `datasets.Dataset`.
Texts = str | os.PathLike[str] | Iterable[Any] | Input

#: Model-written text. The analyses read the first by default and twins are fitted on the second.
SAMPLE = Path(__file__).parent / "text" / "sample.jsonl"
FITTING = Path(__file__).parent / "text" / "fitting.jsonl"

#: The columns that can hold a document. Of several, the first that is filled counts.
CONTENT = ("text", "messages", "input_ids", "tokens")
#: The columns that have a meaning in a document's row. Any other is an extra column.
DOCUMENT_COLUMNS = (*CONTENT, "text_pair", "attention_mask", "assistant_only", cells.CHAT_OPTIONS, "group")
_MESSAGE_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}


@dataclass(frozen=True, slots=True)
class Document:
    """One row of input, before it is tokenised."""

    content: cells.Content
    text_pair: str = ""  # The second sentence of a pair, for BERT.
    assistant_only: bool = False  # Whether only the assistant's turns of a chat are scored.
    group: str | None = None
    extras: Mapping[str, cells.Label] = field(default_factory=dict)
    chat_options: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.

    def as_row(self) -> dict[str, Any]:
        """The document as a row that reads back as the same document."""
        name = "text" if isinstance(self.content, str) else "messages" if cells.is_chat(self.content) else "input_ids"
        own: dict[str, Any] = {"text_pair": self.text_pair, "assistant_only": self.assistant_only, "group": self.group}
        own[cells.CHAT_OPTIONS] = dict(self.chat_options)
        return {name: self.content, **{key: value for key, value in own.items() if value}, **self.extras}

    def as_item(self) -> Any:
        """The shortest form that reads back as the same tokens, scored in the same way."""
        if self.assistant_only or self.chat_options:
            return self.as_row()
        return (self.content, self.text_pair) if self.text_pair else self.content


@validated
def read_texts(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    column: str = "text",
    columns: Mapping[str, str] | None = None,
    split: Split | None = None,
    table: str | None = None,
    max_docs: Count | None = None,
    keep_columns: bool = False,
    assistant_only: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Read documents from files, a DataFrame or a `datasets.Dataset`.

    A table (CSV, TSV, Excel, JSON, JSON Lines, Parquet, Arrow or Feather) has a document in each row: under `text`,
    under `input_ids` or `tokens` as token ids, or under `messages` as a chat. Names match in any letter case, and
    empty rows are skipped. Any file may be compressed as `.gz`.

    Args:
        source: A file, a folder, a glob or a list of files; or a DataFrame, a Dataset or a list of documents.
        column: The column that holds the text. Short for `columns={"text": column}`.
        columns: Your names for our columns, as in {"messages": "conversation", "group": "author"}.
        split: What one document of a text file is: a "line" (the default for .txt), a "paragraph" (the default for
            .md; hard-wrapped lines are joined) or the whole "file".
        table: The sheet of a workbook, or the key of a JSON object, if several hold rows.
        max_docs: Read only this many documents. The files may then have any size.
        keep_columns: Return each document as a dict with its row's other columns, so that an analysis can split its
            result by them.
        assistant_only: Have analyses score only the assistant's turns of each chat. Documents are then dicts.
        chat_template_kwargs: Options for the chat template, such as {"enable_thinking": False}. A row may have its
            own in a column of this name, and its `tools`.

    Returns:
        The documents, in order: strings, lists of token ids or lists of messages. Every analysis takes the list.

    Example:
        >>> interp.read_texts([{"Text": "One."}, {"Text": ""}, {"Text": "Two."}])
        ['One.', 'Two.']
    """
    given = Input(
        Path(source) if isinstance(source, str) and source else source,
        with_text_column({} if columns is None else columns, column),
        table,
        split,
        assistant_only,
        chat_template_kwargs or {},
    )
    documents = load_documents(given, limit=max_docs).values()
    return [document.as_row() if keep_columns else document.as_item() for document in documents]


def with_text_column(columns: Mapping[str, str], column: str) -> Mapping[str, str]:
    """`columns`, with the shorthand `column` added to it."""
    return columns if column == "text" or not isinstance(columns, Mapping) else {"text": column, **columns}


def _content(where: str, row: Mapping[str, Any]) -> cells.Content:
    name = next((name for name in CONTENT if not cells.is_empty(row.get(name))), None)
    if name is None or name == "text":
        return cells.as_content(where, "text", row[name]) if name else ""
    if name == "messages":
        return cells.as_messages(where, name, row[name])
    if cells.list_in(row[name]) is None:
        if "text" in row:  # A count of tokens, beside an empty text.
            return ""
        raise NormscopeError(f"{where}: {name!r} must be a list of token ids, not {row[name]!r:.40}.")
    ids = cells.as_ids(where, name, row[name])
    if not (mask := cells.list_in(row.get("attention_mask"))):
        return ids
    if len(mask) != len(ids):
        raise NormscopeError(f"{where}: {len(ids)} token ids, but the attention mask has {len(mask)} entries.")
    return [token for token, real in zip(ids, mask, strict=True) if real]


def _document(where: str, ours: Mapping[str, Any], others: Mapping[Any, Any], given: Input) -> Document | None:
    """The document in a row, or None if the row is empty."""
    content = _content(where, ours)
    if not (content.strip() if isinstance(content, str) else content):
        return None
    assistant_only = given.assistant_only or str(ours.get("assistant_only")).casefold() in ("true", "1", "1.0")
    if assistant_only and not cells.is_chat(content):
        raise NormscopeError(f"{where}: assistant_only needs chat messages, and this document has none.")
    if (second := cells.text_in(where, "text_pair", ours.get("text_pair"))) and not isinstance(content, str):
        raise NormscopeError(f"{where}: 'text_pair' goes with 'text', not with token ids or messages.")
    group = None if cells.is_empty(ours.get("group")) else cells.as_group(ours["group"])
    options = cells.chat_options(where, {**others, **ours}, given.chat_options) if cells.is_chat(content) else {}
    return Document(content, second, assistant_only, group, cells.extra_labels(others), options)


def _as_cells(where: str, row: Any, columns: KnownColumns) -> tuple[dict[str, Any], dict[Any, Any]]:
    if isinstance(row, Mapping):
        return columns.split(where, row)
    match cells.plain(row):
        case [str(first), str(second)]:
            return {"text": first, "text_pair": second}, {}
    return {"text": row}, {}


def _is_one_document(source: Any) -> bool:
    """Whether a list is the token ids or the messages of one document, and not a list of documents."""
    items = cells.plain(source) if getattr(source, "ndim", None) == 1 else source
    if not (isinstance(items, list) and items):
        return False
    return all(type(x) is int for x in items) or all(
        isinstance(x, Mapping) and {"role"} < set(x) <= _MESSAGE_FIELDS for x in items
    )


def stream_documents(
    source: Texts, *, any_size: bool = False, problems: Problems | None = None
) -> Iterator[tuple[int, Document]]:
    """The documents that are not empty, under the numbers that results give them, read as they are asked for.

    A number indexes the user's own list, or the list that `read_texts` returns for files. A bad row is added to
    `problems`, or without them is refused at once.
    """
    given = source if isinstance(source, Input) else Input(source)
    if isinstance(given.source, Mapping):
        names = ", ".join(map(str, given.source))
        raise NormscopeError(f"Expected documents, not a mapping of {names}. Pass one of those, or a list of rows.")
    columns = KnownColumns(DOCUMENT_COLUMNS, CONTENT, given.columns, "interp.read_texts")
    rows = [given.source] if not given.columns and _is_one_document(given.source) else given.source
    found = read_rows(rows, Wanted(columns, given.table), "document", prose=True, split=given.split, any_size=any_size)

    def documents() -> Iterator[tuple[int, Document]]:
        count, check = 0, MappingCheck(columns)
        for place, (where, row) in enumerate(found.rows):
            ours: dict[str, Any] = {}
            try:
                ours, others = _as_cells(where, row, columns)
                document = _document(where, ours, others, given)
            except NormscopeError as error:
                if problems is None or not (ours or count):  # A first row without our column: no other will have it.
                    raise
                problems.add("Unreadable text" if ours else "No text column", str(error))
                continue
            if isinstance(row, Mapping):
                check.see(where, ours, row)
            if document:
                yield count if found.from_files else place, document
                count += 1
        check.finish()

    stream = documents()
    if (first := next(stream, None)) is None:
        if problems:
            problems.refuse()
        raise NormscopeError(f"{found.name} holds no text: it has no rows, or only empty ones.")
    return chain([first], stream)


def load_documents(source: Texts, *, limit: int | None = None) -> dict[int, Document]:
    """The first `limit` documents by their numbers. All the bad rows among them are reported at once."""
    problems = Problems("document")
    documents = dict(islice(stream_documents(source, any_size=limit is not None, problems=problems), limit))
    problems.refuse()
    return documents


def _only_text(number: int, document: Document) -> str:
    if not isinstance(document.content, str) or document.text_pair:
        raise NormscopeError(f"Document {number} is not plain text, which is all that can be trained on here.")
    return document.content


def stream_texts(source: Texts, *, column: str = "text", any_size: bool = False) -> Iterator[tuple[int, str]]:
    """As `stream_documents`, for a caller that can use only plain text."""
    given = source if column == "text" else Input(source, {"text": column})
    return ((number, _only_text(number, document)) for number, document in stream_documents(given, any_size=any_size))


def load_texts(source: Texts, *, limit: int | None = None) -> dict[int, str]:
    """As `load_documents`, for a caller that can use only plain text."""
    return {number: _only_text(number, document) for number, document in load_documents(source, limit=limit).items()}
