"""The parts of one sequence: the two sentences of a BERT pair, and the assistant's turns of a chat."""

import re
from collections.abc import Sequence
from typing import cast

import numpy as np
from jaxtyping import Bool, Int

from interp.data.cells import Messages
from interp.data.encoder import Encoder
from interp.data.texts import Document
from interp.errors import NormscopeError

_PLACEHOLDER = "\ue000"  # A private-use character, which stands for a message while its place is found.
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


def assistant_tokens(where: str, document: Document, encoder: Encoder) -> Bool[np.ndarray, " position"]:
    """Which tokens of a chat the assistant wrote: its messages, and the token that ends each of its turns."""
    messages = cast(Messages, document.content)
    text = encoder.chat(messages)
    encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).T
    special = np.isin(encoded["input_ids"], list(encoder.tokenizer.get_added_vocab().values()))
    scored = np.zeros(len(starts), bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            blanked = [*messages[:index], message | {"content": _PLACEHOLDER * 3}, *messages[index + 1 :]]
            before, found, after = encoder.chat(blanked).partition(_PLACEHOLDER * 3)
            if not (found and text.startswith(before) and text.endswith(after)):
                raise NormscopeError(f"{where}: the chat template rewrites message {index}, so it cannot be found.")
            end = len(text) - len(after)
            scored |= ((ends > len(before)) & (starts < end)) | (special & (starts == end))
    return scored
