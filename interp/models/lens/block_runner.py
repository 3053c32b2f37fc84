"""Run part of a model: from a middle layer, in another order, or on a suffix of the tokens.

TransformerLens cannot: `start_at_layer` still runs every block, and reordering `blocks` changes nothing.
The bridge's own blocks are called here, so the user's hooks fire wherever a block runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.architecture.attention import AttentionInputs, KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import soft_cap
from interp.models.lens.bridge import TransformerBridge
from interp.models.module_hooks import call_to


@contextmanager
def _without_own_mask(attention: Any, keys: int) -> Iterator[None]:
    """The runner's mask is complete. A module's own would count a window in columns, where phrases share a row."""
    own = attention.bias
    attention.bias = own.new_ones(()).expand(1, 1, keys, keys)
    try:
        yield
    finally:
        attention.bias = own


class BlockRunner:
    """Get one from `Model.runner`, which checks it against the model's own forward pass."""

    def __init__(self, bridge: TransformerBridge, architecture: Architecture) -> None:
        self.bridge, self.architecture = bridge, architecture

    def embed(
        self,
        tokens: Int[Tensor, "row position"],
        real: Bool[Tensor, "row key"] | None = None,
        start: int = 0,
        *,
        token_type_ids: Int[Tensor, "row position"] | None = None,
    ) -> tuple[Residual, AttentionInputs]:
        """What the first block would read, for right-padded tokens that follow `start` earlier ones.

        `real` marks the keys that are not padding, the earlier ones included.
        """
        keys = torch.arange(start + tokens.shape[1], device=tokens.device)
        allowed = ((keys <= keys[start:, None]) | (not self.architecture.causal))[None, None]
        # Given positions and no mask, transformers would wait for the device to learn whether rows are packed.
        offset = {"position_ids": keys[None, start:], "attention_mask": allowed} if start else {}
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        args, options = call_to(self.bridge.blocks[0], self.bridge, tokens, use_cache=False, **offset, **segments)
        hidden = ~(allowed if real is None else allowed & real[:, None, None])
        rotary = options["position_embeddings"] if self.architecture.rotary else ()
        if types := self.architecture.rotary_types:
            rotary = [x for kind in types for x in self.bridge.rotary_emb(args[0], keys[None, start:], kind)]
        return args[0], AttentionInputs(hidden, rotary)

    def block(self, layer: int, residual: Residual, inputs: AttentionInputs, past: KeyValues | None = None) -> Residual:
        """One block. `past` holds this call's earlier keys and values, and is extended with the new ones."""
        inputs = inputs.of_layer(self.architecture, layer)
        mask = residual.new_zeros(inputs.hidden.shape).masked_fill_(inputs.hidden, torch.finfo(residual.dtype).min)
        options: dict[str, Any] = {"attention_mask": mask}
        if inputs.rotary:  # Without the angles, a rotary block gives wrong numbers and no error.
            options["position_embeddings"] = tuple(inputs.rotary)
        if past is not None:
            options[self.architecture.family.cache_argument] = past
        block, masks = self.bridge.blocks[layer], self.architecture.family.masks_by_column
        with _without_own_mask(block.attn.original_component, mask.shape[-1]) if masks else nullcontext():
            output = block(residual, **options)
        return (output[0] if isinstance(output, tuple) else output).to(residual.device)  # A device_map may move it.

    def logits(self, residual: Residual) -> Float[Tensor, "row position vocab"]:
        """The model's own head, with any hooks on it."""
        if self.architecture.causal:
            logits = self.bridge.unembed(self.bridge.ln_final(residual))
        else:
            logits = self.bridge.original_model.get_submodule(self.architecture.family.masked_head)(residual)
        logits = logits if self.architecture.logit_scale == 1 else logits * self.architecture.logit_scale
        return soft_cap(logits, self.architecture.logit_cap).to(residual.device)
