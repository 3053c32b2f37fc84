"""Tokenise a task's pairs, and check that each has what an analysis needs."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from interp.data import roles
from interp.data.batches import Identity, Tokenised, Unit, text_digest
from interp.data.cells import CHAT_OPTIONS
from interp.data.columns import how_to_map, suggest
from interp.data.encoder import Encoder
from interp.data.pair_rows import PAIR_COLUMNS, Pairs, lacks_space, read_pairs
from interp.data.partners import NO_PARTNER, align, words_of
from interp.data.problems import Problems
from interp.errors import NormscopeError

__all__ = ["Needs", "Pair", "Pairs", "Phrases", "Prompts", "read_pairs"]

#: A set of answers, each a sequence of one or more token ids. None is the start of another, so probabilities add.
Phrases = tuple[tuple[int, ...], ...]

_UNALIGNED = "Prompts of different lengths"
_TOO_LONG = "An answer that is too long"
_LAST_WORD = re.compile(r"\s?\S*\s*\Z")
_LONGEST_WORD = 64  # characters


@dataclass(frozen=True)
class Pair(Unit):
    """One prompt of a task. `tokens` is the clean prompt; `answers` and `wrongs` are empty if they were not given."""

    corrupt: Int[np.ndarray, " position"] | None
    answers: Phrases
    wrongs: Phrases
    roles: dict[int, str] = field(default_factory=dict)  # By position.
    encoder: Encoder | None = field(default=None, repr=False, compare=False)  # To show tokens in an error.
    corrupt_text: str | None = None

    @property
    def run_lengths(self) -> tuple[int, ...]:
        """The clean and the corrupt prompt, alone and then with all but the last token of the longest answer."""
        prompts = len(self.tokens), len(self.tokens if self.corrupt is None else self.corrupt)
        more = max(map(len, self.answers + self.wrongs), default=1) - 1
        return *prompts, *(length + more for length in prompts)

    @cached_property
    def identity(self) -> Identity:
        text, _, rest = super().identity
        corrupt = None if self.corrupt_text is None else text_digest(self.corrupt_text)
        return Identity(text, corrupt, text_digest(f"{rest} {sorted(self.roles.items())}"))

    @property
    def answer(self) -> int:
        """The answer's token id. Refused unless the answer is exactly one token."""
        return self._one_token("answer", self.answers)

    @property
    def wrong(self) -> int:
        """The wrong answer's token id. Refused unless it is exactly one token."""
        return self._one_token("wrong", self.wrongs)

    def _one_token(self, name: str, phrases: Phrases) -> int:
        if len(phrases) == len(phrases[0] if phrases else [None]) == 1:
            return phrases[0][0]
        shown = [self.encoder.pieces(ids) if self.encoder else list(ids) for ids in phrases[:3]]
        found = "missing" if not phrases else shown[0] if len(phrases) == 1 else f"a set of {len(phrases)}: {shown}"
        raise NormscopeError(f"Pair {self.number}: {name} must be one token here, but is {found}.")

    @cached_property
    def partners(self) -> Int[np.ndarray, " position"]:
        """Each clean token's position in the corrupt prompt, or NO_PARTNER. Equally long prompts align one to one."""
        if self.corrupt is None or len(self.corrupt) == len(self.tokens):
            return np.arange(len(self.tokens))
        assert self.encoder is not None
        return _align(f"Pair {self.number}", self.tokens.tolist(), self.corrupt.tolist(), self.encoder)

    @property
    def partner_tokens(self) -> Int[np.ndarray, " position"]:
        """The corrupt token that stands for each clean one, or NO_PARTNER."""
        other = self.tokens if self.corrupt is None else self.corrupt
        return np.where(self.partners == NO_PARTNER, NO_PARTNER, other[self.partners])

    @cached_property
    def swapped(self) -> "Pair":
        """The pair with its corrupt prompt as the clean one, and so without the roles."""
        assert self.corrupt is not None
        return replace(self, tokens=self.corrupt, corrupt=self.tokens, roles={})

    @property
    def differences(self) -> list[int]:
        """The clean prompt's positions whose partner is another token, or is missing."""
        return np.flatnonzero(self.tokens != self.partner_tokens).tolist()

    @property
    def changed(self) -> int:
        """How many tokens there are from the first that differs or has moved to the end; 1 if there is none."""
        moved = np.flatnonzero(self.partners != np.arange(len(self.tokens))).tolist()
        return len(self.tokens) - min(self.differences + moved, default=len(self.tokens) - 1)


