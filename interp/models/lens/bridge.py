"""Between a plain transformers model and a TransformerLens bridge, in both directions."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedModel

from interp.data.encoder import bos_use
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import fuse_activations, model_class, quiet, read_manifest
from interp.models.formats.text_models import MULTIMODAL
from interp.models.lens import own_tokenizer
from interp.models.lens.activation_cache import apply_gain_in_caches
from interp.models.lens.float32 import in_float32
from interp.models.lens.replaced_norms import call_replaced_norms
from interp.models.placement import is_spread, resident, rounding

__all__ = ["TransformerBridge"]

NO_HEAD = "has no language-model head (it was saved for another task), so it has no logits"
NOT_FINITE = "gives NaN or infinity on a few ordinary tokens, so its weights are damaged or have overflowed"
_ATTRIBUTE = "normscope_origin"


@dataclass(frozen=True)
class Origin:
    """Where a bridge came from."""

    name: str
    revision: str | None = None
    has_head: bool = True
    twin: dict[str, Any] | None = None  # The manifest, if normscope made it.
    folder: Path | None = None  # The checkpoint folder that it was read from.


def origin_of(bridge: TransformerBridge) -> Origin:
    if _ATTRIBUTE in vars(bridge):
        return vars(bridge)[_ATTRIBUTE]
    inner = getattr(bridge, "original_model", None)
    if not isinstance(inner, PreTrainedModel):
        raise NormscopeError(
            "This bridge wraps no transformers model: it comes from boot_native, or from another of TransformerLens's "
            "sources. The analyses need a checkpoint in transformers' format, opened by interp.load."
        )
    config = inner.config
    if config.model_type in MULTIMODAL:
        raise NormscopeError("This bridge holds a vision tower. Open the checkpoint's text model with interp.load.")
    if bridge.tokenizer is not None:
        own_tokenizer.mark_from_files(bridge.tokenizer)
    twin = read_manifest(Path(config.name_or_path)) if config.name_or_path else None
    return Origin(bridge.cfg.model_name, getattr(config, "_commit_hash", None), Architecture(config).has_head, twin)


def _refuse_logits(*_: object) -> None:
    raise UnsupportedError(f"This checkpoint {NO_HEAD}. Pass stop_at_layer= to read its activations.")


def check_tokens(architecture: Architecture) -> Int[Tensor, "1 position"]:
    """The few tokens on which two ways of running a model are compared."""
    return (torch.arange(3, 3 + min(8, architecture.context)) % architecture.config.vocab_size)[None]


def _disagree(ours: Float[Tensor, "*shape"], theirs: Float[Tensor, "*shape"]) -> bool:
    tolerance = max(1e-3, 30 * rounding(theirs.dtype, theirs.device))
    return not (ours.to(theirs.device) - theirs).abs().max() <= tolerance * theirs.abs().max()


@torch.no_grad()
def boot(module: Any, tokenizer: Any, origin: Origin, device: torch.device) -> TransformerBridge:
    """Move a transformers model to `device`, and wrap it. This takes it over: it can no longer be saved or used alone.

    A model that `device_map` has spread stays where it is.
    """
    if is_spread(module):
        device = resident(module.get_input_embeddings(), "weight").device
    else:
        module.to(device)
    probe = check_tokens(Architecture(module.config)).to(device)
    with in_float32(module):
        expected = module(probe, use_cache=False).logits
    if not expected.isfinite().all():
        raise NormscopeError(f"{origin.name} {NOT_FINITE}.")
    # TransformerLens would reload a named tokenizer, losing tokens that were added to it, and edits what it is given.
    use, tokenizer = bos_use(tokenizer), copy.deepcopy(tokenizer)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    module.config.architectures = [type(module).__name__]
    with quiet():
        bridge = TransformerBridge.boot_transformers("checkpoint", hf_model=module, tokenizer=tokenizer)
    own_tokenizer.mark(bridge.tokenizer, use)
    bridge.cfg.device = str(device)
    apply_gain_in_caches(bridge)
    call_replaced_norms(bridge, Architecture(module.config))
    bridge.cfg.model_name = origin.name
    bridge.eval()
    with in_float32(bridge):
        found = bridge(probe)
    if _disagree(found, expected):
        raise NormscopeError(
            f"TransformerLens does not reproduce the logits that transformers gives for {origin.name}."
        )
    if not origin.has_head:
        bridge.unembed.register_forward_pre_hook(_refuse_logits)
    vars(bridge)[_ATTRIBUTE] = origin
    return bridge


@torch.no_grad()
def unboot(bridge: TransformerBridge) -> Any:
    """A plain float32 copy, on the CPU, of a bridge in eval mode, with any edits to its weights."""
    source = bridge.original_model
    if is_spread(source):
        raise UnsupportedError("This bridge is spread by device_map. Pass its name or its folder instead.")
    config = copy.deepcopy(source.config)
    state = {
        name.replace("._original_component", ""): tensor
        for name, tensor in source.named_parameters(remove_duplicate=False)
    }
    # The bridge computes with its own q, k and v, which need not share memory with the fused matrix.
    for name in [name for name in state if name.endswith((".q.weight", ".q.bias"))]:
        stem, _, kind = name.rsplit(".", 2)
        fused = torch.cat([state[f"{stem}.{part}.{kind}"] for part in "qkv"])
        state[f"{stem}.c_attn.{kind}"] = fused.t()
    module = model_class(config).from_config(config, dtype=torch.float32).eval()
    module.load_state_dict({name: state[name] for name in module.state_dict()})
    fuse_activations(module)
    probe = check_tokens(Architecture(config))
    with in_float32(bridge):
        expected = bridge(probe.to(bridge.cfg.device))
    if _disagree(module(probe).logits, expected):
        raise NormscopeError("This bridge does not compute what its weights say. Remove its hooks, or load it afresh.")
    return module
