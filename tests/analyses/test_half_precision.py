"""With weights stored in 16 bits, every analysis gives what the same weights give in float32."""

import functools

import pytest
import tiny
import torch
from contract import ask, every_analysis
from same import assert_same

import analyses
import interp
from interp.models.lens.model import Model, differ

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """both(family, dtype) is one checkpoint in 16 bits and in float32. Qwen2's q and k have large biases."""

    @functools.cache
    def loaded(family, dtype="bfloat16", bias=16):
        plain = tiny.plain(family)
        for name, parameter in plain.named_parameters():
            if family == "qwen2" and name.endswith(("q_proj.bias", "k_proj.bias")):
                parameter.data.view(-1, tiny.WIDTH // tiny.HEADS)[:, -1] = bias  # The channel that turns most slowly.
        folder = tiny.save(plain.to(getattr(torch, dtype)), tmp_path_factory.mktemp(family))
        return [{"model": interp.load(folder, dtype=kind)} for kind in (dtype, "float32")]

    return loaded


@every_analysis
def test_every_analysis_gives_the_numbers_of_float32(both, name):
    narrow, wide = both("qwen2")
    stored = dict(narrow["model"].named_parameters())
    assert_same(ask(name, narrow, max_docs=2), ask(name, wide, max_docs=2), 1e-3)
    assert all(weight is stored[key] for key, weight in narrow["model"].named_parameters())
    assert narrow["model"](tiny.ids(tiny.P)).dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "neox", "neo", "gemma3", "olmo2", "granite4", "roberta"])
def test_each_kind_of_pass_gives_them_in_every_family(both, family):
    narrow, wide = both(family, "float16" if family == "neox" else "bfloat16")
    for name in ["layer_order", "norm_placement", *["explore"] * (family not in tiny.MASKED)]:
        assert_same(ask(name, narrow, max_docs=1), ask(name, wide, max_docs=1), 1e-4)


@pytest.mark.parametrize(("dtype", "bias"), [("bfloat16", 60), ("float16", 300)])
def test_scores_that_would_overflow_in_16_bits_do_not(both, dtype, bias):
    narrow, wide = both("qwen2", dtype, bias)
    assert_same(ask("layer_order", narrow, max_docs=1), ask("layer_order", wide, max_docs=1), 1e-3)


def test_only_one_layer_is_converted_at_a_time_and_an_interrupt_restores_it(both):
    model, seen = both("gpt2")[0]["model"], []

    def interrupt(x, hook):
        seen.extend(block.mlp.out.weight.dtype for block in model.blocks)
        raise KeyboardInterrupt

    with model.hooks([("blocks.1.hook_mlp_out", interrupt)]), pytest.raises(KeyboardInterrupt):
        analyses.confidence(model, [tiny.P])
    assert seen == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_rotary_angles_are_float32(both):
    narrow, wide = (Model(models["model"]) for models in both("olmo2"))
    with narrow.evaluating():
        found, expected = (model.runner.embed(tiny.ids(tiny.P))[1].rotary for model in (narrow, wide))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_users_own_measure_may_multiply_by_the_weights(both):
    def lens(model, tokens):
        x = model(tokens, stop_at_layer=1)[0, -1]
        return {"top": (x @ model.W_U).max(), "sum": torch.einsum("d,dv->", x, model.W_U)}

    assert_same(*(ask("custom", models, measure=lens) for models in both("gpt2")), 1e-4)


def test_weights_on_disk_are_converted_too(tmp_path):
    tiny.save(tiny.plain("llama").bfloat16(), tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "disk")
    models = interp.load(tmp_path, dtype="bfloat16", device_map=places), interp.load(tmp_path)
    assert_same(*(ask("layer_order", {"model": model}, max_docs=1) for model in models), 1e-4)


def test_nan_fails_a_self_check(folder):
    ones, nan = torch.ones(3), torch.tensor([1, torch.nan, 1])
    assert all(differ(a, b, torch.float32) for a, b in [(ones, nan), (nan, ones), (nan, nan), (ones / 0, ones)])
    plain, model = tiny.plain(), interp.load(folder())
    plain.transformer.h[1].mlp.c_proj.bias.data[0] = model.blocks[1].mlp.out.bias.data[0] = torch.nan
    for damaged in (plain, model):
        with pytest.raises(interp.NormscopeError, match="gives NaN"):
            analyses.score(damaged, tiny.PAIRS, **{"tokenizer": folder()} if damaged is plain else {})
