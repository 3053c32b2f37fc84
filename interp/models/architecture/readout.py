"""The last step of a causal model: from the final residual to logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.architecture import kernels
from interp.models.architecture.norms import Norm, precise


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
        return cls(norm, directions.contiguous(), bias)

    def logits(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        return kernels.linear(self.norm.normalise(residual), self.directions, self.bias)

    def project(self, x: Float[Tensor, "token d_model"], rows: int) -> Iterator[Float[Tensor, "row vocab"]]:
        """directions · x, for `rows` tokens at a time.

        The product is quickest for many tokens, and whatever follows it for the few that stay in the CPU's cache.
        """
        for part in x.split(rows * max(1, self.chunk // rows)):
            yield from kernels.linear(part, self.directions, None).split(rows)

    @property
    def chunk(self) -> int:
        return logit_rows(len(self.bias), self.bias.device)


def logit_rows(vocab: int, device: torch.device) -> int:
    """How many tokens' logits to hold at once. On a CPU, larger tensors are paged in anew each time."""
    return max(1, (7_000_000 if device.type == "cpu" else 100_000_000) // vocab)
