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


def column_slices(weight: Float[Tensor, "inputs outputs"]) -> list[slice]:
    """The columns of a matrix, in pieces that are small enough to convert to float32."""
    step = max(1, (2**22 if weight.is_cpu else 2**25) // len(weight))
    return [slice(start, start + step) for start in range(0, weight.shape[1], step)]


class _Converting(torch.autograd.Function):
    """A product in the input's dtype with a narrower weight. No converted copy is ever whole, or kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.weight, parts = weight, column_slices(weight)
        return torch.cat([functional.linear(x, weight.T[at].to(x.dtype), bias[at].to(x.dtype)) for at in parts], -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, None, None]:
        slope, weight = gradients[0], ctx.weight
        return sum(slope[..., at] @ weight.T[at].to(slope.dtype) for at in column_slices(weight)), None, None


@dataclass(frozen=True)
class LinearMap:
    """x ↦ x @ weight + bias, computed in the dtype of x if the weight is stored in a narrower one."""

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
        if x.dtype.itemsize > self.weight.dtype.itemsize:
            return _Converting.apply(x.contiguous(), self.weight, self.bias)
        return functional.linear(x.contiguous(), self.weight.T, self.bias)

    def without_gradient(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        """The same product by the CPU's faster kernel, which autograd cannot follow."""
        if x.dtype.itemsize > self.weight.dtype.itemsize:
            return LinearMap.__call__(self, x)
        return kernels.linear(x, self.weight.T, self.bias)


class ScaledMap(LinearMap):
    """A linear map times a constant. `weight` is made in float32 at least each time it is read, and is never kept."""

    stored: LinearMap
    factor: float

    def __init__(self, stored: LinearMap, factor: float) -> None:
        vars(self).update(stored=stored, factor=factor, bias=precise(stored.bias) * factor)

    @property
    def weight(self) -> Float[Tensor, "inputs outputs"]:
        return precise(self.stored.weight) * self.factor

    def __call__(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        return self.stored(x) * self.factor

    def without_gradient(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        return self.stored.without_gradient(x).mul_(self.factor)
