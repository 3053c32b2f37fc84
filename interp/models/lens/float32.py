"""Run a bridge in float32 although its weights are stored in 16 bits, holding one block's float32 copy at a time.

An effect is a small difference between two runs. In bfloat16 their rounding is as large as most effects.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from interp.models.lens.bridge import TransformerBridge


class _Converter:
    """Puts float32 copies in the place of a module's parameters while it runs. The parameters are never written to."""

    def __init__(self) -> None:
        self.replaced: list[tuple[nn.Module, str, Any]] = []
        self.stored: dict[int, Tensor] = {}  # By the id of its copy.

    def convert(self, module: nn.Module, *_: Any) -> None:
        for part in module.modules():
            for name, parameter in part._parameters.items():
                if parameter is not None and parameter.is_floating_point():
                    self.replaced.append((part, name, parameter))
                    vars(part)["_parameters"][name] = copy = parameter.detach().float()
                    if copy.dtype != parameter.dtype:
                        self.stored[id(copy)] = parameter.detach()

    def restore(self, *_: Any) -> None:
        while self.replaced:
            part, name, parameter = self.replaced.pop()
            part._parameters[name] = parameter
        self.stored.clear()

    def pack(self, tensor: Tensor) -> Any:
        """Autograd would keep every block's copy for the backward pass. It keeps the stored weight in its place."""
        stored = self.stored.get(id(tensor if tensor._base is None else tensor._base))
        return tensor.detach() if stored is None else (stored, tensor.size(), tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])


@contextmanager
def in_float32(bridge: TransformerBridge) -> Iterator[None]:
    """The embeddings' outputs, the blocks and the outer norms are in float32. The unembedding is left as it is."""
    if bridge.embed.weight.dtype.itemsize >= 4:
        yield
        return
    converter, parts = _Converter(), dict(bridge.named_children())
    with ExitStack() as hooks:
        hooks.callback(converter.restore)
        for name in parts.keys() & {"embed", "pos_embed", "token_type_embed"}:
            hooks.enter_context(parts[name].register_forward_hook(lambda _, __, output: output.float()))
        for module in [*bridge.blocks, *(parts[name] for name in parts.keys() & {"embed_ln", "ln_final"})]:
            hooks.enter_context(module.register_forward_pre_hook(converter.convert))
            hooks.enter_context(module.register_forward_hook(converter.restore, always_call=True))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(converter.pack, converter.unpack))
        yield
