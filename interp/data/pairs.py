"""Prompts with a right and a wrong answer, and optionally a corrupted prompt of the same length."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from interp.data import records, roles
from interp.data.batches import Tokenised, Unit
from interp.data.encoder import Encoder
from interp.errors import NormscopeError

#: Dicts, a DataFrame or a file's path.
Pairs = str | os.PathLike[str] | Iterable[Any]

_REQUIRED = ("clean", "answer", "wrong")


def read_pairs(source: str | os.PathLike[str] | Iterable[Any]) -> list[dict[str, Any]]:
    """Read prompts from a `.jsonl`, `.csv`, `.tsv` or `.parquet` file, a DataFrame or dicts.

    Each has `clean`, `answer` and `wrong`, and may have `corrupt`. Spaces are kept as typed, because
    " Mary" and "Mary" are different tokens.

    `roles` may name positions, as in {"IO": " Mary", "S2": [" John", 1], "END": -1}: text of the clean prompt,
    text and its occurrence counted from 0, or a token's position. In a CSV file, write it as JSON.

    Args:
        source: A file's path, a DataFrame or dicts.

    Returns:
        A dict for each pair, without the rows that are empty.

    Example:
        >>> interp.read_pairs([{"Clean": "John met", "Answer": " Mary", "Wrong": " John"}])
        [{'clean': 'John met', 'answer': ' Mary', 'wrong': ' John'}]
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        records.check_file(path, records.TABLE_SUFFIXES)
        name, rows = str(path), records.read_rows(path, _REQUIRED, exact_spaces=True)
    else:
        name, rows = "The input", records.number_rows([source] if isinstance(source, Mapping) else source, "pair")
    pairs = []
    for where, row in rows:
        cells = records.select(where, row, _REQUIRED, ["corrupt"])
        pair: dict[str, Any] = {key: cell for key, cell in cells.items() if cell}
        if pair and (missing := [key for key in _REQUIRED if key not in pair]):
            raise NormscopeError(f"{where}: {missing[0]!r} is empty.")
        if pair:
            named = roles.read_roles(where, next((row[key] for key in row if records.plain_name(key) == "roles"), None))
            pairs.append(pair | ({"roles": named} if named else {}))
    if not pairs:
        raise NormscopeError(f"{name} holds no pairs.")
    return pairs


@dataclass(frozen=True)
class Pair(Unit):
    """`tokens` is the clean prompt."""

    corrupt: Int[np.ndarray, " position"] | None
    answer: int
    wrong: int
    roles: dict[int, str] = field(default_factory=dict)  # By position.

    @property
    def differences(self) -> list[int]:
        """The positions at which the two prompts have different tokens."""
        return [] if self.corrupt is None else np.flatnonzero(self.tokens != self.corrupt).tolist()

    @property
    def changed(self) -> int:
        """How many tokens there are from the first difference to the end; 1 if there is no difference."""
        return len(self.tokens) - min(self.differences, default=len(self.tokens) - 1)


@dataclass(frozen=True)
class Prompts:
    pairs: Sequence[Mapping[str, Any]]
    max_tokens: int
    max_docs: int | None
    bos: bool
    noun = "pair"

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_docs": self.max_docs, "bos": self.bos}

    def tokenise(self, encoder: Encoder) -> Tokenised:
        units = [self._pair(number, pair, encoder) for number, pair in enumerate(self.pairs)]
        unspaced = [
            (number, pair[key])
            for number, pair in enumerate(self.pairs)
            for key in ("answer", "wrong")
            if pair[key][0].isalnum() and not pair["clean"][-1].isspace()
        ]
        notes = []
        if unspaced:
            number, word = unspaced[0]
            notes.append(
                f"Pair {number}: {word!r} has no leading space and is used as typed. A word that follows the prompt "
                f"is usually {' ' + word!r}, another token. Answers typed this way: {len(unspaced)}."
            )
            warnings.warn(notes[0], stacklevel=2)
        return Tokenised(units, {"pairs": len(units)}, notes)

    def _pair(self, number: int, pair: Mapping[str, Any], encoder: Encoder) -> Pair:
        where = f"Pair {number}"
        clean = self._prompt(where, pair["clean"], encoder)
        corrupt = self._prompt(where, pair["corrupt"], encoder) if "corrupt" in pair else []
        if corrupt and len(corrupt) != len(clean):
            raise NormscopeError(
                f"{where}: the prompts must have the same number of tokens.\n"
                f"  clean   ({len(clean)}): {encoder.pieces(clean)}\n"
                f"  corrupt ({len(corrupt)}): {encoder.pieces(corrupt)}"
            )
        answer, wrong = (_one_token(where, key, pair[key], encoder) for key in ("answer", "wrong"))
        if answer == wrong:
            raise NormscopeError(f"{where}: answer and wrong are the same token, {encoder.pieces([answer])}.")
        encoder.check([*clean, *corrupt, answer, wrong], where)
        digest = encoder.digest(clean, corrupt, [answer, wrong])
        corrupted = np.array(corrupt, np.int32) if corrupt else None
        named = roles.locate(where, pair.get("roles", {}), pair["clean"], clean, encoder)
        return Pair(number, digest, pair["clean"], np.array(clean, np.int32), corrupted, answer, wrong, named)

    def _prompt(self, where: str, text: str, encoder: Encoder) -> list[int]:
        limit = min(self.max_tokens, encoder.context)
        before, _ = encoder.frame(self.bos)
        ids = encoder.encode(text, limit)
        ids = ids if ids[:1] == before else before + ids
        if len(ids) > limit:
            raise NormscopeError(
                f"{where} is over the limit of {limit} tokens (max_tokens is {self.max_tokens}, the model's context "
                f"{encoder.context}). A prompt is never cut, since its last token is the one that answers."
            )
        return ids


def _one_token(where: str, key: str, text: str, encoder: Encoder) -> int:
    ids = encoder.encode(text, 20)
    if len(ids) != 1:
        raise NormscopeError(f"{where}: {key} {text[:80]!r} must be one token, but is {encoder.pieces(ids)}.")
    return ids[0]
