"""How a group of prompts is laid out in one batch, so that one pass scores every kind of answer.

Prompts are padded on the left, so all end in one column. The *tail* follows: a column for each distinct start of an
answer phrase. Each sees only the prompt and its own phrase's earlier tokens, so a whole set of phrases takes one row.
A metric reads the last `reads` columns: the prompt's last token and the tail, or every token of a document.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.batches import Unit, pad
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.architecture.attention import AttentionInputs
from interp.models.architecture.block import Residual
from interp.models.lens.model import Model

PromptTokens = Int[np.ndarray, " position"]
Phrase = tuple[int, ...]

#: The metrics that are made from the log-probabilities of a pair's answers.
ANSWER_METRICS = ("logit_difference", "probability_difference", "log_probability")
_EMBEDDED_AT_ONCE = 8192  # tokens


def tail_of(unit: Unit, metric: object) -> list[Phrase]:
    """The starts of phrases that must be run after a prompt, in the order of their columns. One token needs none."""
    if not isinstance(unit, Pair) or metric not in ANSWER_METRICS:
        return []
    return sorted({phrase[:end] for phrase in unit.answers + unit.wrongs for end in range(1, len(phrase))})


class Layout:
    """The columns of a group of pairs, or of documents, for one metric."""

    def __init__(self, model: Model, units: Sequence[Unit], metric: object) -> None:
        self.model, self.tails = model, [tail_of(unit, metric) for unit in units]
        self.prompt, self.tail = max(len(unit.tokens) for unit in units), max(map(len, self.tails))
        self.length = self.prompt + self.tail
        self.reads = 1 + self.tail if isinstance(units[0], Pair) else self.length

        columns = torch.arange(self.length)
        positions = columns + torch.tensor([[len(unit.tokens) - self.prompt] for unit in units])
        hidden = (columns > columns[:, None]) | (positions[:, None] < 0) | (columns >= self.prompt)
        #: For each position in a text, the row, the column and the phrase's start of each tail token that has it.
        self._tail_tokens: dict[int, list[tuple[int, int, Phrase]]] = defaultdict(list)
        for row, (unit, tail) in enumerate(zip(units, self.tails, strict=True)):
            positions[row, self.prompt :] = len(unit.tokens) - 1  # Unused columns repeat the last token.
            column = {start: self.prompt + index for index, start in enumerate(tail)}
            for start, at in column.items():
                positions[row, at] = position = len(unit.tokens) + len(start) - 1
                self._tail_tokens[position].append((row, at, start))
                hidden[row, at, [column[start[:end]] for end in range(1, len(start) + 1)]] = False
            if positions[row].max() >= model.encoder.context:
                raise NormscopeError(
                    f"Pair {unit.number} and its answer do not fit in the context of {model.encoder.context} tokens."
                )
        #: Each column's position in its own text. It is negative in the padding.
        self.positions: Int[Tensor, "row column"] = positions.to(model.device)
        self.hidden: Bool[Tensor, "row 1 query key"] = hidden[:, None].to(model.device)

    def embed(self, prompts: Sequence[PromptTokens]) -> tuple[Residual, AttentionInputs]:
        """What the first block reads. `prompts` has each row's clean or corrupt tokens."""
        positions, tokens = self.positions.clamp(min=0), pad(prompts, self.model.device)
        # Padded to the answers' last position, so that there are rotary angles for it.
        tokens = torch.nn.functional.pad(tokens, (0, max([self.prompt - 1, *self._tail_tokens]) + 1 - tokens.shape[1]))
        x, inputs = self.model.runner.embed(tokens)
        x = x[torch.arange(len(x), device=x.device)[:, None], positions]
        hooked = self._tail_tokens and self.model.hooked  # A hook may count positions, and so gets whole texts.
        for position in self._tail_tokens:
            self._embed_tail(x, prompts, position, 0 if hooked else position)
        rotary = [angles[0, positions] for angles in inputs.rotary]
        return x, AttentionInputs(self.hidden, rotary, self.positions)

    def _embed_tail(self, x: Residual, prompts: Sequence[PromptTokens], position: int, skipped: int) -> None:
        """Write the tail's tokens at one position into `x`. The first `skipped` tokens of their texts are not run."""
        found, size = self._tail_tokens[position], max(1, _EMBEDDED_AT_ONCE // (position + 1 - skipped))
        for first in range(0, len(found), size):
            rows, columns, starts = map(list, zip(*found[first : first + size], strict=True))
            texts = [np.append(prompts[row], start)[skipped:] for row, start in zip(rows, starts, strict=True)]
            x[rows, columns] = self.model.runner.embed(pad(texts, self.model.device), start=skipped)[0][:, -1]
