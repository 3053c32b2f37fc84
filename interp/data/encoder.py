"""Tokenisation with an explicit policy on special tokens, whatever the tokenizer's own defaults are."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Literal, cast

from jinja2 import TemplateError

from interp.data.cells import Content, Messages, is_chat
from interp.errors import NormscopeError

_CHARACTERS_PER_TOKEN = 16  # A first guess at how much of a long document to tokenise.
_MARGIN = 32  # Cutting a text can change its last few tokens.
_PLAIN_BOS = re.compile(r"\W*(s|bos|endoftext|startoftext|begin.of.(text|sentence))\W*", re.IGNORECASE)
_END_OF_TEXT = re.compile(r"</s>|<\W*(eos|end.?of.?(text|sentence))\W*>", re.IGNORECASE)
_CHAT_MARKER = re.compile(r"<\W*(im_end|eo[tm]_id|end_of_turn|end)\W*>")
#: Goes before a chat template, to stop its clock at the date that Llama 3's template prints where it has none.
_DATE = "".join(f"|replace('%{x}', '{date(2024, 7, 26):%{x}}')" for x in "aAbBcdeFHIjmMpSxXyY")
_STOPPED_CLOCK = "{% macro strftime_now(form) %}{{ form|replace('%-', '%')" + _DATE + " }}{% endmacro %}{{ '' }}"
#: The byte that each character of a byte-level BPE token stands for. Bytes that do not print are moved past 255.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTING}
_BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))}
_ANCHORS = "|0a"  # One character of each class that tokenizers split between.

#: Whether a tokenizer puts a BOS before every text, only has one, or has none.
BosUse = Literal["adds", "has", "none"]
#: The attribute in which a bridge's tokenizer keeps its `BosUse` from before TransformerLens changed it.
BOS_MARK = "normscope_bos_use"


def bos_use(tokenizer: Any) -> BosUse:
    if BOS_MARK in vars(tokenizer):
        return vars(tokenizer)[BOS_MARK]
    if tokenizer.bos_token_id is None:
        return "none"
    return "adds" if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else "has"


@dataclass(frozen=True)
class Encoder:
    """A tokenizer, and the limits of the model that reads its output."""

    tokenizer: Any
    context: int
    vocab_size: int
    causal: bool
    token_types: int = 1  # How many segments the model tells apart: 2 for BERT.
    needs_bos: bool = False  # Whether the model fails without a BOS, as Gemma does, whatever its tokenizer adds.

    @cached_property
    def bos(self) -> BosUse:
        return bos_use(self.tokenizer)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """A text's tokens, with none added. With `limit`, only enough of them to tell whether it has more."""
        end = len(text) if limit is None else _CHARACTERS_PER_TOKEN * (limit + _MARGIN)
        while True:
            ids = self.tokenizer(text[:end], add_special_tokens=False, verbose=False)["input_ids"]
            if limit is None or end >= len(text) or len(ids) > limit + _MARGIN:
                return ids if limit is None else ids[: limit + 1]
            end *= 4

    def continuation(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it follows `before`. Alone, SentencePiece would give it a word-start mark.

        If the two merge, as " 17" and "00" do, the tokens are those that follow a character with which it does not.
        Of a text that is longer than the context, only enough is tokenised to tell that.
        """
        for start in (before, *_ANCHORS):
            head = self.encode(start)
            whole = self.encode(start + text, len(head) + self.context)
            if head and whole[: len(head)] == head and len(whole) > len(head):
                return whole[len(head) :]
        return self.encode(text, self.context)

    def merges(self, before: str, text: str) -> bool:
        """Whether the tokens of `before` change when `text` follows it."""
        head = self.encode(before)
        return self.encode(before + text, len(head))[: len(head)] != head

    def chat(self, messages: Messages, options: Mapping[str, Any], *, reply: bool = False) -> str:
        """Messages in the tokenizer's chat template. With `reply`, up to where the assistant's next token goes."""
        if not getattr(self.tokenizer, "chat_template", None):
            raise NormscopeError(
                "This tokenizer has no chat template, so it cannot read messages. Use an instruction-tuned "
                "checkpoint, or give plain text."
            )
        begun = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message" if begun else "add_generation_prompt": True} if reply else {}
        try:
            template = _STOPPED_CLOCK + self.tokenizer.get_chat_template(tools=options.get("tools"))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options, **ending
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise NormscopeError(f"The tokenizer's chat template refuses these messages: {error}") from None

    def read(
        self, where: str, content: Content, limit: int | None, options: Mapping[str, Any] = {}, *, reply: bool = False
    ) -> tuple[str, list[int]]:
        """The text and the tokens of text, token ids or a chat. The other arguments are as in `encode` and `chat`."""
        content = self.chat(content, options, reply=reply) if is_chat(content) else content
        if isinstance(content, str):
            return content, self.encode(content, limit)
        ids = cast(list[int], content)
        self.check(ids, where)
        ids = ids[: limit and limit + 1]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids

    def frame(self, bos: bool | None, content: Content = "") -> tuple[list[int], list[int]]:
        """The tokens that go before and after a sequence. A masked model always gets its own.

        With `bos=None`, text gets a BOS if the tokenizer adds one. A tokenizer that has none never gets one.
        Chat messages get none: the template has a BOS if the model was trained with one.
        """
        if is_chat(content):
            return [], []
        if not self.causal and self.tokenizer.cls_token_id is not None:
            return [self.tokenizer.cls_token_id], [self.tokenizer.sep_token_id]
        if bos is None:  # Token ids come from a tokenizer, which has added what it adds.
            bos = self.needs_bos or (self.bos == "adds" and isinstance(content, str))
        token = None if self.bos == "none" else self.tokenizer.bos_token_id
        return ([token] if bos and token is not None else []), []

    def bos_record(self, bos: bool | None) -> dict[str, bool]:
        """For a result's provenance: whether text got a BOS, where the tokenizer decided that and not `bos`."""
        given = bool(self.frame(bos)[0])
        return {"bos": given} if self.causal and given != bool(bos) else {}

    @cached_property
    def separator(self) -> int:
        """The token between packed documents: the end of a text, and never the end of a chat's turn."""
        tokenizer, eos = self.tokenizer, self.tokenizer.eos_token
        if not self.causal and tokenizer.sep_token_id is not None:
            return tokenizer.sep_token_id
        if eos and _END_OF_TEXT.fullmatch(eos):
            return tokenizer.eos_token_id
        if ends := [token for name, token in tokenizer.get_added_vocab().items() if _END_OF_TEXT.fullmatch(name)]:
            return min(ends)
        if not eos or _CHAT_MARKER.fullmatch(eos):
            raise NormscopeError("The tokenizer has no end-of-text token. Set its eos_token, and pass tokenizer=.")
        return tokenizer.eos_token_id

    @property
    def opening(self) -> int:
        """The token that a document follows in training: the BOS that the tokenizer adds, or else the separator."""
        return self.tokenizer.bos_token_id if self.causal and self.frame(None)[0] else self.separator

    def check(self, ids: Sequence[int], where: str) -> None:
        if (largest := max(ids, default=0)) >= self.vocab_size:
            if largest >= len(self.tokenizer):
                raise NormscopeError(
                    f"{where} has the id {largest}, which is outside the model's vocabulary of {self.vocab_size:,}. "
                    "Were the ids made with another tokenizer?"
                )
            raise NormscopeError(
                f"{where} has the token {self.pieces([largest])[0]!r} (id {largest}), but the model has only "
                f"{self.vocab_size} embeddings. The tokenizer is not this model's, or the model was not resized."
            )

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as text. Where a token is only a part of a character, that part is shown as bytes: `\\xe4`."""
        return [self._piece(int(token)) for token in ids]

    def _piece(self, token: int) -> str:
        text = self.tokenizer.decode([token], clean_up_tokenization_spaces=False)
        spelling = self.tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and (byte := re.fullmatch(r"<0x(\w\w)>", spelling)):
            return f"\\x{byte[1].lower()}"
        if "\ufffd" in text and _BYTES.keys() >= set(spelling):
            return bytes(_BYTES[character] for character in spelling).decode(errors="backslashreplace")
        # SentencePiece drops the space of a sequence's first token.
        return spelling.replace("▁", " ") if spelling.startswith("▁") else text

    def labels(self, ids: Sequence[int]) -> list[str]:
        """`pieces`, with "BOS" for a BOS token. A chat marker that serves as one, like <|im_start|>, is kept."""
        bos = self.tokenizer.bos_token or self.tokenizer.eos_token
        return ["BOS" if piece == bos and _PLAIN_BOS.fullmatch(piece) else piece for piece in self.pieces(ids)]

    def digest(self, *sequences: Sequence[int]) -> str:
        """A hash of tokens. It covers their spelling too, so equal ids from unlike tokenizers never pair up."""
        spelled = [[list(ids), self.tokenizer.convert_ids_to_tokens(list(ids))] for ids in sequences]
        return hashlib.sha256(json.dumps(spelled).encode()).hexdigest()[:24]

    @cached_property
    def vocabulary_digest(self) -> str:
        """Equal for two models whose logits can be compared entry by entry."""
        entries = sorted(item for item in self.tokenizer.get_vocab().items() if item[1] < self.vocab_size)
        return hashlib.sha256(json.dumps([self.vocab_size, entries]).encode()).hexdigest()[:24]


def tokenizer_of(given: Any) -> Any:
    """The tokenizer in a `tokenizer=` argument, which may also be a loaded model, or None."""
    tokenizer = getattr(given, "tokenizer", given)
    if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "decode")):
        raise NormscopeError(f"tokenizer must be a tokenizer or a loaded model, not {type(given).__name__}.")
    return tokenizer
