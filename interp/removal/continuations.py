"""Rows in which the original itself goes on from a name or a number.

Little text has few of either. So it has few predictions as sure as the end of a name, and a twin that is fitted on it
alone is too unsure on short factual prompts, and loses what the original knows of numbers.
"""

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.data.encoder import Encoder
from interp.removal.editable_model import EditableModel
from interp.removal.fitting_text import LARGEST_NUMBER
from interp.removal.fold import Head
from interp.removal.precision import fast_matmuls

_LONGEST_ROW, _TOKENS = 64, 16  # In rows up to that length, so many tokens are written again.
_NUMBERS = 0.25  # The share of cues that are numbers.
_CONTEXT = 5  # The most tokens of the row's own text that come before a cue.
_TEMPERATURE = 0.7
_OPEN = -1  # A token that is still to be sampled.


class Continuations:
    def __init__(self, teacher: EditableModel, head: Head, encoder: Encoder, seed: int) -> None:
        """`teacher` is folded, and `head` is its unembedding."""
        self._teacher, self._head, self._encoder, self._seed = teacher, head, encoder, seed
        self._vocabulary = min(encoder.vocab_size, len(encoder.tokenizer))
        words = encoder.tokenizer.batch_decode([[token] for token in range(self._vocabulary)])
        self._names = [word.strip() for word in words if word.strip().istitle()]

    def _cued(self, row: list[int], random: np.random.Generator) -> list[int]:
        """The row's BOS and first tokens, then a capitalised word of the vocabulary or a number."""
        name = self._names and random.random() > _NUMBERS
        cue = self._names[random.integers(len(self._names))] if name else str(random.integers(LARGEST_NUMBER))
        context = max(0, int(random.integers(-_CONTEXT if name else 0, _CONTEXT + 1)))
        kept = row[: context + (row[0] == self._encoder.separator)]
        ids = [token for token in self._encoder.encode(" " * bool(context) + cue) if token < self._vocabulary]
        return [*(kept + ids or row[:1]), *[_OPEN] * len(row)][: len(row)]

    @torch.no_grad()
    def written_into(self, tokens: Int[Tensor, "row position"], number: int) -> Int[Tensor, "row position"]:
        """The batch with this number, in which every second short row now begins with a cue and its continuation."""
        if tokens.shape[1] > _LONGEST_ROW:
            return tokens
        random, cache = np.random.default_rng([self._seed, 4, number]), None
        rows = torch.tensor([self._cued(row, random) for row in tokens[::2, :_TOKENS].tolist()])
        rows, weight = rows.to(self._head.weight.device), self._head.weight
        for position in range(1, rows.shape[1]):
            with fast_matmuls(rows.device):
                state = self._teacher.module.base_model(rows[:, [position - 1]], past_key_values=cache, use_cache=True)
            cache = state.past_key_values
            logits = (state.last_hidden_state[:, 0].to(weight) @ weight.T + self._head.bias)[:, : self._vocabulary]
            chances = (logits / _TEMPERATURE).softmax(-1).cumsum(-1)
            drawn = (chances < chances[:, -1:] * torch.tensor(random.random((len(rows), 1))).to(chances)).sum(-1)
            rows[:, position] = drawn.where(rows[:, position] == _OPEN, rows[:, position])
        tokens = tokens.clone()
        tokens[::2, :_TOKENS] = rows.to(tokens)
        return tokens
