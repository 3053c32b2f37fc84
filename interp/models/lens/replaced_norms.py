"""Make a bridge compute what stands in a norm's place. Left alone, it computes a LayerNorm there and gives no error."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

from interp.errors import UnsupportedError
from interp.models.architecture.clamp import Clamp
from interp.models.architecture.description import Architecture
from interp.models.architecture.dyt import SQUASHES, DyT
from interp.models.architecture.norms import is_norm


class ReplacedNormBridge(NormalizationBridge):
    """`hook_scale` is the constant that the input is divided by: 1/α in a DyT, and else 1.

    `hook_normalized` is the output before the gain and the bias. Edits to both take effect. Any other module is called
    as it is, between `hook_in` and `hook_out`.
    """

    def forward(self, hidden_states: Float[Tensor, "*shape d_model"], **_: Any) -> Float[Tensor, "*shape d_model"]:
        x, module = self.hook_in(hidden_states), self.original_component
        if isinstance(module, DyT):
            scale = self.hook_scale(torch.ones_like(x[..., :1]) / module.alpha)
            y = self.hook_normalized(SQUASHES[module.squash](x / scale)) * module.weight
            return self.hook_out(y if module.bias is None else y + module.bias)
        if isinstance(module, Clamp):
            scaled = x / self.hook_scale(torch.ones_like(x[..., :1]))
            return self.hook_out(self.hook_normalized(scaled.clamp(module.low, module.high)) * module.weight)
        if isinstance(module, torch.nn.Identity):
            # Dividing makes a new tensor, so that an edit in place cannot reach the skip connection.
            return self.hook_out(self.hook_normalized(x / self.hook_scale(torch.ones_like(x[..., :1]))))
        return self.hook_out(module(x))


def _refuse_folding(*_: object, **__: object) -> None:
    raise UnsupportedError(
        "TransformerLens would fold and centre the weights as if this model had its architecture's usual norms, in "
        "their usual places. It does not, so its outputs would change."
    )


def _refuse_forks(wanted: bool) -> None:
    if wanted:
        raise UnsupportedError("TransformerLens would apply ln1 to each head's input, but this model's comes after.")


def call_replaced_norms(bridge: Any, architecture: Architecture) -> None:
    """Mend a bridge that has just been booted, and switch off what TransformerLens would then get wrong."""
    norms = [module for module in bridge.modules() if isinstance(module, NormalizationBridge)]
    replaced = [norm for norm in norms if not is_norm(norm.original_component)]
    for norm in replaced:
        norm.__class__ = ReplacedNormBridge  # In place, because the bridge's registry holds its hook points.
    if replaced or architecture.own_format:
        vars(bridge).update(enable_compatibility_mode=_refuse_folding, process_weights=_refuse_folding)
    if architecture.causal and architecture.post_norm:
        vars(bridge).update(set_use_split_qkv_input=_refuse_forks, set_use_attn_in=_refuse_forks)
        for block in bridge.blocks:
            block.mlp_reads_resid_directly = True
            block._teardown_capture_hooks()
