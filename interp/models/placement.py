"""Where a model's weights are, and how its device rounds. A `device_map` can spread them, or leave them on disk."""

from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

#: The spacing of numbers near 1 in the formats to which a device may round the inputs of a float32 matrix product.
_REDUCED = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def is_spread(module: nn.Module) -> bool:
    """Whether accelerate moves activations or weights between devices as this transformers model runs."""
    return any("_hf_hook" in vars(child) for child in module.modules())


def resident(module: Any, name: str) -> Tensor:
    """A module's weight with its values. An offloaded one is read from where it is kept, to where it computes."""
    tensor = getattr(module, name)
    if tensor is None or not (tensor.is_meta and has_offloaded_params(module)):
        return tensor
    return module._hf_hook.weights_map[name].to(module._hf_hook.execution_device, tensor.dtype)


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The relative rounding of a matrix product. With TF32 on, float32's is that of float16."""
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return _REDUCED.get(backend.matmul.fp32_precision, torch.finfo(dtype).eps)
