"""Open a transformers model that is already in memory. A bridge takes its model over, so it is given a copy."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.models.architecture.norms import check_ln_free_dtype
from interp.models.formats import checkpoint
from interp.models.formats.converted import stock_like
from interp.models.lens.bridge import Origin, TransformerBridge, boot
from interp.models.memory import room_for
from interp.models.placement import is_spread


def name_of(model: Any) -> str:
    return model.name_or_path or type(model).__name__


def check_object(model: Any) -> None:
    Architecture(model.config)
    if any("_original_component" in name for name, _ in model.named_modules()):
        raise NormscopeError(f"A TransformerBridge has taken this {type(model).__name__} over. Pass the bridge.")
    if getattr(model.config, "quantization_config", None):
        raise NormscopeError(f"{name_of(model)} is quantised. The analyses need its floating-point weights.")
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise NormscopeError(
            f"{name_of(model)} has a LoRA adapter. Pass its folder, or call peft's merge_and_unload()."
        )
    if any(parameter.is_meta for parameter in model.parameters()) and not is_spread(model):
        raise NormscopeError(f"{name_of(model)} has weights on the meta device, which holds no values.")


def _with_language_head(module: Any) -> tuple[Any, bool]:
    """The model in the class that a bridge wraps, and whether that class's head is the model's own."""
    module.config.architectures = [type(module).__name__]
    kind = checkpoint.model_class(module.config)
    if isinstance(module, kind._model_mapping[type(module.config)]):
        return module, True
    if is_spread(module):
        raise NormscopeError(f"Load a model that device_map spreads with {kind.__name__}, or pass its name.")
    wrapper, prefix = stock_like(module.config, kind, module.dtype), module.base_model_prefix
    for name, parameter in wrapper.named_parameters(remove_duplicate=False):
        if not name.startswith(f"{prefix}."):
            parameter.detach().zero_()
    setattr(wrapper, prefix, module.base_model)
    wrapper.tie_weights()
    return wrapper, module is module.base_model and Architecture(module.config).has_head


@dataclass(frozen=True)
class InMemory:
    """A user's model, with its tokenizer. With no `device` or `dtype`, the copy has the model's own."""

    model: Any
    tokenizer: Any
    device: torch.device | None
    dtype: torch.dtype | None
    share_weights: bool  # For a bridge that nobody edits. It then takes no more memory.

    @property
    def name(self) -> str:
        return name_of(self.model)

    @property
    def config(self) -> Any:
        return self.model.config

    def manifest(self) -> dict[str, Any] | None:
        """What a twin says of how it was made, if the model was loaded from a twin's folder."""
        return checkpoint.read_manifest(Path(self.model.name_or_path)) if self.model.name_or_path else None

    def _copy(self) -> Any:
        def copied(weight: nn.Parameter) -> nn.Parameter:
            moved = weight.detach().to(self.device, self.dtype, copy=not self.share_weights)
            return nn.Parameter(moved, weight.requires_grad)

        return copy.deepcopy(self.model, {id(weight): copied(weight) for weight in self.model.parameters()})

    def open(self) -> TransformerBridge:
        if is_spread(self.model) and (self.device or self.dtype):
            raise NormscopeError(f"{self.name} is spread by device_map, so its device and dtype cannot be changed.")
        if Architecture(self.config).ln_free:
            check_ln_free_dtype(self.dtype or self.model.dtype)
        device, dtype = self.device or self.model.device, self.dtype or self.model.dtype
        shared = self.share_weights and (device, dtype) == (self.model.device, self.model.dtype)
        copied = 0 if shared or is_spread(self.model) else self.model.num_parameters()
        with room_for(self.name, copied, dtype, device):
            module, has_head = _with_language_head(self._copy())
        checkpoint.fuse_activations(module)
        origin = Origin(self.name, getattr(self.config, "_commit_hash", None), has_head, self.manifest())
        return boot(module.eval(), self.tokenizer, origin, device)
