"""Run part of a model: from a middle layer, in another order, or on a suffix of the tokens.

TransformerLens cannot: `start_at_layer` still runs every block, and reordering `blocks` changes nothing.
The bridge's own blocks are called here, so the user's hooks fire wherever a block runs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.lens.model import Model
from interp.removal.editable_model import call_to

Residual = Float[Tensor, "row position d_model"]


@dataclass
class KeyValues:
    """One block call's keys and values. Extending them makes new tensors, so a shallow copy shares a prefix safely."""

    keys: Float[Tensor, "row kv_head position d_head"] | None = None
    values: Float[Tensor, "row kv_head position d_head"] | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The part of transformers' cache interface that the bridge's attention calls."""
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values


@dataclass(frozen=True)
class Frame:
    """What a block needs beside the residual. Without `rotary`, a rotary block gives wrong numbers and no error."""

    mask: Float[Tensor, "#row 1 query key"]
    rotary: tuple[Float[Tensor, "#row query d_rotary"], Float[Tensor, "#row query d_rotary"]] | None


class BlockRunner:
    def __init__(self, model: Model) -> None:
        self.model, self.bridge = model, model.bridge

    def embed(
        self,
        tokens: Int[Tensor, "row position"],
        real: Bool[Tensor, "row key"] | None = None,
        start: int = 0,
        *,
        token_type_ids: Int[Tensor, "row position"] | None = None,
    ) -> tuple[Residual, Frame]:
        """What the first block would read, for right-padded tokens that follow `start` earlier ones.

        `real` marks the keys that are not padding, the earlier ones included.
        """
        keys = torch.arange(start + tokens.shape[1], device=tokens.device)
        offset = {"position_ids": keys[None, start:]} if start else {}
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        args, options = call_to(self.bridge.blocks[0], self.bridge, tokens, use_cache=False, **offset, **segments)
        allowed = (keys <= keys[start:, None]) | (not self.model.family.causal)
        allowed = allowed[None, None] if real is None else allowed & real[:, None, None]
        mask = args[0].new_zeros(allowed.shape).masked_fill(~allowed, torch.finfo(args[0].dtype).min)
        return args[0], Frame(mask, options["position_embeddings"] if self.model.family.rotary else None)

    def block(self, layer: int, residual: Residual, frame: Frame, past: KeyValues | None = None) -> Residual:
        """One block. `past` holds this call's earlier keys and values, and is extended with the new ones."""
        options: dict[str, Any] = {"attention_mask": frame.mask}
        if frame.rotary is not None:
            options["position_embeddings"] = frame.rotary
        if past is not None:
            options[self.model.family.cache_argument] = past
        output = self.bridge.blocks[layer](residual, **options)
        return output[0] if isinstance(output, tuple) else output

    def logits(self, residual: Residual) -> Float[Tensor, "row position vocab"]:
        """The model's own head, with any hooks on it."""
        if self.model.family.causal:
            return self.bridge.unembed(self.bridge.ln_final(residual))
        return self.bridge.original_model.get_submodule(self.model.family.masked_head)(residual)
