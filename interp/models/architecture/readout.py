"""The last step of a causal model, from the final residual to logits. This is the one definition of the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture import kernels
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import LinearMap, ScaledMap, column_slices, soft_cap
from interp.models.architecture.norms import Norm, precise

_LARGEST_FOLDED = 2**26  # Entries of an unembedding, up to which a folded float32 copy is made for speed.


@dataclass(frozen=True)
class Unembed(LinearMap):
    """From the final norm's output to the logits. `weight` and `bias` give them as they are before any soft cap."""

    cap: float | None = None

    @classmethod
    def scaled(cls, head: LinearMap, architecture: Architecture) -> "Unembed":
        """A model's head with its cap. A constant factor on the logits goes into a copy of the weights."""
        head = head if architecture.logit_scale == 1 else ScaledMap(head, architecture.logit_scale)
        return cls(head.weight, head.bias, architecture.logit_cap)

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
    def _mean(self) -> Float[Tensor, " d_model"]:
        """What centring takes from each token's unembedding."""
        weight = self.unembed.weight
        mean = torch.stack([precise(weight.T[at]).sum(0) for at in column_slices(weight)]).sum(0) / weight.shape[1]
        return torch.zeros_like(mean) if self.cap else mean

    def directions_of(self, tokens: Int[Tensor, "*shape"] | slice) -> Float[Tensor, "*shape d_model"]:
        """Some tokens' unembeddings, centred over the vocabulary, with the final norm's gain and centring folded in."""
        directions = (precise(self.unembed.weight.T[tokens]) - self._mean).mul_(self.norm.gain)
        return directions.sub_(directions.mean(-1, keepdim=True)) if self.norm.centres else directions

    @cached_property
    def directions(self) -> Float[Tensor, "vocab d_model"]:
        """`directions_of` every token. For a large model this float32 copy takes gigabytes."""
        return self.directions_of(slice(None)).contiguous()

    @cached_property
    def bias(self) -> Float[Tensor, " vocab"]:
        """What the final norm's bias and the unembedding's add to the logits, centred over the vocabulary."""
        weight, bias = self.unembed.weight, precise(self.unembed.bias)
        if self.norm.bias.any():
            bias = bias + torch.cat([precise(weight.T[at]) @ self.norm.bias for at in column_slices(weight)])
        return bias if self.cap else bias - bias.mean()

    def product(self, x: Float[Tensor, "token d_model"], *, biased: bool = False) -> Float[Tensor, "token vocab"]:
        """directions · x, and `bias` if asked. A large unembedding is read as it is stored, with no folded copy."""
        if self.unembed.weight.numel() <= _LARGEST_FOLDED:
            return kernels.linear(x, self.directions, self.bias if biased else None)
        read = self.norm.centre(x) * self.norm.gain
        product = LinearMap(self.unembed.weight, torch.zeros_like(self.unembed.bias))(read)
        product -= (read @ self._mean)[..., None]
        return product.add_(self.bias) if biased else product

    def logits(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        """The logits, centred over the vocabulary unless they are soft-capped."""
        return soft_cap(self.product(self.norm.normalise(residual), biased=True), self.cap)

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
        direction, bias = self.directions_of(tokens), self.bias[tokens]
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
            yield from self.product(part).split(rows)

    @property
    def chunk(self) -> int:
        """How many tokens' logits to hold at once."""
        return logit_rows(len(self.bias), self.bias.device)


def logit_rows(vocab: int, device: torch.device) -> int:
    """How many tokens' logits to hold at once. On a CPU, larger tensors are paged in anew each time."""
    return max(1, (7_000_000 if device.type == "cpu" else 100_000_000) // vocab)
