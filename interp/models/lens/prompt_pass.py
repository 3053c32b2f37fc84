"""Everything that one forward pass over one prompt computes, for looking at that prompt."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture.block import Normalise
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import Unembed
from interp.models.lens.bridge import NO_HEAD
from interp.models.lens.hooks import Hook
from interp.models.lens.model import Model

_SITES = ("v", "pattern", "z", "mlp_out", "resid_post")


@dataclass(frozen=True)
class PromptPass:
    """A causal model's activations for one prompt. Values that heads share are repeated for each of them."""

    residuals: Float[Tensor, "depth position d_model"]  # The embeddings, and then each block's output.
    patterns: list[Float[Tensor, "head query key"]]
    values: Float[Tensor, "layer position head d_head"]
    z: Float[Tensor, "layer position head d_head"]
    mlp_outputs: Float[Tensor, "layer position d_model"]
    unembed: Unembed


def run_prompt(model: Model, tokens: Int[Tensor, " position"]) -> PromptPass:
    """Run the model once. The unembedding is checked against this pass's own logits, so it needs no second pass."""
    if not model.origin.has_head:
        raise UnsupportedError(f"{model.origin.name} {NO_HEAD}.")
    model.refuse_hooks_on_head()
    seen: dict[str, list[Tensor]] = {site: [] for site in _SITES}

    def reader(site: str) -> Hook:
        return lambda tensor: seen[site].append(precise(tensor)[0].clone())

    with ExitStack() as hooks:
        hooks.enter_context(model.hook("resid_pre", 0, reader("resid_post")))
        for layer in range(model.n_layers):
            for site in _SITES:
                hooks.enter_context(model.hook(site, layer, reader(site)))
        own = precise(model.bridge(tokens[None], use_cache=False, logits_to_keep=1)[0, -1])

    unembed = Unembed.scaled(LinearMap.of(model.bridge.unembed.original_component), model.architecture)
    model.require_match("its logits", own, unembed(Normalise(model.final_norm)(seen["resid_post"][-1][-1])))
    shape = (model.n_layers, len(tokens), -1, model.architecture.d_head)
    values, z = (torch.stack(seen[site]).reshape(shape) for site in ("v", "z"))
    values = values.repeat_interleave(model.n_heads // values.shape[2], 2)
    return PromptPass(
        torch.stack(seen["resid_post"]), seen["pattern"], values, z, torch.stack(seen["mlp_out"]), unembed
    )
