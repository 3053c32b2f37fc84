"""Rows that the original writes itself, from random first tokens.

The text that ships with normscope is English prose. The original's own samples cover all that it knows: names,
numbers, code and other languages, each about as confidently as the original predicts it.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.data.encoder import Encoder
from interp.removal.editable_model import EditableModel
from interp.removal.fitting_text import UNWRITTEN
from interp.removal.fold import Unembedding

Sampled = Int[Tensor, "row position"]


class Sampler:
    def __init__(self, teacher: EditableModel, head: Unembedding, encoder: Encoder, temperature: float) -> None:
        """`teacher` is folded, and `head` is its unembedding, in the precision to sample in."""
        body = teacher.module.base_model
        self._body = body if head.weight.dtype == body.dtype else copy.deepcopy(body).to(head.weight.dtype)
        vocabulary = min(encoder.vocab_size, len(encoder.tokenizer))
        self._weight, self._bias, self._temperature = head.weight[:vocabulary], head.bias[:vocabulary], temperature

    def _written(self, rows: Sampled, random: np.random.Generator) -> Sampled:
        rows, cache = rows.to(self._weight.device), None
        for position in range(1, rows.shape[1]):
            state = self._body(rows[:, [position - 1]], past_key_values=cache, use_cache=True)
            cache = state.past_key_values
            logits = (state.last_hidden_state[:, 0] @ self._weight.T).to(self._bias).add_(self._bias)
            chances = logits.div_(self._temperature).softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(
                chances, chances[:, -1:] * torch.tensor(random.random((len(rows), 1))).to(chances)
            )
            rows[:, position] = drawn[:, 0].where(rows[:, position] == UNWRITTEN, rows[:, position])
        return rows

    @torch.no_grad()
    def complete(self, batches: Sequence[Sampled], random: np.random.Generator) -> None:
        """Sample every token that is `UNWRITTEN`, in place. Rows of one length are written side by side."""
        for length in sorted({tokens.shape[1] for tokens in batches}):
            rows = [
                row for tokens in batches if tokens.shape[1] == length for row in tokens if (row == UNWRITTEN).any()
            ]
            if rows:
                for row, written in zip(rows, self._written(torch.stack(rows), random), strict=True):
                    row.copy_(written)
