"""Make the attribution helpers of TransformerLens's `ActivationCache` right on the bridges that normscope loads.

They centre and scale a stack of residuals, and take the norm's gain to have been folded into the matrix that follows.
These bridges keep their weights as stored, so the gain is applied here. Then `stack @ model.W_U` and `logit_attrs`
give each component's share of the logits.

The methods are wrapped on the class, because users also build caches themselves. Any other model's cache is unchanged.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache

from interp.errors import UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.lens.replaced_norms import ReplacedNormBridge
from interp.models.placement import resident

_MARK = "normscope_applies_gain"
_INSTEAD = "analyses.direct_effect measures what each component adds to the logits, or says why it cannot."


def _require_summed_stream(cache: Any) -> None:
    if Architecture(cache.model.original_model.config).post_norm:
        raise UnsupportedError(
            f"This model normalises its residual stream after each branch, so the stream is no sum of parts. {_INSTEAD}"
        )


def _is_final(cache: Any, layer: int | None) -> bool:
    return layer in (None, -1, cache.model.cfg.n_layers)


def _is_absent(norm: Any) -> bool:
    return isinstance(norm.original_component, torch.nn.Identity)


def _gain(cache: Any, layer: int | None, mlp_input: bool) -> Float[Tensor, " #d_model"] | None:
    """The gain of the norm that reads the stream at this place. None if there is no such norm."""
    _require_summed_stream(cache)
    name = "ln_final" if _is_final(cache, layer) else f"blocks.{layer}.ln{1 + bool(mlp_input)}"
    owner, _, last = name.rpartition(".")
    if (norm := getattr(cache.model.get_submodule(owner), last, None)) is None:
        return None
    if isinstance(norm, ReplacedNormBridge):
        if _is_absent(norm) and name == "ln_final":
            return None
        raise UnsupportedError(
            f"{name} is a {type(norm.original_component).__name__}, which TransformerLens would treat as a norm with a "
            f"cached scale. {_INSTEAD}"
        )
    weight = resident(norm.original_component, "weight")
    return weight + 1 if norm.uses_weight_offset else weight


def _apply_ln_to_stack(method: Callable[..., Any], given: dict[str, Any]) -> Any:
    cache, layer = given["self"], given["layer"]
    if given["recompute_ln"] and _is_final(cache, layer):  # It calls the norm itself, with its gain and its bias.
        return method(**given)
    gain, scaled = _gain(cache, layer, given["mlp_input"]), method(**given)
    return scaled if gain is None else scaled * gain.to(scaled.device)


def _project_neurons(method: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`stack_neuron_results` applies the norm by itself when it is given directions to project onto."""
    gain, directions = _gain(given["self"], given["layer"], given["mlp_input"]), given["project_2d"]
    return method(**given | ({} if gain is None else {"project_2d": gain[:, None].to(directions.device) * directions}))


def _uses_ln_centering(method: Callable[..., Any], given: dict[str, Any]) -> bool:
    cache = given["self"]
    return method(**given) and not (_is_final(cache, given["layer"]) and _is_absent(cache.model.ln_final))


def _decompose(method: Callable[..., Any], given: dict[str, Any]) -> Any:
    _require_summed_stream(given["self"])
    return method(**given)


_REPLACEMENTS = {
    "apply_ln_to_stack": _apply_ln_to_stack,
    "_stack_neuron_results_apply_ln_projected": _project_neurons,
    "_uses_ln_centering": _uses_ln_centering,
    "decompose_resid": _decompose,
    "get_full_resid_decomposition": _decompose,
}


def _on_marked_models(method: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.model, _MARK, False):
            return method(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        return replacement(method, bound.arguments)

    return call


@cache
def _wrap_methods() -> None:
    for name, replacement in _REPLACEMENTS.items():
        setattr(ActivationCache, name, _on_marked_models(getattr(ActivationCache, name), replacement))


def apply_gain_in_caches(bridge: Any) -> None:
    """Have every cache of this bridge, and of its copies, apply the norms' gains."""
    _wrap_methods()
    vars(bridge)[_MARK] = True
