"""Compute in float32 although the weights are stored in 16 bits, holding one layer's float32 copy at a time.

An effect is a small difference between two runs. In bfloat16 their rounding is as large as most effects.
`Model.evaluating` puts this in force for the whole of a run, so no analysis has to ask for it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_IN_FORCE: WeakSet[nn.Module] = WeakSet()


def _is_narrow(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype.itemsize < 4


def _widened(stored: Tensor, offloaded: bool) -> Tensor:
    copy = stored.detach().float()
    # accelerate fills in an offloaded weight, in the dtype of the parameter that it finds there.
    return nn.Parameter(copy, False) if offloaded and isinstance(stored, nn.Parameter) else copy


class _Converter:
    """Puts float32 copies in the place of a layer's weights while it runs. The weights are never written to."""

    def __init__(self) -> None:
        self.running: dict[nn.Module, ExitStack] = {}
        self.stored: dict[int, Tensor] = {}  # By the id of its copy.

    def convert(self, layer: nn.Module, *_: Any) -> None:
        undo = self.running.setdefault(layer, ExitStack())
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack))
        for own in map(vars, layer.modules()):
            for tensors in (own["_parameters"], own["_buffers"]):
                for name, stored in tensors.items():
                    if _is_narrow(stored):
                        undo.callback(tensors.__setitem__, name, stored)
                        tensors[name] = copy = _widened(stored, offloaded="_hf_hook" in own)
                        self.stored[id(copy)] = stored.detach()
                        undo.callback(self.stored.pop, id(copy), None)
            if exact := own.get("scalar_embed_scale"):  # Gemma's √d_model, whose buffer was rounded to 16 bits.
                undo.callback(own["_buffers"].__setitem__, "embed_scale", rounded := own["_buffers"]["embed_scale"])
                own["_buffers"]["embed_scale"] = torch.full_like(rounded, exact)

    def restore(self, layer: nn.Module, *_: Any) -> None:
        if undo := self.running.pop(layer, None):
            undo.close()

    def restore_all(self) -> None:
        """PyTorch calls no forward hook after a KeyboardInterrupt."""
        for layer in reversed(list(self.running)):
            self.restore(layer)

    def pack(self, tensor: Tensor) -> Any:
        """Autograd would keep every block's copy for the backward pass. It keeps the stored weight in its place."""
        stored = self.stored.get(id(tensor if tensor._base is None else tensor._base))
        return tensor.detach() if stored is None else (stored, tensor.size(), tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Each block, and each other module with weights. A bridge's component may read those of the module it wraps."""
    if isinstance(module, nn.ModuleList):
        yield from module
        return
    owner = module._modules.get("_original_component") or module
    if any(parameter is not None for parameter in owner._parameters.values()):
        yield module
    if owner is module:
        for child in module.children():
            yield from _layers(child)


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Every layer of a bridge or of a transformers model computes in float32 at least, however it is called."""
    roots = [model, model.original_model] if hasattr(model, "original_model") else [model]
    if model in _IN_FORCE or not any(map(_is_narrow, roots[-1].parameters())):
        yield
        return
    converter = _Converter()
    with ExitStack() as hooks:
        hooks.callback(converter.restore_all)
        hooks.callback(_IN_FORCE.discard, model)
        _IN_FORCE.add(model)
        for layer in {layer for root in roots for layer in _layers(root)}:
            hooks.enter_context(layer.register_forward_pre_hook(converter.convert))
            hooks.enter_context(layer.register_forward_hook(converter.restore, always_call=True))
        yield


class WidenedProducts(TorchFunctionMode):
    """For a user's own code, in which `x @ model.W_U` meets a float32 activation and a 16-bit weight."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in ("matmul", "einsum", "linear", "mm", "bmm", "mv", "dot"):
            args = tree_map(lambda x: x.float() if _is_narrow(x) else x, args)
        return func(*args, **(kwargs or {}))
