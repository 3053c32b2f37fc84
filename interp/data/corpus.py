"""Documents as sequences: one each, or packed into full rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from interp.data.batches import PREVIEW, Tokenised, Unit
from interp.data.encoder import Encoder
from interp.errors import NormscopeError

MAX_PACKED_CHARACTERS = 5_000_000  # in one document


def join(documents: Iterable[tuple[int, str]], encoder: Encoder) -> Int[np.ndarray, " token"]:
    """One stream of tokens, with an end-of-text token after each document."""
    parts = []
    for number, text in documents:
        if len(text) > MAX_PACKED_CHARACTERS:
            raise NormscopeError(
                f"Document {number} has {len(text):,} characters. Packing reads documents whole, "
                f"and its limit is {MAX_PACKED_CHARACTERS:,}. Split the document."
            )
        ids = [*encoder.encode(text), encoder.separator]
        encoder.check(ids, f"Document {number}")
        parts.append(np.array(ids, np.int32))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Corpus:
    documents: Mapping[int, str]
    max_tokens: int
    max_docs: int | None
    pack: bool
    bos: bool

    @property
    def noun(self) -> str:
        return "row" if self.pack else "document"

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_docs": self.max_docs, "pack": self.pack, "bos": self.bos}

    def tokenise(self, encoder: Encoder) -> Tokenised:
        length = min(self.max_tokens, encoder.context)
        before, after = encoder.frame(self.bos)
        room = length - len(before) - len(after)
        if room < 1:
            raise NormscopeError(f"max_tokens={self.max_tokens} leaves no room for text beside the special tokens.")
        record, notes = {"max_tokens": length, "documents": len(self.documents), "documents_cut": 0}, []
        limit = f"{length} tokens" + (", the model's context" if length < self.max_tokens else "")

        def unit(number: int, text: str, ids: list[int]) -> Unit:
            ids = [*before, *ids, *after]
            encoder.check(ids, f"{self.noun.capitalize()} {number}")
            return Unit(number, encoder.digest(ids), text[:PREVIEW], np.array(ids, np.int32))

        if self.pack:
            stream = join(self.documents.items(), encoder)
            if len(stream) < room:
                raise NormscopeError(
                    f"pack=True makes full rows of {length} tokens, but the text has only {len(stream)}. "
                    "Lower max_tokens, or add text."
                )
            record["tokens_left_over"] = left = len(stream) % room
            rows = stream[: len(stream) - left].reshape(-1, room).tolist()
            units = [unit(number, encoder.tokenizer.decode(row[:50]), row) for number, row in enumerate(rows)]
            return Tokenised(units, record, [f"Text was packed into rows of {limit}; {left} tokens were left over."])

        units = []
        for number, text in self.documents.items():
            ids = encoder.encode(text, room + 1)
            ids = ids[1:] if before and ids[:1] == before else ids
            record["documents_cut"] += len(ids) > room
            if not (ids or before):
                raise NormscopeError(f"Document {number} gives no tokens with this tokenizer: {text[:40]!r}.")
            units.append(unit(number, text, ids[:room]))
        if record["documents_cut"]:
            notes.append(f"{record['documents_cut']} of {len(units)} documents were cut at {limit}.")
        return Tokenised(units, record, notes)
