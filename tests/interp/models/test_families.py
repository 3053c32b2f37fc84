"""Each variation on Llama's block, run from its description, against plain transformers in float64."""

import pytest
import tiny
import torch

from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Visitor
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model

TOKENS = torch.randint(5, tiny.VOCAB, (2, 11), generator=torch.Generator().manual_seed(0))


class Recorder(Visitor):
    def __init__(self):
        self.sites, self.norms = {}, []

    def site(self, name, layer, x):
        self.sites[name, layer] = x
        return x

    def step(self, name, layer, step, *inputs):
        self.norms += [f"blocks.{layer}.{name}"] * (step.kind == "norms")
        return step(*inputs)


def described_pass(model):
    (x, inputs), seen = model.runner.embed(TOKENS), Recorder()
    for layer in range(tiny.LAYERS):
        x = model.block(layer)(x, inputs, KeyValues(), seen)
    return x, seen


def close(found, expected):
    """transformers computes an RMSNorm, the rotary angles and the softmax in float32, whatever the model's dtype."""
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("family", tiny.VARIANTS)
@torch.no_grad()
def test_the_description_gives_the_logits_of_transformers(bridge, family):
    model, expected = Model(bridge(family)), tiny.plain(family).double()(TOKENS).logits
    final, seen = described_pass(model)
    close(model.readout.logits(final[0]).log_softmax(-1), expected[0].log_softmax(-1))
    close(model.runner.logits(final), expected)
    normed = model.bridge.ln_final(final)
    close(model.unembed(normed), expected)
    close(model.unembed.at(normed, TOKENS), expected.gather(2, TOKENS[..., None])[..., 0])
    assert [*seen.norms, "ln_final"] == list(model.norms)


@pytest.mark.parametrize("family", tiny.VARIANTS)
@torch.no_grad()
def test_each_site_is_the_same_tensor_in_the_description_and_the_bridge(bridge, family):
    model = Model(bridge(family))
    cache = model.bridge.run_with_cache(TOKENS)[1]
    for (site, layer), x in described_pass(model)[1].sites.items():
        close(cache[f"blocks.{layer}.{model.architecture.sites[site]}"].flatten(2), x)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2", "olmo2"])
@torch.no_grad()
def test_the_parts_of_the_stream_add_up_to_the_logit(bridge, family):
    model = Model(bridge(family))
    final, seen = described_pass(model)
    parts = [seen.sites["resid_pre", 0][0]]
    for block in map(model.block, range(tiny.LAYERS)):
        z = seen.sites["z", block.layer][0].unflatten(-1, (tiny.HEADS, -1))
        parts += [*block.head_outputs(z).unbind(1), block.attention_bias(z), seen.sites["mlp_out", block.layer][0]]
    (direction, bias), norm = model.readout.linearised(final[0], TOKENS[0]), model.final_norm
    total = (norm.centre(torch.stack(parts)) * direction / norm.scale(final[0])).sum((0, 2)) + bias
    logits = tiny.plain(family).double()(TOKENS).logits[0]
    logits = logits if model.readout.cap else logits - logits.mean(-1, keepdim=True)
    close(total, logits.gather(1, TOKENS[0, :, None])[:, 0])


def test_a_window_that_the_family_ignores_is_ignored():
    assert Architecture(tiny.config("llama", sliding_window=16)).window(0) is None
