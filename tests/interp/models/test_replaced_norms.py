"""Models whose norms were replaced, moved or left out: their bridges, and the analyses on them."""

import copy
import functools
import json

import pytest
import tiny
import tiny_lab
import torch
import transformers
from literal_patching import SHORT, Literal, table
from paths import FORMATS
from torch import nn

import analyses
import interp
from interp.models.architecture.clamp import Clamp

TOKENS = tiny.ids(tiny.P)
FORMATS = FORMATS


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def load(variant):
        raw = tiny_lab.small(variant)
        folder = tiny_lab.save(raw, tmp_path_factory.mktemp(variant))
        return raw.double(), interp.load(folder, dtype="float64", device="cpu")

    return load


def close(ours, theirs, tolerance=1e-10):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("variant", tiny_lab.VARIANTS)
@torch.no_grad()
def test_the_bridge_equals_the_raw_module_at_every_block(opened, variant):
    raw, bridge = opened(variant)
    logits, cache = bridge.run_with_cache(TOKENS)
    close(logits, raw(TOKENS))
    x = raw.embedded(TOKENS)
    for layer, block in enumerate(raw.blocks):
        close(cache[f"blocks.{layer}.hook_resid_pre"], x)
        close(cache[f"blocks.{layer}.hook_resid_post"], x := block(x))
    close(copy.deepcopy(bridge)(TOKENS), logits)


@torch.no_grad()
def test_a_dyts_hooks_hold_what_it_uses_and_take_edits(opened):
    raw, bridge = opened("dyt")
    _, cache = bridge.run_with_cache(TOKENS)
    alpha = raw.ln_final.alpha
    close(cache["ln_final.hook_scale"], (1 / alpha).expand(*TOKENS.shape, 1))
    close(cache["ln_final.hook_normalized"], (alpha * cache["ln_final.hook_in"]).tanh())
    edited = copy.deepcopy(raw)
    edited.ln_final.alpha /= 2
    close(bridge.run_with_hooks(TOKENS, fwd_hooks=[("ln_final.hook_scale", lambda x, hook: 2 * x)]), edited(TOKENS))


@pytest.mark.parametrize("variant", ["dyt", "sigmoid", "identity", "fixup"])
@torch.no_grad()
def test_direct_effect_equals_taking_each_head_out_of_the_final_residual(opened, variant):
    raw, bridge = opened(variant)
    result, (logits, cache) = analyses.direct_effect(bridge, [tiny.P]), bridge.run_with_cache(TOKENS)

    def logit(logits):
        return (logits - logits.mean(-1, keepdim=True))[0, :-1].gather(1, TOKENS[0, 1:, None]).mean().item()

    final = cache["ln_final.hook_in"]
    for row in result.tables["heads"].itertuples():
        written = cache[f"blocks.{row.layer}.attn.hook_z"][:, :, row.head] @ bridge.W_O[row.layer, row.head]
        without = raw.unembed(raw.ln_final(final - written))
        assert row.direct_effect == pytest.approx(logit(logits) - logit(without), abs=1e-10)
        if variant == "dyt":
            held = raw.ln_final.weight * (raw.ln_final.alpha * final).tanh() / final
            assert row.dla == pytest.approx(logit((held * written) @ raw.unembed.weight.T), abs=1e-10)
    assert result.tables["parts"]["dla"].sum() == pytest.approx(logit(logits), abs=1e-10)
    assert (tiny.value(result, "nmae") < 1e-8) == (variant in ("identity", "fixup"))


@pytest.mark.parametrize("variant", ["dyt", "sigmoid", "skipinit", "post"])
def test_patching_is_literal_and_takes_the_fast_path(opened, variant):
    bridge, sites = opened(variant)[1], ["resid_pre", "z", "mlp_out"]
    result, literal = analyses.patching(bridge, SHORT[:1], site=sites), Literal(bridge, SHORT[0])
    assert not any("slower" in note for note in result.notes)
    for site in sites:
        literal.check(table(result, site=site), literal.exact, site, 2)
        literal.check(table(result, "attribution", site=site), literal.gradient, site, 2)


def test_patching_through_clamps_is_literal(tmp_path):
    model = tiny.plain("llama")
    for block in model.model.layers:
        for name in ("input_layernorm", "post_attention_layernorm"):
            setattr(block, name, clamp := Clamp(tiny.WIDTH))
            clamp.low[1:], clamp.high[1:] = -0.3, 0.2
    bridge = interp.load(interp.save_converted(model, tiny.tokenizer(), tmp_path / "model"), dtype="float64")
    result, literal = analyses.patching(bridge, SHORT[:1]), Literal(bridge, SHORT[0])
    literal.check(table(result), literal.exact, "resid_pre", 2, 1e-6)  # RMSNorm rounds to float32.
    literal.check(table(result, "attribution"), literal.gradient, "resid_pre", 2, 1e-6)
    with pytest.raises(interp.NormscopeError, match="a clamp has none"):
        analyses.ff_maps(bridge, [tiny.P])


def test_a_post_norm_models_middle_residual_is_the_first_norms_output(opened):
    bridge, name = copy.deepcopy(opened("post")[1]), "blocks.0.ln1.hook_out"
    literal, fast = Literal(bridge, SHORT[2]), table(analyses.patching(bridge, SHORT[2:], site="resid_mid"))

    def patch(x, hook):
        return x.index_copy(1, torch.tensor([2]), literal.sources[name][:, 2:3])

    assert fast[0, 2, -1] == pytest.approx((literal.score([(name, patch)]) - literal.unpatched).item(), abs=1e-10)
    bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: None)
    assert table(analyses.patching(bridge, SHORT[2:], site="resid_mid")).tolist() == pytest.approx(fast.tolist())


