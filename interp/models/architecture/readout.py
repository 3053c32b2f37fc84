"""The last step of a causal model, from the final residual to logits. This is the one definition of the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.architecture import kernels
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm, precise


@dataclass(frozen=True)
class Readout:
    """logits = unembed(norm(residual)).

    Up to a constant for each token, that is directions · normalise(residual) + bias, which is linear in the residual
    once the norm's scale is known.
    """

    norm: Norm
    unembed: LinearMap

    @cached_property
    def _folded(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"]]:
        unembed, bias = precise(self.unembed.weight.T), precise(self.unembed.bias)
        directions = unembed - unembed.mean(0)
        bias = directions @ self.norm.bias + bias - bias.mean()
        directions *= self.norm.gain
        if self.norm.centres:
            directions -= directions.mean(-1, keepdim=True)
        return directions.contiguous(), bias

    @property
    def directions(self) -> Float[Tensor, "vocab d_model"]:
        """The unembedding, centred over the vocabulary, with the final norm's gain and centring folded in."""
        return self._folded[0]

    @property
    def bias(self) -> Float[Tensor, " vocab"]:
        """What the final norm's bias and the unembedding's add to the logits, centred over the vocabulary."""
        return self._folded[1]

    def logits(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        """The logits, centred over the vocabulary."""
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
