"""A model's blocks, read once for all of an analysis's passes, with GPT-2's matrices packed for the CPU's kernel.

GPT-2 stores a weight as [inputs, outputs], which oneDNN multiplies at half its speed unless the weight is packed first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from interp.models.architecture import kernels
from interp.models.architecture.block import Block
from interp.models.architecture.linear import LinearMap

_MOST_PACKED = 2**27  # Weights in all the blocks, up to which a second copy of them is affordable.
_LEAST_ROWS = 32  # A smaller product gains nothing from the packed copy.
_BLOCKS: WeakKeyDictionary[Any, list[Block]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Transposed(LinearMap):
    """Takes a packed copy of its weight for large products if `packs`, and otherwise PyTorch's default kernel."""

    packs: bool

    @cached_property
    def _product(self) -> Callable[[Tensor], Tensor]:
        return kernels.product(self.weight, self.bias)

    def without_gradient(self, x: Tensor) -> Tensor:
        packed = self.packs and x.dtype == self.weight.dtype and x.shape[:-1].numel() >= _LEAST_ROWS
        return self._product(x) if packed else self(x)


def _packed(block: Block) -> Block:
    single = {name: getattr(block, name) for name in ("q", "k", "v", "o", "mlp_writer")}
    size = block.architecture.n_layers * sum(linear.weight.numel() for linear in [*single.values(), *block.mlp_readers])
    packs = size <= _MOST_PACKED and block.o.weight.is_cpu and bool(torch.backends.mkldnn.enabled)

    def packed(linear: LinearMap) -> Any:
        return linear if linear.weight.T.is_contiguous() else _Transposed(linear.weight, linear.bias, packs)

    readers = [packed(reader) for reader in block.mlp_readers]
    return replace(block, mlp_readers=readers, **{name: packed(linear) for name, linear in single.items()})


def blocks_of(model: Any) -> list[Block]:
    """Every `block` of a `Model`. They are kept for as long as it lives, so its weights must not change."""
    if model not in _BLOCKS:
        _BLOCKS[model] = [_packed(model.block(layer)) for layer in range(model.n_layers)]
    return _BLOCKS[model]