@pytest.mark.parametrize(
    ("variant", "refused"),
    [("dyt", ["entropy_neurons", "ff_maps"]), ("fixup", []), ("post", ["direct_effect", "entropy_neurons"])],
)
def test_the_other_analyses_agree_with_the_raw_module_or_refuse(opened, variant, refused):
    raw, bridge = opened(variant)
    loss = nn.functional.cross_entropy(raw(TOKENS)[0, :-1], TOKENS[0, 1:]).item()
    assert tiny.value(analyses.confidence(bridge, [tiny.P]), "loss") == pytest.approx(loss)
    assert analyses.layer_order(bridge, [tiny.P], plans=[0, 1]).tables["variants"]["loss"].item() == pytest.approx(loss)
    for name in ("attention_sinks", "first_token_norms", "direct_effect", "entropy_neurons", "ff_maps"):
        if name in refused:
            with pytest.raises(interp.NormscopeError, match="needs"):
                getattr(analyses, name)(bridge, [tiny.P])
        else:
            assert getattr(analyses, name)(bridge, [tiny.P]).summary["value"].notna().all()


def test_describe_names_what_stands_in_each_place(opened):
    raw, bridge = opened("dyt")
    found = interp.describe(bridge)
    assert found.norm_state == "dyt"
    expected = [1 / norm.alpha.item() for norm in raw.norms.values()]
    assert found.norms["scale"].tolist() == pytest.approx(expected)
    assert interp.describe(opened("fixup")[1]).norm_state == "absent"
    assert interp.describe(opened("post")[1]).norms["norm"].tolist() == list(opened("post")[0].norms)


def test_what_would_give_wrong_numbers_is_refused(opened, tmp_path):
    with pytest.raises(interp.NormscopeError, match="fold and centre"):
        opened("dyt")[1].enable_compatibility_mode()
    with pytest.raises(interp.NormscopeError, match="comes after"):
        opened("post")[1].set_use_split_qkv_input(True)
    with pytest.raises(interp.NormscopeError, match="stock architectures only"):
        interp.remove_norm(opened("layernorm")[1], out=tmp_path / "twin")
    with pytest.raises(interp.NormscopeError, match="save_converted"):
        interp.load(tiny.save(interp.to_dyt(tiny.plain()), tmp_path / "misread"))


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "bert"])
@torch.no_grad()
def test_a_converted_checkpoint_opens_here_and_nowhere_else(tmp_path, family):
    model = interp.to_dyt(tiny.plain(family), lambda name: 0.1 * len(name) ** 0.5)
    first = next(name for name, module in model.named_modules() if isinstance(module, interp.DyT))
    model.set_submodule(first, nn.Identity())
    if family == "gpt2":  # Untied, and with a bias.
        model.lm_head = nn.Linear(tiny.WIDTH, tiny.VOCAB)
    folder = interp.save_converted(model, tiny.tokenizer(family == "bert"), tmp_path / "converted")
    bridge = interp.load(folder)
    close(bridge(TOKENS), model(TOKENS).logits, 1e-4)
    assert interp.describe(bridge).norms["state"].tolist()[:2] == ["absent", "dyt"]
    with pytest.raises(ValueError, match="normscope_custom"):
        transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format=2), "Upgrade"),
        (lambda stored: stored["architecture"].update(depth=3), "cannot be read"),
        (lambda stored: stored["architecture"].update(colour=1), "damaged"),
    ],
)
def test_a_damaged_small_checkpoint_is_refused(tmp_path, change, message):
    file = tiny_lab.save(tiny_lab.small("dyt"), tmp_path) / "config.json"
    change(stored := json.loads(file.read_text()))
    file.write_text(json.dumps(stored))
    with pytest.raises(interp.NormscopeError, match=message):
        interp.load(tmp_path)


@pytest.mark.parametrize("name", ["small-1", "custom-1", "custom-1-clamped"])
def test_the_first_formats_still_open(name):
    logits = interp.load(FORMATS / name, tokenizer=tiny.tokenizer())(torch.tensor([[1, 2, 3]]))
    assert logits[0, -1].tolist() == pytest.approx(json.loads((FORMATS / name / "logits.json").read_text()), abs=1e-5)


@torch.no_grad()
def test_the_converter_takes_any_torch_model():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, dtype=torch.float64)
    model, x = interp.to_dyt(nn.TransformerEncoder(layer, 1), 0.7), torch.randn(2, 3, 8, dtype=torch.float64)
    layer = model.layers[0]
    mid = (layer.norm1.alpha * (x + layer.self_attn(x, x, x)[0])).tanh()
    expected = (layer.norm2.alpha * (mid + layer.linear2(layer.linear1(mid).relu()))).tanh()
    assert layer.norm1.alpha.item() == pytest.approx(0.7)
    close(model.eval()(x), expected)  # In eval mode torch has a fused path, which would compute LayerNorm.

    shared = nn.RMSNorm(4)
    twice = interp.to_dyt(nn.Sequential(shared, shared))
    assert twice[0] is twice[1] and twice[0].bias is None
    mixed = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm((2, 4)))
    with pytest.raises(interp.NormscopeError, match="last axis"):
        interp.to_dyt(mixed)
    assert isinstance(mixed[0], nn.LayerNorm)
    with pytest.raises(interp.NormscopeError, match="no LayerNorm"):
        interp.to_dyt(nn.Linear(2, 2))


def test_a_converted_model_does_not_say_where_its_source_was(folder, tmp_path):
    source = folder("gpt2-ln-free")
    dyt = interp.to_dyt(transformers.AutoModelForCausalLM.from_pretrained(source))
    for out in (interp.fold_norms(source, out=tmp_path / "folded"), interp.save_converted(dyt, source, tmp_path / "a")):
        assert not [file for file in out.glob("*.json") if source.name in file.read_text()]
