"""Documents as sequences: one each, or packed into full rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from interp.data import segments
from interp.data.batches import PREVIEW, Tokenised, Unit
from interp.data.cells import Content, is_chat
from interp.data.encoder import Encoder
from interp.data.problems import Problems
from interp.data.texts import Document
from interp.errors import NormscopeError
from interp.progress import progress_bar

MAX_PACKED_CHARACTERS = 5_000_000  # in one document
SAMPLE_NOTE = "The text is the model-written sample that ships with normscope, not a corpus of real text."


def join(documents: Iterable[tuple[int, Content]], encoder: Encoder) -> Int[np.ndarray, " token"]:
    """One stream of tokens, with an end-of-text token after each document."""
    parts = []
    for number, content in documents:
        if isinstance(content, str) and len(content) > MAX_PACKED_CHARACTERS:
            raise NormscopeError(
                f"Document {number} has {len(content):,} characters. Packing reads documents whole, "
                f"and its limit is {MAX_PACKED_CHARACTERS:,}. Split the document."
            )
        ids = [*encoder.read(f"Document {number}", content, None)[1], encoder.separator]
        encoder.check(ids, f"Document {number}")
        parts.append(np.array(ids, np.int32))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Corpus:
    """Documents by their numbers, ready to be tokenised for each checkpoint."""

    documents: Mapping[int, Document | str]
    max_tokens: int
    max_docs: int | None
    pack: bool
    bos: bool | None  # None leaves it to the model.
    is_sample: bool = False  # Whether this is the text that ships with the package.

    @property
    def noun(self) -> str:
        return "row" if self.pack else "document"

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_docs": self.max_docs, "pack": self.pack, "bos": bool(self.bos)}

    def _each(self) -> Iterator[tuple[int, Document]]:
        for number, given in progress_bar("Tokenising", self.documents.items(), unit=" documents"):
            yield number, Document(given) if isinstance(given, str) else given

    def tokenise(self, encoder: Encoder) -> Tokenised:
        length = min(self.max_tokens, encoder.context)
        if length <= sum(map(len, encoder.frame(self.bos))):
            raise NormscopeError(f"max_tokens={self.max_tokens} leaves no room for text beside the special tokens.")
        record: dict[str, Any] = {"max_tokens": length, "documents": len(self.documents), "documents_cut": 0}
        record |= {"source": "sample"} if self.is_sample else {}
        origin = [SAMPLE_NOTE] * self.is_sample
        contents = [""] if self.pack else [x if isinstance(x, str) else x.content for x in self.documents.values()]
        if self.bos is None and encoder.causal and any(encoder.frame(None, content)[0] for content in contents):
            record["bos"] = True
            origin.append("The text was given a BOS token, because this model is trained with one.")
        elif self.bos and encoder.causal and encoder.bos == "none":
            record["bos"] = False
            origin.append("This tokenizer has no BOS token, so none was put first.")
        limit = f"{length} tokens" + (", the model's context" if length < self.max_tokens else "")
        if self.pack:
            units, left = self._packed(encoder, length)
            note = f"Text was packed into rows of {limit}; {left} tokens were left over."
            return Tokenised(units, record | {"tokens_left_over": left}, [note, *origin])

        units, problems, counts = [], Problems("document"), Counter[str]()
        for number, document in self._each():
            with problems.noting("Documents that the model cannot read"):
                unit, cut = self._sequence(number, document, encoder, length)
                units.append(unit)
                counts["cut"] += cut
                if unit.scored is not None:
                    counts["masked"] += 1
                    counts["unscored"] += not unit.scored.any()
        problems.refuse()
        if counts["unscored"] == len(units):
            raise NormscopeError(f"assistant_only leaves nothing to score: no assistant speaks within {limit}.")
        notes = {
            "cut": f"{counts['cut']} of {len(units)} documents were cut at {limit}.",
            "masked": "Predictions are scored only in the assistant's turns. Activations are read at every token.",
            "unscored": f"{counts['unscored']} of {len(units)} documents have no assistant's turn within {limit}.",
        }
        applying = [note for kind, note in notes.items() if counts[kind]]
        return Tokenised(units, record | {"documents_cut": counts["cut"]}, applying + origin)

    def _sequence(self, number: int, document: Document, encoder: Encoder, length: int) -> tuple[Unit, bool]:
        """A document as one sequence of at most `length` tokens, and whether it was cut."""
        where, scored = f"Document {number}", None
        if sentences := segments.sentence_pair(where, document, encoder):
            text = f" {encoder.tokenizer.sep_token} ".join(sentences)
            ids, cut = segments.encode_pair(*sentences, encoder, length)
        else:
            before, after = encoder.frame(self.bos, document.content)
            text, ids = encoder.read(where, document.content, length + 1, document.chat_options)
            ids = ids[1:] if before and ids[:1] == before else ids
            ids = ids[:-1] if after and ids[-1:] == after else ids
            room = length - len(before) - len(after)
            ids, cut = [*before, *ids[:room], *after], len(ids) > room
        if not ids:
            raise NormscopeError(f"{where} gives no tokens with this tokenizer: {text[:40]!r}.")
        encoder.check(ids, where)
        digest = encoder.digest(ids)
        if document.assistant_only:
            scored = segments.assistant_tokens(where, document, encoder)[: len(ids)]
            digest = encoder.digest(ids, np.where(scored, ids, 0).tolist())  # Never paired with the whole chat.
        own: dict[str, Any] = {"whole_text": text, "scored": scored, "token_types": segments.token_types(ids, encoder)}
        tokens = np.array(ids, np.int32)
        return Unit(number, digest, text[:PREVIEW], tokens, group=document.group, extras=document.extras, **own), cut

    def _packed(self, encoder: Encoder, length: int) -> tuple[list[Unit], int]:
        """Full rows of `length` tokens, and how many tokens were left over."""

        def content(number: int, document: Document) -> tuple[int, Content]:
            if document.text_pair or document.assistant_only:
                kind = "a sentence pair" if document.text_pair else "scored only in the assistant's turns"
                raise NormscopeError(f"Document {number} is {kind}, and so cannot be packed. Leave out pack=True.")
            given = document.content
            return number, encoder.chat(given, document.chat_options) if is_chat(given) else given

        stream = join((content(*numbered) for numbered in self._each()), encoder)
        (before, after), units, start = encoder.frame(self.bos), list[Unit](), 0
        room = length - len(before) - len(after)
        while True:
            while start < len(stream) and [stream[start]] == before:  # The row's own BOS stands for it.
                start += 1
            if start + room > len(stream):
                break
            row = stream[start : start + room].tolist()
            ids, text = [*before, *row, *after], encoder.tokenizer.decode(row[:50])[:PREVIEW]
            whole = encoder.tokenizer.decode(row)
            units.append(Unit(len(units), encoder.digest(ids), text, np.array(ids, np.int32), whole_text=whole))
            start += room
        if not units:
            raise NormscopeError(
                f"pack=True makes full rows of {length} tokens, but the text has only {len(stream)}. "
                "Lower max_tokens, or add text."
            )
        encoder.check([*before, *after], "Row 0")
        return units, len(stream) - start
