"""Large float32 matrix products on a CPU, through oneDNN.

PyTorch sends them to MKL, which leaves the widest instructions of an AMD processor unused. Only the rounding differs.
"""

import platform
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

_AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and platform.machine() in ("x86_64", "AMD64")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # Private, so a later PyTorch may drop it.
)
#: A smaller product does not repay the repacking of its weight.
_LEAST_ROWS, _LEAST_WEIGHTS = 32, 100_000
_STRIP = 16  # rows
_PACKED_BYTES = 2**29  # GPT-2 small fits. Past this, a weight is repacked at each use.


def _suits(x: Tensor) -> bool:
    return _AVAILABLE and bool(torch.backends.mkldnn.enabled) and x.is_cpu and x.dtype == torch.float32


def linear(
    x: Float[Tensor, "*rows inputs"], weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, " outputs"] | None
) -> Float[Tensor, "*rows outputs"]:
    """x @ weight.T + bias, by the faster kernel where there is one. Autograd cannot follow it."""
    if not _suits(x):
        return torch.nn.functional.linear(x.contiguous(), weight, bias)
    flat = x.contiguous().view(-1, x.shape[-1])
    return torch.ops.mkldnn._linear_pointwise(flat, weight, bias, "none", [], "").view(*x.shape[:-1], -1)


def _transposed(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "columns rows"]:
    """`matrix.T.contiguous()`, in strips that fit the cache, which takes half the time."""
    if matrix.T.is_contiguous() or len(matrix) % _STRIP:
        return matrix.T.contiguous()
    strips = matrix.unflatten(0, (-1, _STRIP)).mT.contiguous()
    return strips.transpose(0, 1).flatten(1).contiguous()


def product(
    matrix: Float[Tensor, "inputs outputs"], bias: Float[Tensor, " outputs"] | None = None
) -> Callable[[Tensor], Tensor]:
    """x ↦ x @ matrix + bias, for a matrix that is used many times."""
    if not _suits(matrix):
        return lambda x: torch.nn.functional.linear(x, matrix.T, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(_transposed(matrix), 1024)
    return lambda x: linear(x, packed, bias) if x.numel() else x.new_zeros(*x.shape[:-1], packed.shape[0])


def _repays(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        _suits(inputs)
        and _suits(weight)
        and weight.ndim == 2
        and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
        and weight.numel() >= _LEAST_WEIGHTS
        and inputs.numel() >= _LEAST_ROWS * inputs.shape[-1]
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


class FastProducts(TorchFunctionMode):
    """A context in which linear layers take the faster kernel, if gradients are off. No weight may change in it."""

    def __init__(self) -> None:
        super().__init__()
        # The parameter is kept beside its packed copy, so that its id cannot pass to another.
        self._packed: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self._room = _PACKED_BYTES

    def _weight(self, weight: Tensor, transpose: bool) -> Tensor:
        if known := self._packed.get((id(weight), transpose)):
            return known[1]
        # On a slice of another weight, oneDNN falls back to a reference kernel that is far slower.
        dense = _transposed(weight) if transpose else weight.contiguous()
        if not isinstance(weight, torch.nn.Parameter) or dense.nbytes > self._room:
            return dense
        self._room -= dense.nbytes
        packed = torch.ops.mkldnn._reorder_linear_weight(dense, 1024)
        self._packed[id(weight), transpose] = weight, packed
        return packed

    def _linear(
        self, transpose: bool, inputs: Float[Tensor, "*rows inputs"], weight: Tensor, bias: Tensor | None = None
    ) -> Float[Tensor, "*rows outputs"]:
        bias = None if bias is None else bias.contiguous()
        return linear(inputs, self._weight(weight, transpose), bias)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if func is torch.nn.functional.linear and _repays(*args):
                return self._linear(False, *args)
            if func is torch.addmm and _repays(args[1], args[2].T, args[0]):
                return self._linear(True, args[1], args[2], args[0])
        return func(*args, **(kwargs or {}))
