"""The last step of a causal model: from the final residual to logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.norms import Norm, precise


@dataclass(frozen=True)
class Readout:
    """logits = directions · normalise(residual) + bias, centred over the vocabulary.

    `directions` is the unembedding with the final norm's gain and centring folded in.
    """

    norm: Norm
    directions: Float[Tensor, "vocab d_model"]
    bias: Float[Tensor, " vocab"]

    @classmethod
    def fold(cls, norm: Norm, unembed: Float[Tensor, "vocab d_model"], bias: Float[Tensor, " vocab"]) -> "Readout":
        unembed, bias = precise(unembed), precise(bias)
        directions = unembed - unembed.mean(0)
        bias = directions @ norm.bias + bias - bias.mean()
        directions *= norm.gain
        if norm.centres:
            directions -= directions.mean(-1, keepdim=True)
        return cls(norm, directions, bias)

    def logits(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        return self.bias.addmm(self.norm.normalise(residual), self.directions.T)

    def unscaled(self, x: Float[Tensor, "token d_model"], rows: int) -> Iterator[Float[Tensor, "row vocab"]]:
        """directions · x, for `rows` tokens at a time. Each is overwritten by a later one, so use it at once.

        The product is quickest for many tokens, and whatever follows it for the few that stay in the CPU's cache.
        """
        many = rows * max(1, 2 * self.chunk // rows if x.is_cpu else 1)
        held = x.new_empty(min(many, len(x)), len(self.bias))
        for part in x.split(many):
            yield from torch.mm(part, self.directions.T, out=held[: len(part)]).split(rows)

    @property
    def chunk(self) -> int:
        """How many tokens' logits to hold at once. On a CPU, larger tensors are paged in anew each time."""
        return max(1, (7_000_000 if self.bias.is_cpu else 100_000_000) // len(self.bias))
