"""Linear layers as plain tensors, in one orientation for every family."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from interp.models.architecture import kernels
from interp.models.architecture.norms import precise


def matrix(linear: Any) -> Float[Tensor, "inputs outputs"]:
    """A view of a linear layer's weight, in the orientation of `x @ W`."""
    return linear.weight if isinstance(linear, Conv1D) else linear.weight.T


def soft_cap(x: Float[Tensor, "*shape"], cap: float | None) -> Float[Tensor, "*shape"]:
    """cap · tanh(x / cap), or x itself if there is no cap."""
    return x if cap is None else torch.tanh(x / cap) * cap


@dataclass(frozen=True)
class LinearMap:
    """x ↦ x @ weight + bias."""

    weight: Float[Tensor, "inputs outputs"]
    bias: Float[Tensor, " outputs"]

    @classmethod
    def of(cls, linear: Any) -> "LinearMap":
        weight = matrix(linear).detach()
        # GPT-2's q, k and v are slices of one matrix, and oneDNN is several hundred times slower on a slice.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return cls(dense, dense.new_zeros(dense.shape[1]) if linear.bias is None else linear.bias.detach().contiguous())

    def precise(self) -> "LinearMap":
        """The same map in float32 at least."""
        return LinearMap(precise(self.weight), precise(self.bias))

    def __call__(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        return functional.linear(x.contiguous(), self.weight.T, self.bias)

    def without_gradient(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        """The same product by the CPU's faster kernel, which autograd cannot follow."""
        return kernels.linear(x, self.weight.T, self.bias)
