"""Text to train a model on from scratch: a small vocabulary, and three streams of tokens that share no text."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from jaxtyping import Int
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from interp.errors import NormscopeError

END_OF_TEXT = "<|endoftext|>"
BYTES = 257  # With the end-of-text token, whose id is 0.
_SHARES = {"train": (0.0, 0.9), "validation": (0.9, 0.95), "test": (0.95, 1.0)}

TokenRows = Int[Tensor, "row position"]


def small_vocabulary(documents: Iterable[str], size: int = BYTES) -> Tokenizer:
    """Train a byte-level BPE tokenizer of `size` tokens on the documents."""
    if size < BYTES:
        raise NormscopeError(f"vocab_size must be at least {BYTES}, the bytes and an end-of-text token, not {size}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=size > BYTES)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents if size > BYTES else [], trainer)
    return tokenizer


def _between(documents: list[str], start: float, end: float) -> Iterator[str]:
    """The text between two fractions of the whole. A document that lies across a boundary is cut there."""
    total, seen = sum(map(len, documents)), 0
    for text in documents:
        if piece := text[max(0, int(start * total) - seen) : max(0, int(end * total) - seen)]:
            yield piece
        seen += len(text)


def _encode(tokenizer: Tokenizer, documents: Iterator[str]) -> Int[np.ndarray, " token"]:
    parts = [np.zeros(0, np.int32)]
    while some := list(islice(documents, 64)):
        parts += [np.array([*encoding.ids, 0], np.int32) for encoding in tokenizer.encode_batch_fast(some)]
    return np.concatenate(parts)


@dataclass(frozen=True)
class TrainingText:
    """The first 90% of the text is for training, the next 5% for choosing settings, and the last 5% for reporting.

    A row has `context` + 1 tokens, since each of its first `context` predicts the next.
    """

    tokenizer: Tokenizer
    tokens: dict[str, Int[np.ndarray, " token"]]
    context: int
    bos: bool

    @classmethod
    def of(cls, documents: list[str], vocab_size: int, context: int, bos: bool = False) -> "TrainingText":
        tokenizer = small_vocabulary(_between(documents, *_SHARES["train"]), vocab_size)
        tokens = {name: _encode(tokenizer, _between(documents, *share)) for name, share in _SHARES.items()}
        if (fewest := min(map(len, tokens.values()))) <= context:
            raise NormscopeError(
                f"The text is too short: the 5% that is held out has {fewest} tokens, and one row takes "
                f"{context + 1}. Add text, or lower context."
            )
        return cls(tokenizer, tokens, context, bos)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{sorted(self.tokenizer.get_vocab().items())} {self.context} {self.bos}".encode())
        for tokens in self.tokens.values():
            digest.update(tokens.data)
        return digest.hexdigest()

    def _rows(self, split: str, starts: Int[np.ndarray, " row"]) -> TokenRows:
        rows = torch.from_numpy(self.tokens[split][starts[:, None] + np.arange(self.context + 1)]).long()
        if self.bos:
            rows[:, 0] = 0
        return rows

    def batch(self, rows: int, seed: int, step: int) -> TokenRows:
        """Training rows from random places. They depend on the seed and the step, and on nothing about the model."""
        places = len(self.tokens["train"]) - self.context
        return self._rows("train", np.random.default_rng([seed, step]).integers(places, size=rows))

    def held_out(self, split: str, tokens: int) -> TokenRows:
        """Rows spread evenly through a split, which between them predict about `tokens` tokens, each once."""
        last = len(self.tokens[split]) - self.context - 1
        count = max(1, min(tokens // self.context, last // self.context + 1))
        return self._rows(split, np.linspace(0, last, count).astype(int))

    def unigram_loss(self, rows: TokenRows) -> float:
        """The loss of a unigram model: one that knows only how common each token is in the training text."""
        counts = np.bincount(self.tokens["train"], minlength=self.tokenizer.get_vocab_size()) + 1
        return float(-np.log(counts / counts.sum())[rows[:, 1:].numpy()].mean())
