"""Each variation on GPT-2's or Llama's block, run from its description, against plain transformers in float64."""

import numpy as np
import pytest
import tiny
import torch

import analyses
import interp
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Visitor
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model

TOKENS = torch.randint(5, tiny.VOCAB, (2, 11), generator=torch.Generator().manual_seed(0))
NORMS = [("ln1", "attention", "before"), ("attn.q_norm", "attention", "q"), ("attn.k_norm", "attention", "k")]
NORMS += [("ln1_post", "attention", "after"), ("ln2", "mlp", "before"), ("ln2_post", "mlp", "after")]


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


@pytest.mark.parametrize("family", [*tiny.VARIANTS, "granite"])
@torch.no_grad()
def test_the_description_gives_the_logits_of_transformers(bridge, family):
    model, expected = Model(bridge(family)), tiny.plain(family).double()(TOKENS).logits
    final, seen = described_pass(model)
    close(model.readout.logits(final[0]).log_softmax(-1), expected[0].log_softmax(-1))
    close(model.runner.logits(final), expected)
    normed = model.bridge.ln_final(final)
    close(model.unembed.precise()(normed), expected)
    close(model.unembed.at(normed, TOKENS), expected.gather(2, TOKENS[..., None])[..., 0])
    assert [*seen.norms, "ln_final"] == list(model.norms)


@pytest.mark.parametrize("family", [*tiny.VARIANTS, "granite"])
@torch.no_grad()
def test_each_site_is_the_same_tensor_in_the_description_and_the_bridge(bridge, family):
    model = Model(bridge(family))
    cache = model.bridge.run_with_cache(TOKENS)[1]
    for (site, layer), x in described_pass(model)[1].sites.items():
        close(cache[f"blocks.{layer}.{model.architecture.sites[site]}"].flatten(2), x)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2", "olmo2", "granite", "granite4"])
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


def read_by_norms(family, text):
    """What each norm of a plain model reads and gives, as [position, *head, width], by its name in the bridge."""
    model, found = tiny.plain(family).double(), {}
    family = Architecture(model.config).family
    paths = {"ln_final": "model.norm"}
    for layer in range(tiny.LAYERS):
        for name, branch, place in NORMS:
            if path := getattr(family, branch).norms.get(place):
                paths[f"blocks.{layer}.{name}"] = f"model.layers.{layer}.{path}"
    for name, path in paths.items():

        def read(norm, args, name=name):
            x = args[0][0]
            found[name] = (x.transpose(0, 1) if x.ndim == 3 and family.gain_offset else x), norm.weight.detach()

        model.get_submodule(path).register_forward_pre_hook(read)
    with torch.no_grad():
        model(tiny.ids(text))
    return found


@pytest.mark.parametrize("family", ["gemma3", "olmo2"])
def test_the_analyses_of_norms_cover_those_inside_a_branch(bridge, family):
    read, model = read_by_norms(family, tiny.P), bridge(family)
    described = interp.describe(model).norms.set_index("norm")
    fits = analyses.norm_curves(model, [tiny.P], bos=False).tables["fits"].query("positions == 'all'").set_index("norm")
    assert set(described.index) == set(fits.index) == set(read)
    for name, (x, weight) in read.items():
        scale = (x.square().mean(-1, keepdim=True) + model.original_model.config.rms_norm_eps).sqrt()
        slope = np.polyfit(x.flatten(), (x / scale).flatten(), 1)[0]
        expected = [(weight + (family == "gemma3")).median(), slope, (-scale.log().mean()).exp()]
        found = [described.loc[name, "gain"], *fits.loc[name, ["line_slope", "inverse_scale"]]]
        np.testing.assert_allclose(found, expected, rtol=1e-5)

    result = analyses.first_token_norms(model, [tiny.P], bos=False)
    lengths = result.tables["branches"].query("layer == 1").set_index(["site", "positions"])["length"]
    for site, name in {"Keys": "attn.k_norm", "Queries": "attn.q_norm", "MLP output": "ln2_post"}.items():
        expected = read[f"blocks.1.{name}"][0].flatten(1).norm(dim=-1)
        found = lengths[site][["position 0", "later positions"]]
        np.testing.assert_allclose(found, [expected[0], expected[1:].mean()], rtol=1e-5)
    assert result.plot("branches").data