def _both(clean: list[int], corrupt: list[int], encoder: Encoder) -> str:
    return f"\n  clean   ({len(clean)}): {encoder.pieces(clean)}\n  corrupt ({len(corrupt)}): {encoder.pieces(corrupt)}"


def _align(where: str, clean: list[int], corrupt: list[int], encoder: Encoder) -> Int[np.ndarray, " position"]:
    partners = align(*(words_of(ids, encoder.pieces(ids)) for ids in (clean, corrupt)))
    if partners is None:
        raise NormscopeError(
            f"{where}: the prompts differ in length, and a word that they share could have either of two partners. "
            f"Reword one, or make them equally long.{_both(clean, corrupt, encoder)}"
        )
    return partners


@dataclass(frozen=True)
class Needs:
    """What a method needs of every pair. The limits on answers apply only to the answers that it needs."""

    method: str = "this analysis"  # Its name in an error.
    corrupt: bool = False  # A corrupt prompt, as long as the clean one.
    any_length: bool = False  # Or of another length, if the two can be aligned.
    answer: bool = False
    wrong: bool = False
    single_tokens: bool = False  # No phrases.
    single_answers: bool = False  # No sets.
    aligned: bool = False  # A corrupt prompt is optional, but must be as long as the clean one.


ONE_TOKEN_EACH = Needs(answer=True, wrong=True, single_tokens=True, single_answers=True, aligned=True)


@dataclass(frozen=True)
class Prompts:
    """Pairs as `read_pairs` gives them, ready to be tokenised for each checkpoint."""

    pairs: Sequence[Mapping[str, Any]]
    max_tokens: int
    max_docs: int | None
    bos: bool
    needs: Needs = field(default=ONE_TOKEN_EACH, kw_only=True)
    noun = "pair"

    def needing(self, method: str, **needs: bool) -> Self:
        """The same prompts, for a method that needs only what `needs` turns on. See `Needs`."""
        return replace(self, needs=Needs(method, **needs))

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_docs": self.max_docs, "bos": self.bos}

    def tokenise(self, encoder: Encoder) -> Tokenised:
        tokeniser = PairTokeniser(self, encoder)
        units = [tokeniser.pair(number, pair) for number, pair in enumerate(self.pairs)]
        unaligned = any(units) and _UNALIGNED in tokeniser.problems.counts
        tokeniser.problems.refuse("interp.usable_pairs(pairs, model) leaves out pairs of unequal length." * unaligned)
        notes = []
        for kind, count in tokeniser.doubts.counts.items():
            warnings.warn(f"{tokeniser.doubts.examples[kind][0]} {kind}: {count}.", stacklevel=2)
            notes.append(f"{kind}, which are used as typed: {count}.")  # Notes are shared, so they quote no text.
        record = {"pairs": len(units)} | encoder.bos_record(self.bos)
        return Tokenised([unit for unit in units if unit], record, notes)


