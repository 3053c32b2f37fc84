"""The parts of one sequence: the two sentences of a BERT pair, and the assistant's turns of a chat."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import cast

import numpy as np
from jaxtyping import Bool, Int

from interp.data.cells import Messages
from interp.data.encoder import Encoder
from interp.data.texts import Document
from interp.errors import NormscopeError

_PLACEHOLDER = "\ue000" * 3  # Private-use characters, which stand for a message while its place is found.
_CHARACTERS_PER_TOKEN = 128  # No more of a sentence is tokenised than this for each token that fits.


def sentence_pair(where: str, document: Document, encoder: Encoder) -> tuple[str, str] | None:
    """A document's two sentences, if it has a `text_pair` or a masked model's separator in its middle."""
    tokenizer, text = encoder.tokenizer, document.content
    if encoder.causal or tokenizer.sep_token is None or not isinstance(text, str):
        if document.text_pair:
            raise NormscopeError(
                f"{where} is a pair of sentences, which only a masked model such as BERT reads. Join them into one "
                "text, or give them as two documents."
            )
        return None
    if document.text_pair:
        return text, document.text_pair
    if tokenizer.sep_token not in text:
        return None
    inner = text.strip().removeprefix(tokenizer.cls_token or "").removesuffix(tokenizer.sep_token)
    first, *rest = re.split(f"(?:{re.escape(tokenizer.sep_token)} ?)+", inner, maxsplit=1)
    return (first.strip(), rest[0].strip()) if rest and first.strip() and rest[0].strip() else None


def encode_pair(first: str, second: str, encoder: Encoder, length: int) -> tuple[list[int], bool]:
    """The pair as transformers encodes it, and whether it was cut to fit `length` tokens."""
    texts = first[: _CHARACTERS_PER_TOKEN * length], second[: _CHARACTERS_PER_TOKEN * length]
    ids = encoder.tokenizer(*texts, verbose=False)["input_ids"]
    if len(ids) <= length:
        return ids, texts != (first, second)
    if length < encoder.tokenizer.num_special_tokens_to_add(pair=True) + 2:
        raise NormscopeError(f"max_tokens={length} leaves no room for two sentences beside the special tokens.")
    return encoder.tokenizer(*texts, truncation=True, max_length=length)["input_ids"], True


def token_types(ids: Sequence[int], encoder: Encoder) -> Int[np.ndarray, " position"] | None:
    """0 up to the first separator and 1 after it. None for one segment, or for a model without token types."""
    if encoder.causal or encoder.token_types < 2 or encoder.tokenizer.sep_token_id not in ids[:-1]:
        return None
    return (np.arange(len(ids)) > ids.index(encoder.tokenizer.sep_token_id)).astype(np.int32)


def _shared(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071  (These are not paths.)


def _turn(chat: Callable[..., str], messages: Messages, index: int, text: str) -> tuple[int, int] | None:
    """Where in `text` an assistant's turn starts, after its header, and where it ends."""
    asked = chat(messages[:index], reply=True) if index and messages[index - 1]["role"] != "assistant" else ""
    header = asked and asked[_shared(asked, chat(messages[:index])) :]
    # The whole chat is written again with this turn blank, since a template may write only the last turn's reasoning.
    with suppress(NormscopeError):
        blanked = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
        before, found, after = chat(blanked).partition(_PLACEHOLDER)
        while header not in before:  # It may open a block of reasoning that this turn lacks.
            header = header[:-1]
        start, kept = before.rindex(header) + len(header), _shared(text[::-1], after[::-1])
        # Only the turn's closing marker may differ, as it does after a tool call.
        if (
            found
            and text.startswith(before[:start].rstrip())
            and re.fullmatch(r"\s*[^\s>]*", after[: len(after) - kept])
        ):
            return _shared(text, before[:start]), len(text) - kept
    # Some templates cannot write a tool's reply without its call.
    so_far = chat(messages[: index + 1]).rstrip()  # Its last character is in the closing marker.
    return (_shared(text, asked), len(so_far) - 1) if asked and text.startswith(so_far) else None


def assistant_tokens(where: str, document: Document, encoder: Encoder) -> Bool[np.ndarray, " position"]:
    """Which tokens of a chat the assistant wrote: its reasoning, text and tool calls, and the token that ends each."""
    messages, chat = cast(Messages, document.content), partial(encoder.chat, options=document.chat_options)
    text = chat(messages)
    encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).T
    special = np.isin(encoded["input_ids"], list(encoder.tokenizer.get_added_vocab().values()))
    scored = np.zeros(len(starts), bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if not (span := _turn(chat, messages, index, text)):
                raise NormscopeError(f"{where}: the chat template rewrites message {index}, so it cannot be found.")
            scored |= ((ends > span[0]) & (starts < span[1])) | (special & (starts == span[1]))
    return scored
