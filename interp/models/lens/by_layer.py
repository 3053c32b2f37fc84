"""Stacks over layers that compute a layer only when it is asked for, so that no second copy of a model is held."""

from collections.abc import Callable, Iterator
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformer_lens import FactoredMatrix


def _first_and_rest(index: Any) -> tuple[Any, tuple[Any, ...]]:
    return (index[0], index[1:]) if isinstance(index, tuple) and index else (index, ())


def _is_one_layer(index: Any) -> bool:
    return isinstance(index, Integral) or (isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool)


class ByLayer:
    """A tensor whose first axis is the layer. `x[9]` and `x[9, 6]` compute one layer. Any other use computes all."""

    def __init__(self, layer: Callable[[int], Tensor], count: int) -> None:
        self._layer, self._layers = layer, range(count)

    def tensor(self) -> Tensor:
        """Every layer, as a plain tensor."""
        return torch.stack(list(self))

    @cached_property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self[0].shape])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._layer, self._layers)

    def __getitem__(self, index: Any) -> Tensor:
        first, rest = _first_and_rest(index)
        if _is_one_layer(first):
            if not -len(self) <= first < len(self):
                raise IndexError(f"There is no layer {first}: the model has {len(self)}, counted from 0.")
            return self._layer(self._layers[first])[rest]
        if isinstance(first, slice) and (layers := self._layers[first]):
            return torch.stack([*map(self._layer, layers)])[:, *rest]
        return self.tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self[0] if name in ("dtype", "device") else self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(cls, cls.tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<folded weights of shape {list(self.shape)}, computed for each layer that you index>"


def _on_every_layer(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*tree_map_only(ByLayer, ByLayer.tensor, others))


# Python looks operators up on the class, so `__getattr__` never sees them.
for _name in "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow neg abs eq ne lt le gt ge array".split():  # noqa: SIM905
    setattr(ByLayer, f"__{_name}__", _on_every_layer(f"__{_name}__"))


class FactoredByLayer(FactoredMatrix):
    """A `FactoredMatrix` whose first axis is the layer. Indexed by one layer, it computes only that one."""

    def __init__(self, left: ByLayer, right: ByLayer) -> None:
        self._left, self._right, self.has_leading_dims = left, right, True
        (self.ldim, self.mdim), self.rdim = left.shape[-2:], right.shape[-1]
        self.shape = torch.Size([*left.shape[:-1], self.rdim])

    @cached_property
    def A(self) -> Tensor:
        return self._left.tensor()

    @cached_property
    def B(self) -> Tensor:
        return self._right.tensor()

    def __getitem__(self, index: Any) -> FactoredMatrix:
        first, rest = _first_and_rest(index)
        if not _is_one_layer(first):
            return super().__getitem__(index)
        layer = FactoredMatrix(self._left[first], self._right[first])
        return layer[rest] if rest else layer