class PairTokeniser:
    """Tokenises pairs for one checkpoint, and collects their problems and the doubts that deserve a warning."""

    def __init__(self, prompts: Prompts, encoder: Encoder) -> None:
        self.prompts, self.needs, self.encoder = prompts, prompts.needs, encoder
        self.problems, self.doubts = Problems("pair"), Problems("pair")
        self.continuation = cache(lambda before, text: tuple(encoder.continuation(before, text)))
        self.merges = cache(encoder.merges)

    def pair(self, number: int, row: Mapping[str, Any]) -> Pair | None:
        """The tokenised pair, or None if it has a problem."""
        where, encoder, earlier = f"Pair {number}", self.encoder, self.problems.counts.total()
        self._require_columns(where, row)
        text, clean = self._prompt(where, row, "clean")
        corrupt_text, corrupt = self._prompt(where, row, "corrupt") if "corrupt" in row else (None, [])
        if not clean:
            return None
        if corrupt and len(corrupt) != len(clean) and (self.needs.corrupt or self.needs.aligned):
            self._check_lengths(where, clean, corrupt)
        last_word = re.findall(_LAST_WORD, text[-_LONGEST_WORD:])[0]
        answers, wrongs = (self._phrases(where, name, row, last_word) for name in ("answer", "wrong"))
        longest = max(len(clean), len(corrupt)) + max(map(len, answers + wrongs), default=0)
        if self.needs.answer and longest - 1 > encoder.context:  # The answer's last token is predicted, and not read.
            message = f"{where} and its answer do not fit in the context of {encoder.context} tokens."
            self.problems.add(_TOO_LONG, message)
        if len(answers + wrongs) > 2 and last_word[-1:].isdigit():
            self._check_numbers(where, row, last_word)
        if shared := sorted(set(answers) & set(wrongs)):
            message = f"{where}: answer and wrong are the same token{'s' * (len(shared[0]) > 1)}"
            self.problems.add("An answer that is also wrong", f"{message}, {encoder.pieces(shared[0])}.")
        if isinstance(row["clean"], str) and text.endswith(" "):
            self.doubts.add(
                "Prompts that end in a space",
                f"{where} ends in a space and is used as typed. A space usually belongs to the word after it: "
                f"end the prompt as {text.rstrip(' ')[-60:]!r}, and start the answer with the space.",
            )
        named = {}
        with self.problems.noting("A role that cannot be placed"):
            is_ids = isinstance(row["clean"][0], int)
            named = roles.role_positions(where, row.get("roles", {}), None if is_ids else text, clean, encoder)
        if self.problems.counts.total() > earlier:
            return None
        return Pair(
            number,
            self._digest(clean, corrupt, answers, wrongs),
            text,
            np.array(clean, np.int32),
            np.array(corrupt, np.int32) if corrupt else None,
            answers,
            wrongs,
            named,
            encoder,
            corrupt_text,
            group=row.get("group"),
            extras={name: cell for name, cell in row.items() if name not in PAIR_COLUMNS},
        )

    def _check_lengths(self, where: str, clean: list[int], corrupt: list[int]) -> None:
        if not self.needs.any_length:
            both = _both(clean, corrupt, self.encoder)
            self.problems.add(_UNALIGNED, f"{where}: the prompts must have the same number of tokens.{both}")
            return
        with self.problems.noting(_UNALIGNED):
            _align(where, clean, corrupt, self.encoder)

    def _digest(self, clean: list[int], corrupt: list[int], answers: Phrases, wrongs: Phrases) -> str:
        if [len(ids) for ids in answers] == [len(ids) for ids in wrongs] == [1]:  # As saved results hash them.
            return self.encoder.digest(clean, corrupt, answers[0] + wrongs[0])
        return self.encoder.digest(clean, corrupt, [], *sorted(answers), [], *sorted(wrongs))

    def _require_columns(self, where: str, row: Mapping[str, Any]) -> None:
        for name, noun in (("corrupt", "'corrupt' prompt"), ("answer", "'answer'"), ("wrong", "'wrong' answer")):
            if getattr(self.needs, name) and name not in row and f"{name}_id" not in row:
                mapping = suggest([name, f"{name}_id"], row)
                hint = f" If it has another name, give interp.read_pairs {how_to_map(mapping)}." if mapping else ""
                self.problems.add(f"No {noun}", f"{where} has no {noun}, which {self.needs.method} needs.{hint}")

    def _prompt(self, where: str, row: Mapping[str, Any], name: str) -> tuple[str, list[int]]:
        """A prompt's text and tokens. It has no tokens if it has a problem."""
        encoder, content = self.encoder, row[name]
        limit = min(self.prompts.max_tokens, encoder.context)
        with self.problems.noting("A prompt that the model cannot read"):
            text, ids = encoder.read(where, content, limit, row.get(CHAT_OPTIONS, {}), reply=True)
            before, _ = encoder.frame(self.prompts.bos, content)
            ids = ids if ids[:1] == before else before + ids
            if not ids:
                raise NormscopeError(f"{where} gives no tokens with this tokenizer: {text[:40]!r}.")
            if len(ids) <= limit:
                encoder.check(ids, where)
                return text, ids
            self.problems.add(
                "A prompt that is too long",
                f"{where} is over the limit of {limit} tokens (max_tokens is {self.prompts.max_tokens}, the model's "
                f"context {encoder.context}). A prompt is never cut, since its last token is the one that answers.",
            )
            return text, []
        return "", []

    def _phrases(self, where: str, name: str, row: Mapping[str, Any], last_word: str) -> Phrases:
        """The tokens of the answers under `name`, where they follow a prompt that ends in `last_word`."""
        given = row.get(name, row.get(f"{name}_id", []))
        answers = given if isinstance(given, list) else [given]
        found = {(x,) if isinstance(x, int) else self.continuation(last_word, x): x for x in answers}
        if any(len(ids) > self.encoder.context for ids in found):
            self.problems.add(_TOO_LONG, f"{where}: {name} is longer than the model's context.")
            return ()
        # A phrase that starts with another adds nothing to "any of these", and would be counted twice.
        phrases = tuple(ids for ids in found if not any(ids[:end] in found for end in range(1, len(ids))))
        with self.problems.noting("An answer that the model cannot read"):
            if () in found:
                raise NormscopeError(f"{where}: {name} {found[()]!r} gives no tokens with this tokenizer.")
            self.encoder.check([token for ids in phrases for token in ids], f"{where}: {name}")
            if getattr(self.needs, name):
                self._check_form(where, name, {ids: found[ids] for ids in phrases})
            if unspaced := [x for x in answers if isinstance(x, str) and lacks_space(last_word, x)]:
                self._doubt_space(where, name, unspaced[0], answers)
            return phrases
        return ()

    def _check_numbers(self, where: str, row: Mapping[str, Any], start: str) -> None:
        """Sets that go on with a number, most of which the tokenizer would not cut where the prompt ends."""
        ends = [x for name in ("answer", "wrong") for x in np.ravel(row.get(name, [])).tolist() if x[0].isdigit()]
        if 2 * len(merged := [x for x in ends if self.merges(start, x)]) > len(ends):
            pieces = self.encoder.pieces(self.encoder.encode(start + merged[0]))
            message = f"{where}: this tokenizer writes {start + merged[0]!r} as {pieces}, so the model never sees"
            self.problems.add("A number that is cut inside a token", f"{message} {merged[0]!r} after {start!r}.")

    def _check_form(self, where: str, name: str, phrases: Mapping[tuple[int, ...], str | int]) -> None:
        method = self.needs.method
        if self.needs.single_answers and len(phrases) > 1:
            message = f"{where}: {name} is a set of {len(phrases)}, but {method} takes one answer."
            self.problems.add(f"A set under {name!r}", message)
        if self.needs.single_tokens and (ids := next((ids for ids in phrases if len(ids) > 1), None)):
            message = f"{where}: {name} {phrases[ids]!r:.80} must be one token, but is {self.encoder.pieces(ids[:20])}"
            self.problems.add(f"More than one token under {name!r}", f"{message}, which {method} cannot score.")

    def _doubt_space(self, where: str, name: str, word: str, answers: Sequence[object]) -> None:
        if f" {word}" not in answers:  # A set may hold both spellings on purpose.
            as_id = f" If it is a token id, put it under '{name}_id'." * word.isdecimal()
            self.doubts.add(
                "Answers with no leading space",
                f"{where}: {word!r:.80} has no leading space and is used as typed. A word that follows the prompt "
                f"is usually {' ' + word!r:.80}, another token. "
                f"interp.read_pairs adds the space with add_space=True (--add-space).{as_id}",
            )
