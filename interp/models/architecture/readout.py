"""The last step of a causal model, from the final residual to logits. This is the one definition of the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture import kernels
from interp.models.architecture.linear import LinearMap, soft_cap
from interp.models.architecture.norms import Norm, precise


@dataclass(frozen=True)
class Unembed(LinearMap):
    """From the final norm's output to the logits. `weight` and `bias` give them as they are before any soft cap."""

    cap: float | None = None

    def __call__(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape vocab"]:
        return soft_cap(super().__call__(x), self.cap)

    def without_gradient(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape vocab"]:
        return soft_cap(super().without_gradient(x), self.cap)

    def precise(self) -> "Unembed":
        return Unembed(precise(self.weight), precise(self.bias), self.cap)

    def at(self, x: Float[Tensor, "*shape d_model"], tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """The logit of one token for each vector, without the rest of the vocabulary."""
        return soft_cap((x * self.weight.T[tokens]).sum(-1) + self.bias[tokens], self.cap)


@dataclass(frozen=True)
class Readout:
    """logits = unembed(norm(residual)).

    Up to a constant for each token, that is directions · normalise(residual) + bias, which is linear in the residual
    once the norm's scale is known. The constant is chosen to centre the logits over the vocabulary. A soft cap is
    applied to that sum, and depends on where zero is, so in a model that has one nothing is centred.
    """

    norm: Norm
    unembed: LinearMap

    @property
    def cap(self) -> float | None:
        """The soft cap on the logits, if the model has one."""
        return self.unembed.cap if isinstance(self.unembed, Unembed) else None

    @cached_property
    def _folded(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"]]:
        unembed, bias = precise(self.unembed.weight.T), precise(self.unembed.bias)
        directions, bias = (unembed.clone(), bias) if self.cap else (unembed - unembed.mean(0), bias - bias.mean())
        bias = directions @ self.norm.bias + bias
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
        """The logits, centred over the vocabulary unless they are soft-capped."""
        return soft_cap(kernels.linear(self.norm.normalise(residual), self.directions, self.bias), self.cap)

    def logits_in_pieces(self, residual: Float[Tensor, "token d_model"], rows: int) -> Iterator[Tensor]:
        """`logits`, for `rows` tokens at a time."""
        for part in residual.split(rows * max(1, self.chunk // rows)):
            yield from self.logits(part).split(rows)

    def linearised(
        self, residual: Float[Tensor, "token d_model"], tokens: Int[Tensor, " token"]
    ) -> tuple[Float[Tensor, "token d_model"], Float[Tensor, " token"]]:
        """A direction u and a bias b for each residual, such that its token's logit is u · normalise(residual) + b.

        A soft cap is held at the factor by which it shrinks that logit, so the stream's parts still add up to it.
        """
        direction, bias = self.directions[tokens], self.bias[tokens]
        if not self.cap:
            return direction, bias
        uncapped = (direction * self.norm.normalise(residual)).sum(-1) + bias
        factor = torch.where(uncapped == 0, 1, soft_cap(uncapped, self.cap) / uncapped)
        return direction * factor[:, None], bias * factor

    def project(self, x: Float[Tensor, "token d_model"], rows: int) -> Iterator[Float[Tensor, "row vocab"]]:
        """directions · x, for `rows` tokens at a time, for a method that needs the logits to be linear in x.

        The product is quickest for many tokens, and whatever follows it for the few that stay in the CPU's cache.
        """
        if self.cap:
            raise UnsupportedError(
                "This method needs logits that are linear in the residual, and these are soft-capped."
            )
        for part in x.split(rows * max(1, self.chunk // rows)):
            yield from kernels.linear(part, self.directions, None).split(rows)

    @property
    def chunk(self) -> int:
        """How many tokens' logits to hold at once."""
        return logit_rows(len(self.bias), self.bias.device)


def logit_rows(vocab: int, device: torch.device) -> int:
    """How many tokens' logits to hold at once. On a CPU, larger tensors are paged in anew each time."""
    return max(1, (7_000_000 if device.type == "cpu" else 100_000_000) // vocab)