@pytest.mark.parametrize("family", ["gemma3", "olmo2"])
@torch.no_grad()
def test_dyt_takes_the_place_of_every_new_norm(family, tmp_path):
    module = interp.to_dyt(tiny.plain(family)).double()
    expected = module(TOKENS).logits
    model = Model(interp.load(interp.save_converted(module, tiny.tokenizer(), tmp_path / "dyt"), dtype="float64"))
    assert model.norm_state == "dyt"
    close(model.bridge(TOKENS), expected)
    close(model.runner.logits(described_pass(model)[0]), expected)
    with pytest.raises(interp.NormscopeError, match="DyT"):
        model.block(0).head_outputs(torch.ones(1, tiny.HEADS, model.architecture.d_head))


def test_gemma_gets_a_bos_unless_told_not_to(bridge):
    default, on, off = (analyses.confidence(bridge("gemma2"), [tiny.P], bos=bos) for bos in (None, True, False))
    assert default.summary.equals(on.summary)
    assert not default.summary.equals(off.summary)
    assert [any("has none" in note for note in result.notes) for result in (default, off)] == [False, True]


def test_large_gains_after_a_branch_are_not_taken_for_the_ln_free_format(tmp_path):
    module = tiny.plain("gemma3")
    module.model.layers[2].post_feedforward_layernorm.weight.data.fill_(3000)
    assert Model(interp.load(tiny.save(module, tmp_path))).norm_state == "live"


def test_gpt_neos_window_counts_positions_where_phrases_share_a_row(folder):
    """With a hook, the model's own blocks run, and they have a mask of their own."""
    model, pair = interp.load(folder("neo"), dtype="float64"), {"clean": tiny.P, "answer": [" Anna", " the river rose"]}
    expected = analyses.score(model, [pair], metric="log_probability").summary
    model.add_hook("blocks.0.hook_mlp_out", lambda tensor, hook: None)
    found = analyses.score(model, [pair], metric="log_probability").summary
    np.testing.assert_allclose(found["value"], expected["value"], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_local_experts": 2}, "num_local_experts=2"),
        ({"layer_types": ["attention", "mamba", "attention"]}, "Mamba"),
    ],
)
def test_a_granite_with_experts_or_mamba_is_refused_from_its_configuration_alone(tmp_path, change, cause):
    tiny.config("granite4", **change).save_pretrained(tmp_path)
    with pytest.raises(interp.NormscopeError, match=cause):
        interp.load(tmp_path)


@pytest.mark.slow
def test_a_granite_may_have_no_positions(bridge):
    assert Model(bridge("granite4", position_embedding_type="nope")).blocks_match


@pytest.mark.parametrize("family", ["neo", "granite", "granite4"])
def test_a_twin_of_a_family_that_the_recipes_do_not_cover_is_refused(folder, family):
    with pytest.raises(interp.NormscopeError, match="do not cover its family"):
        interp.load(f"{folder(family)}:ln-free")


def test_under_longrope_the_batch_changes_no_number():
    """The second prompt is short, but its answer takes it past the threshold."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 8}
    plain = tiny.plain("llama", rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": 8.0} | factors)
    model = interp.load(plain, tokenizer=tiny.tokenizer(), dtype="float64")
    texts = [" Mary John" * count for count in (2, 3, 4, 5, 8)]
    losses = analyses.confidence(model, texts).tables["documents"]["loss"].tolist()
    assert losses == pytest.approx([plain(tiny.ids(x), labels=tiny.ids(x)).loss.item() for x in texts], rel=1e-5)
    pairs = [{"clean": text, "answer": " Mary" * (4 if text == texts[1] else 1)} for text in texts]
    together, alone = (analyses.score(model, pairs, metric="log_probability", batch_size=size) for size in (5, 1))
    assert together.tables["pairs"]["clean"].tolist() == pytest.approx(alone.tables["pairs"]["clean"].tolist())
