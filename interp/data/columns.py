"""Match a table's column names to ours: in any letter case, or through the user's `columns=` mapping."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from interp.errors import NormscopeError

#: What other tools call our columns. Used only to suggest a mapping in an error, never to guess one.
_OTHER_NAMES = {
    "clean": ("prompt", "clean_prompt", "clean_text", "text", "sentence", "prefix", "input", "question", "context"),
    "corrupt": ("corrupted", "corrupt_prompt", "corrupted_prompt", "corrupted_hard", "counterfactual", "patch_prefix"),
    "answer": ("answers", "correct", "correct_answer", "clean_answer", "target", "target_true", "completion", "label"),
    "wrong": ("wrong_answers", "wrong_answer", "incorrect", "incorrect_answer", "patch_answer", "target_new", "foil"),
    "answer_id": ("correct_idx", "correct_id", "answer_idx", "answer_ids", "clean_answer_idx", "target_id"),
    "wrong_id": ("incorrect_idx", "incorrect_id", "wrong_idx", "wrong_ids", "corrupted_answer_idx"),
    "text": ("content", "body", "document", "sentence", "prompt", "passage", "article", "story"),
    "messages": ("conversation", "conversations", "chat"),
}


def plain_name(name: object) -> str:
    """A column's name as it is compared: `Answer ID` is `answer_id`."""
    return "_".join(str(name).casefold().split())


def refuse_repeats(where: str, names: Iterable[object]) -> None:
    """Two columns with one name would leave only one of them in a row."""
    counts = Counter(str(name).strip() for name in names)
    if repeated := [name for name, count in counts.items() if name and count > 1]:
        raise NormscopeError(f"{where}: more than one column is called {repeated[0]!r}. Rename or delete one.")


def suggest(ours: Iterable[str], found: Iterable[object]) -> dict[str, str]:
    """For each of our columns that a table lacks, the column that probably holds it."""
    spelled = {plain_name(name): str(name).strip() for name in found}
    guesses = {
        name: next((spelled[other] for other in _OTHER_NAMES.get(name, ()) if other in spelled), "") for name in ours
    }
    return {name: guess for name, guess in guesses.items() if guess and name not in spelled}


def how_to_map(mapping: Mapping[str, str]) -> str:
    flags = " ".join("--columns " + shlex.quote(f"{ours}={theirs}") for ours, theirs in mapping.items())
    return f"columns={dict(mapping)} (on the command line, {flags})"


@dataclass(frozen=True)
class KnownColumns:
    """The columns that a reader understands, of which a table must have at least one of `main`."""

    known: Sequence[str]
    main: Sequence[str]
    mapping: Mapping[str, str]  # ours: theirs
    reader: str = ""  # The public function that takes `columns=`.

    def __post_init__(self) -> None:
        if not isinstance(self.mapping, Mapping) or not all(isinstance(x, str) for x in self.mapping.values()):
            raise NormscopeError(f"columns must map our names to yours, as in {{{self.main[0]!r}: 'prompt'}}.")
        if unknown := [name for name in self.mapping if name not in self.known]:
            swapped = " Ours is the key and yours the value." * (self.mapping[unknown[0]] in self.known)
            raise NormscopeError(f"columns: {unknown[0]!r} is not one of {', '.join(self.known)}.{swapped}")

    @cached_property
    def wanted(self) -> list[str]:
        """The table's names for the main columns. A mapped one is the only one that will do."""
        return [self.mapping[name] for name in self.main if name in self.mapping] or list(self.main)

    def is_header(self, names: Iterable[object]) -> bool:
        """Whether the names include a main column, or the object that a dotted one is a field of."""
        wanted = {part for name in map(plain_name, self.wanted) for part in (name, name.partition(".")[0])}
        return not wanted.isdisjoint(map(plain_name, names))

    @cached_property
    def _theirs(self) -> dict[str, str]:
        """The table's name, in plain spelling, for each of our columns that may be read."""
        taken = set(map(plain_name, self.mapping.values())) | (set(self.main) - set(self.wanted))
        own = {name: plain_name(name) for name in self.known if name not in taken}
        return own | {ours: plain_name(theirs) for ours, theirs in self.mapping.items()}

    def missing(self, where: str, found: Iterable[object], name: str | None = None) -> NormscopeError:
        """The error for a table without the column `name`, by default the main one."""
        found = [column for column in islice(found, 30) if str(column).strip()]
        listed = ", ".join(repr(str(column)[:40]) for column in found) or "none"
        message = f"{where}: no column called {name or self.wanted[0]!r}. Columns found: {listed}."
        if self.reader and not name and self.wanted[0] in self.known:
            mapping = suggest(self.known, found) | dict(self.mapping)
            mapping = ({self.main[0]: "NAME"} if mapping.keys().isdisjoint(self.main) else {}) | mapping
            message += f" Give {self.reader} your names, as in {how_to_map(mapping)}."
        return NormscopeError(message)

    def split(self, where: str, row: object) -> tuple[dict[str, Any], dict[Any, Any]]:
        """A row's cells under our names, and its other cells. `outer.inner` names a field of a nested object."""
        if not isinstance(row, Mapping):
            raise NormscopeError(f"{where}: expected an object with {self.wanted[0]!r}, not {type(row).__name__}.")
        flat = _opened(row, {plain_name(name) for name in self.mapping.values()})
        keys: dict[str, list[Any]] = {}
        for key in flat:
            keys.setdefault(plain_name(key), []).append(key)
        if repeated := [name for name in self._theirs.values() if len(keys.get(name, ())) > 1]:
            raise NormscopeError(f"{where}: more than one column could be {repeated[0]!r}: {keys[repeated[0]]}.")
        found = {ours: keys[name][0] for ours, name in self._theirs.items() if name in keys}
        if found.keys().isdisjoint(self.main):
            raise self.missing(where, flat)
        used = {key for ours, key in found.items() if ours != "group"}  # A group's column is also one to split by.
        others = {key: flat[key] for key in flat if key not in used and plain_name(key) not in self.known}
        return {ours: flat[key] for ours, key in found.items()}, others


@dataclass
class MappingCheck:
    """Refuses a name in `columns=` that no row has. It is probably misspelt, and its column would be lost."""

    columns: KnownColumns
    seen: set[str] = field(default_factory=set)
    first: tuple[str, list[Any]] | None = None  # Where the first row is, and its names.

    def see(self, where: str, ours: Iterable[str], row: Iterable[Any]) -> None:
        self.first = self.first or (where, list(row))
        self.seen.update(ours)

    def finish(self) -> None:
        absent = [theirs for ours, theirs in self.columns.mapping.items() if ours not in self.seen]
        if absent and self.first:
            raise self.columns.missing(*self.first, absent[0])


def _opened(row: Mapping[Any, Any], paths: set[str], outer: str = "") -> dict[Any, Any]:
    """The row, with each nested object that a dotted path reaches into replaced by its fields."""
    flat: dict[Any, Any] = {}
    for key, cell in row.items():
        name = f"{outer}{key}" if outer else key
        if isinstance(cell, Mapping) and any(path.startswith(f"{plain_name(name)}.") for path in paths):
            flat |= _opened(cell, paths, f"{name}.")
        else:
            flat[name] = cell
    return flat
