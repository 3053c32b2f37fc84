"""The flags that name an analysis's input: files of text or of pairs, and how to read them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import interp
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.data.records import Input

SAMPLE_IN_WORDS = "the model-written sample text that ships with it"

_Files = Annotated[list[Path] | None, Parameter(negative=(), json_list=False)]


def _name(files: list[Path]) -> str:
    return (files[0].name or files[0].resolve().name) + f" and {len(files) - 1} more" * (len(files) > 1)


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class TableFlags:
    """The flags that `--text` and `--pairs` share."""

    columns: Annotated[list[str] | None, Parameter(negative=(), json_list=False)] = None
    """Your name for one of our columns, as OURS=YOURS: --columns clean=prompt. Repeat it for each."""
    table: str | None = None
    """The sheet of a workbook, or the key of a JSON object, if several hold rows."""
    add_space: Annotated[bool, Parameter(negative=())] = False
    """Put a space before each answer of a pair that starts a word and lacks one."""
    chat_template_kwargs: str = "{}"
    """Options for the chat template, as JSON: '{"enable_thinking": false}'."""

    @property
    def mapping(self) -> dict[str, str]:
        entries = [entry.partition("=") for entry in self.columns or ()]
        if bad := ["".join(entry) for entry in entries if not all(entry)]:
            raise NormscopeError(f"--columns takes OURS=YOURS, as in --columns clean=prompt, not {bad[0]!r}.")
        return {ours.strip(): theirs for ours, _, theirs in entries}

    def input(self, files: list[Path]) -> "Input":
        """The input, still unread: the analysis reads only as many rows as it needs."""
        from interp.data.cells import spelled
        from interp.data.records import Input

        if not isinstance(options := spelled(self.chat_template_kwargs), dict):
            raise NormscopeError(f"--chat-template-kwargs takes a JSON object, not {self.chat_template_kwargs!r}.")
        return Input(files, self.mapping, self.table, chat_options=options, add_space=self.add_space)


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class TextFlags:
    text: _Files = None
    """A file, a folder or a quoted glob of text, token ids or chats. By default, a model-written sample."""
    column: str = "text"
    """The column of the file that holds the text."""
    split: Literal["line", "paragraph", "file"] | None = None
    """What one document of a text file is. By default a line of .txt, and a paragraph of .md."""
    assistant_only: Annotated[bool, Parameter(negative=())] = False
    """Score only the assistant's turns of each chat."""

    @property
    def source(self) -> str | None:
        return _name(self.text) if self.text else None

    def read(self, seed: int, shared: TableFlags | None = None) -> Any:
        from interp.data.texts import with_text_column

        if not self.text:
            if self.split or self.assistant_only:
                raise NormscopeError("--split and --assistant-only say how to read a file. Name one with --text.")
            return None
        given = (shared or TableFlags()).input(self.text)
        columns = with_text_column(given.columns, self.column)
        return replace(given, columns=columns, split=self.split, assistant_only=self.assistant_only)


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class PairFlags:
    pairs: _Files = None
    """A file, a folder or a quoted glob of prompts, with the columns clean, corrupt, answer and wrong as needed."""
    ioi: int | None = None
    """In place of a file, this many IOI pairs. The paper has 480."""
    greater_than: int | None = None
    """In place of a file, this many greater-than pairs."""
    induction: int | None = None
    """In place of a file, this many induction pairs."""

    @property
    def _tasks(self) -> dict[str, int]:
        return {name: n for name in _TASKS if (n := getattr(self, name)) is not None}

    @property
    def source(self) -> str | None:
        return _name(self.pairs) if self.pairs else next((f"{_TASKS[name]} prompts" for name in self._tasks), None)

    def read(self, seed: int, shared: TableFlags | None = None) -> Any:
        """Built-in pairs, or files that are still unread."""
        given = [f"--{name.replace('_', '-')}" for name in ["pairs"] * bool(self.pairs) + list(self._tasks)]
        if len(given) > 1:
            raise NormscopeError(f"Give {given[0]} or {given[1]}, not both.")
        if self.pairs:
            return (shared or TableFlags()).input(self.pairs)
        return next((getattr(interp, name)(n, seed) for name, n in self._tasks.items()), None)


#: The functions of `interp` that make a task, and each task's name.
_TASKS = {"ioi": "IOI", "greater_than": "greater-than", "induction": "induction"}
#: For each parameter that holds an analysis's input, the flags that stand for it.
INPUT_FLAGS: dict[str, Any] = {"texts": TextFlags, "pairs": PairFlags}
