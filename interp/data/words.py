"""The words that a sequence of tokens spells, and the kinds of token pair that follow from them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from interp.data.encoder import Encoder

#: A phrase, or two words that may stand anywhere in a document.
Entry = str | tuple[str, str]
PairMask = Bool[np.ndarray, "query key"]

BUILT_IN = ("same word", "same token", "numbers")

_WORD = re.compile(r"[\w\u0300-\u036f]+|\S")
_BROKEN = "\ufffd"  # What a tokenizer decodes part of a character to.


@dataclass(frozen=True)
class Word:
    text: str  # Case-folded. A punctuation mark is a word of its own.
    positions: list[int]


class Speller:
    """Finds the words in a sequence by decoding its tokens, which works for packed rows and token ids too."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.special = encoder, set(encoder.tokenizer.all_special_ids)
        self._anchor = encoder.encode("a")
        self._spelled: dict[tuple[int, ...], str] = {}

    def _decode(self, ids: Sequence[int]) -> str:
        return self.encoder.tokenizer.decode([*self._anchor, *ids], clean_up_tokenization_spaces=False)

    def spell(self, *ids: int) -> str:
        """Tokens as they read after a word: only then does every tokenizer show whether they start a new one."""
        if ids not in self._spelled:
            self._spelled[ids] = " " if ids[0] in self.special else self._decode(ids)[len(self._decode([])) :]
        return self._spelled[ids]

    def words(self, ids: Sequence[int]) -> list[Word]:
        text, owners, start = "", [], 0
        while start < len(ids):
            # A character has at most four bytes, and each may be a token.
            ends = range(start + 1, min(start + 4, len(ids)) + 1)
            end = next((end for end in ends if not self.spell(*ids[start:end]).endswith(_BROKEN)), start + 1)
            piece = self.spell(*ids[start:end])
            text += piece
            owners += [range(start, end)] * len(piece)
            start = end
        return [
            Word(found[0].casefold(), sorted({at for span in owners[found.start() : found.end()] for at in span}))
            for found in _WORD.finditer(text)
        ]


class Categories:
    """Sorts pairs of positions into categories, which may overlap. `names` is in order of precedence."""

    def __init__(self, encoder: Encoder, own: Mapping[str, Sequence[Entry]]) -> None:
        self.speller = Speller(encoder)
        self.names = [BUILT_IN[0], *own, *BUILT_IN[1:]]
        self._phrases = {name: {self._read(e) for e in entries if isinstance(e, str)} for name, entries in own.items()}
        self._couples = {
            name: {(self._read(e[0]), self._read(e[1])) for e in entries if not isinstance(e, str)}
            for name, entries in own.items()
        }
        self._wanted = set().union(*self._phrases.values(), *(c for cs in self._couples.values() for c in cs)) - {()}
        self._sizes = sorted({len(phrase) for phrase in self._wanted})

    def _read(self, phrase: str) -> tuple[str, ...]:
        """A phrase's words after a trip through the tokenizer, which may drop accents as it does in the text."""
        ids = self.speller.encoder.encode(phrase)
        return () if self.speller.special.intersection(ids) else tuple(word.text for word in self.speller.words(ids))

    def __call__(self, ids: Sequence[int]) -> dict[str, PairMask]:
        words, tokens = self.speller.words(ids), np.array(ids)
        masks = {name: np.zeros((len(ids), len(ids)), bool) for name in self.names}
        for word in words:
            if len(word.positions) > 1 and (len(word.text) > 1 or word.text.isalnum()):
                masks["same word"][np.ix_(word.positions, word.positions)] = True
        masks["same token"] = tokens[:, None] == tokens
        digits = np.array([self.speller.spell(token).strip().isdecimal() for token in ids])
        masks["numbers"] = digits[:, None] & digits

        places = defaultdict(list)
        for size in self._sizes:
            for start in range(len(words) - size + 1):
                span = words[start : start + size]
                if (phrase := tuple(word.text for word in span)) in self._wanted:
                    places[phrase].append([at for word in span for at in word.positions])
        for name, phrases in self._phrases.items():
            links = [(span, span) for phrase in phrases.intersection(places) for span in places[phrase]]
            for a, b in self._couples[name]:
                links += [(here, there) for here in places.get(a, ()) for there in places.get(b, ())]
            for here, there in links:
                masks[name][np.ix_(here, there)] = masks[name][np.ix_(there, here)] = True
            masks[name] &= ~masks["same word"]
        return masks
