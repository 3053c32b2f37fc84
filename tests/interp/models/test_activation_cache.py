"""TransformerLens's attribution helpers on a bridge from `interp.load`, against the model's own logits."""

import copy

import pytest
import tiny
import torch
from transformer_lens import ActivationCache
from transformer_lens.model_bridge import TransformerBridge

import interp

TOKENS = tiny.ids(tiny.P)
RIGHT, WRONG = 7, 11
close = lambda a, b: torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4)  # noqa: E731


def logit_difference(model, cache):
    """What the residual stream adds to it, without the biases. It is taken before any soft cap."""
    normed = model.ln_final(cache["resid_post", -1]) - model.ln_final(torch.zeros_like(cache["resid_post", -1]))
    return normed[0, -1] @ (model.W_U[:, RIGHT] - model.W_U[:, WRONG])


def attributions(cache, stack):
    return cache.logit_attrs(stack, RIGHT, WRONG, pos_slice=-1)


@pytest.mark.parametrize("family", [*tiny.CAUSAL, "gemma3", "olmo2"])
@torch.no_grad()
def test_every_route_adds_up_to_the_logit_difference(bridge, family):
    model = bridge(family)
    _, cache = model.run_with_cache(TOKENS)
    expected, direction = logit_difference(model, cache), model.W_U[:, RIGHT] - model.W_U[:, WRONG]
    last = {"pos_slice": -1, "apply_ln": True}
    close(attributions(cache, cache.decompose_resid(pos_slice=-1)).sum(), expected)
    close((cache.stack_head_results(incl_remainder=True, **last) @ direction).sum(), expected)
    close(cache.stack_neuron_results(-1, incl_remainder=True, project_output_onto=direction, **last).sum(), expected)
    whole = cache.get_full_resid_decomposition(**last) @ direction
    close(whole.sum(), expected)
    close(cache.get_full_resid_decomposition(project_output_onto=direction, **last), whole)
    close(cache.accumulated_resid(**last)[-1], cache["ln_final.hook_out"][:, -1])


@torch.no_grad()
def test_a_heads_attribution_is_its_direct_effect_in_an_ln_free_model(bridge):
    model, plain = bridge("gpt2-ln-free"), tiny.plain("gpt2-ln-free").double()
    _, cache = model.run_with_cache(TOKENS)
    written = cache["z", 1][:, -1, 2] @ plain.transformer.h[1].attn.c_proj.weight[16:24]
    final = cache["resid_post", -1][:, -1]
    lost = plain.lm_head(plain.transformer.ln_f(final)) - plain.lm_head(plain.transformer.ln_f(final - written))
    # A cache that the user builds, on a copy of the bridge, is mended too.
    own = ActivationCache(dict(cache.cache_dict), copy.deepcopy(model))
    close(attributions(own, own.stack_head_results(pos_slice=-1))[tiny.HEADS + 2], lost[:, RIGHT] - lost[:, WRONG])


@torch.no_grad()
def test_a_middle_layers_norm_has_its_own_gain(bridge):
    model = bridge()
    _, cache = model.run_with_cache(TOKENS)
    for mlp_input, norm in ((False, "ln1"), (True, "ln2")):
        parts = cache.decompose_resid(1, mlp_input=mlp_input, apply_ln=True)
        close(parts.sum(0) + getattr(model.blocks[1], norm).bias, cache[f"blocks.1.{norm}.hook_out"])


@torch.no_grad()
def test_the_gain_is_applied_once_in_compatibility_mode_and_with_no_norm(folder, bridge, tmp_path):
    compatible = interp.load(folder())
    compatible.enable_compatibility_mode(disable_warnings=True)
    plain = tiny.plain()
    plain.transformer.ln_f = torch.nn.Identity()
    for model in (compatible, interp.load(plain, tokenizer=folder())):
        _, cache = model.run_with_cache(TOKENS)
        close(attributions(cache, cache.decompose_resid(pos_slice=-1)).sum(), logit_difference(model, cache))


def test_a_model_with_no_such_attribution_is_refused(bridge, folder):
    for model in (bridge("bert"), interp.load(interp.to_dyt(tiny.plain()), tokenizer=folder())):
        _, cache = model.run_with_cache(TOKENS)
        with pytest.raises(interp.NormscopeError, match="direct_effect"):
            attributions(cache, cache.stack_head_results(pos_slice=-1))


@torch.no_grad()
def test_upstream_leaves_the_gain_out_and_other_bridges_are_not_touched(bridge):
    """If this fails, TransformerLens applies the gain itself, and `activation_cache` would apply it twice."""
    loaded = bridge(dtype="float32")
    own = TransformerBridge.boot_transformers("tiny", hf_model=tiny.plain(), tokenizer=tiny.tokenizer())
    ours, theirs = (model.run_with_cache(TOKENS)[1].decompose_resid(apply_ln=True) for model in (loaded, own))
    close(ours, theirs * loaded.ln_final.weight)
