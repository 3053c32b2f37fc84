"""The maps and their statistics, against the literal computation and known answers."""

import functools

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from expected import EXPECTED, assert_matches
from hypothesis import given
from hypothesis import strategies as st
from literal_maps import grid, integrated_gradients, literal_parts, map_of
from scipy.stats import pearsonr, spearmanr
from transformers.activations import ACT2FN

import analyses
import interp
from interp.measures import source_tokens
from interp.measures.activation_slopes import _ACTIVATIONS, slopes
from interp.measures.ranks import dot, standard_ranks

TEXTS = [tiny.P, "Mary met John. John waved at"]
LAYER = 1


@functools.cache
def literal(family, text, layer=LAYER):
    return literal_parts(tiny.plain(family).double(), tiny.ids(text, family in tiny.MASKED), layer)


@pytest.fixture(scope="module")
def answered(bridge):
    return functools.cache(
        lambda family, **options: analyses.ff_maps(bridge(family), TEXTS, layers=[LAYER], bos=False, **options)
    )


def close(found, expected, family="gpt2"):
    """transformers rounds the softmax or the norm of a rotary model to float32, even in a float64 run."""
    tolerance = 1e-9 if family.startswith(("gpt2", *tiny.MASKED)) else 2e-5
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def change(before, after, causal):
    entries = np.tri(len(before), dtype=bool) | (not causal)
    return 1 - spearmanr(before[entries], after[entries]).statistic


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3", "gemma2", "olmo2"])
def test_maps_mixing_and_bias_equal_the_literal_route(answered, family):
    result, documents = answered(family), [literal(family, text) for text in TEXTS]
    assert set(result.tables["maps"]["scope"]) == set(documents[0])
    mixing, sums = (result.tables[name].set_index("scope") for name in ("mixing", "sums"))
    for scope in documents[0]:
        ratios, biases = [], []
        for doc, document in enumerate(documents):
            close(grid(result, scope, LAYER, doc), map_of(document[scope]), family)
            own, tokens, bias = document[scope].diagonal().T, document[scope][:, :-1].sum(1), document[scope][:, -1]
            context = (tokens - own).norm(dim=-1)
            ratios += (100 * context / (context + own.norm(dim=-1))).tolist()
            biases += (100 * bias.norm(dim=-1) / (bias.norm(dim=-1) + tokens.norm(dim=-1))).tolist()
        found = mixing.loc[scope, ["mixing_ratio", "min", "max"]].to_numpy(float)
        close(found, [np.mean(ratios), min(ratios), max(ratios)], family)
        close(tiny.value(result, f"mixing_{scope}"), np.mean(ratios), family)
        if not scope.endswith("-W"):
            close(sums.loc[scope, "bias_share"], np.mean(biases), family)
    close(sums["largest_residual"], 0, family)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(("keys", "pairs"), [(5, 40), (1, 1)])
def test_the_tiling_changes_nothing(bridge, monkeypatch, family, keys, pairs):
    monkeypatch.setattr(source_tokens, "KEYS", keys)
    monkeypatch.setattr(source_tokens, "PAIRS", pairs)
    result = analyses.ff_maps(bridge(family), TEXTS[:1], layers=[LAYER])
    for scope, parts in literal(family, TEXTS[0]).items():
        close(grid(result, scope, LAYER), map_of(parts), family)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_fewer_tokens_than_d_head_take_another_route_to_the_same_maps(bridge, family):
    text = "Mary met John"
    assert 2 < tiny.ids(text).numel() <= tiny.WIDTH // tiny.HEADS
    result = analyses.ff_maps(bridge(family), [text], layers=[LAYER])
    for scope, parts in literal(family, text).items():
        close(grid(result, scope, LAYER), map_of(parts), family)


@pytest.mark.parametrize("family", ["gpt2-ln-free", "llama", "bert"])
def test_float32_takes_another_kernel_to_the_same_maps(bridge, family):
    result = analyses.ff_maps(bridge(family, dtype="float32"), [TEXTS[0], "a"], layers=[LAYER])
    for scope, parts in literal(family, TEXTS[0]).items():
        np.testing.assert_allclose(grid(result, scope, LAYER), map_of(parts), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "olmo2", "bert"])
def test_weights_in_bfloat16_are_computed_with_in_float32(folder, family):
    narrow, wide = (interp.load(folder(family), dtype="bfloat16") for _ in range(2))
    found, expected = (analyses.ff_maps(x, TEXTS[:1], layers=[2]) for x in (narrow, wide.to(torch.float32)))
    for table, column in (("maps", "norm"), ("amplification", "amplification")):
        np.testing.assert_allclose(found.tables[table][column], expected.tables[table][column], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("family", "full"), [("gpt2", False), ("gpt2", True), ("bert", False)])
def test_change_is_one_minus_spearman_averaged_over_documents(answered, family, full):
    changes = answered(family, full_matrix=full).tables["changes"]
    assert len(changes) == 7
    for row in changes.itertuples():
        maps = [[map_of(literal(family, text)[scope]) for scope in (row.before, row.after)] for text in TEXTS]
        each = [change(*pair, causal=family == "gpt2" and not full) for pair in maps]
        close(row.change, np.mean(each))
        assert row.change_low <= row.change <= row.change_high


@pytest.mark.parametrize("family", ["gpt2", "gpt2-ln-free", "bert"])
def test_cancellation_equals_the_literal_route(answered, family):
    causal, model = family != "bert", tiny.plain(family).double()
    norm = model.transformer.h[LAYER + 1].ln_1 if causal else model.bert.encoder.layer[LAYER].output.LayerNorm
    gain, (before, after) = norm.weight.detach(), ("ATBLN", "ATBLNFF") if causal else ("ATB", "ATBFF")
    documents, others = [literal(family, text) for text in TEXTS], gain.argsort()[1:]
    ff, skip = (torch.cat([parts[scope].sum(1)[int(causal) :] for parts in documents]) for scope in (after, "ATB"))
    trimmed = [change(*(map_of(parts[s][..., others]) for s in (before, after)), causal) for parts in documents]

    tables = answered(family).tables
    row = tables["cancellation"].iloc[0]
    close([row["ff_norm"], row["skip_norm"]], [ff.norm(dim=-1).mean(), skip.norm(dim=-1).mean()])
    close(row["ff_to_skip"], ff.norm(dim=-1).sum() / skip.norm(dim=-1).sum())
    close(row["gain_correlation"], pearsonr(ff.abs().mean(0), gain).statistic)
    close(row["change_without_outliers"], np.mean(trimmed))
    close(tables["dimensions"]["ff_output"], ff.abs().mean(0))
    assert tables["dimensions"].query("dropped")["dimension"].tolist() == [gain.argmin()]


def test_the_last_layers_outliers_are_those_of_the_final_norm(bridge):
    gains = analyses.ff_maps(bridge(), TEXTS, layers=[tiny.LAYERS - 1]).tables["dimensions"]["gain"]
    close(gains, tiny.plain().transformer.ln_f.weight.detach())


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_stopping_before_the_ff_gives_the_same_earlier_maps_and_still_checks_the_output(answered, family):
    short, whole = answered(family, scopes="before_ff"), answered(family).tables["maps"]
    earlier = whole[~whole["scope"].str.contains("FF")].reset_index(drop=True)
    pd.testing.assert_frame_equal(short.tables["maps"], earlier)
    assert tiny.value(short, "sum_residual") < 1e-12
    assert not {"bias_share", "change_ff"} & set(short.summary["metric"])
    assert "top_pairs" not in short.views


def test_folding_the_gains_is_noted_and_leaves_the_step_with_the_norm_alone(answered, folder):
    model = interp.load(folder(), dtype="float64")
    with torch.no_grad():
        model.blocks[LAYER].mlp.W_in.mul_(model.blocks[LAYER].ln2.weight[:, None])
        model.blocks[LAYER].ln2.bias.div_(model.blocks[LAYER].ln2.weight)
        model.blocks[LAYER].ln2.weight.fill_(1)
        folded = analyses.ff_maps(model, TEXTS, layers=[LAYER])
        for name, parameter in model.named_parameters():
            if "ln" in name and name.endswith("weight"):
                parameter.fill_(1)
    for metric, same in (("change_ff_with_norm", True), ("mixing_ATBLNFF", True), ("change_ff", False)):
        assert np.isclose(tiny.value(folded, metric), tiny.value(answered("gpt2"), metric)) == same
    uniform = analyses.ff_maps(model, TEXTS, layers=[LAYER])
    assert any("folded" in note for note in uniform.notes)
    assert uniform.tables["cancellation"][["gain_correlation", "change_without_outliers"]].isna().all(axis=None)
    assert not uniform.tables["dimensions"]["dropped"].any()


def test_a_parallel_block_says_why_scopes_are_missing(answered):
    result = answered("neox")
    assert any("beside attention" in note for note in result.notes)
    assert not {"amplification", "cancellation", "top_pairs"} & result.tables.keys()
    assert "changes" not in result.views


@pytest.mark.parametrize("name", _ACTIVATIONS)
@pytest.mark.parametrize("branches", [1, 2])
def test_slopes_are_the_integrated_gradients_of_transformers_activations(name, branches):
    gate = torch.tensor([[-300, -20, -3, -0.4, 1e-9, 0.7, 5, 45, 300]], dtype=torch.float64)
    inputs = [gate, torch.linspace(-2, 3, 9, dtype=torch.float64)[None]][:branches]
    found = torch.stack(slopes(_ACTIVATIONS[name], inputs))
    torch.testing.assert_close(found, integrated_gradients(ACT2FN[name], inputs), rtol=1e-8, atol=1e-8)


@given(st.sampled_from(["gelu", "gelu_new", "silu", "relu"]), st.floats(-1e4, 1e4), st.floats(-100, 100))
def test_a_gated_neurons_parts_add_up(name, gate, linear):
    inputs = [torch.tensor([[x]], dtype=torch.float64) for x in (gate, linear)]
    total = sum(x * slope for x, slope in zip(inputs, slopes(_ACTIVATIONS[name], inputs), strict=True))
    torch.testing.assert_close(total, ACT2FN[name](inputs[0]) * inputs[1])


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 50)), min_size=1, max_size=40))
def test_ranks_give_scipys_spearman_with_ties(pairs):
    a, b = np.array(pairs, float).T
    ranks = standard_ranks(a), standard_ranks(b)
    assert [x is None for x in ranks] == [len(set(x)) == 1 for x in (a, b)]
    if all(x is not None for x in ranks):
        close(dot(*ranks), spearmanr(a, b).statistic)


@pytest.mark.parametrize("scopes", ["all", "before_ff"])
@pytest.mark.parametrize("site", ["attn.hook_z", "ln2.hook_normalized", "hook_resid_post"])
def test_a_hook_that_breaks_the_sum_is_refused_by_name(folder, site, scopes):
    model = interp.load(folder())
    model.add_hook(f"blocks.1.{site}", lambda tensor, hook: tensor * 1.01)
    with pytest.raises(interp.NormscopeError, match=r"in layer 1 the parts miss .* your hook on blocks\.1\."):
        analyses.ff_maps(model, TEXTS, scopes=scopes)


def test_a_hook_on_the_mlps_output_is_refused_and_one_on_the_values_is_honoured(folder):
    hooked, edited = (interp.load(folder("llama"), dtype="float64") for _ in range(2))
    hooked.add_hook("blocks.1.attn.hook_v", lambda tensor, hook: tensor * 0.5)
    with torch.no_grad():
        edited.blocks[1].attn.v.weight.mul_(0.5)
    pd.testing.assert_frame_equal(
        *(analyses.ff_maps(model, TEXTS).tables["maps"].iloc[:, 1:] for model in (hooked, edited))
    )
    hooked.add_hook("blocks.1.hook_mlp_out", lambda tensor, hook: tensor * 0.5)
    with pytest.raises(interp.NormscopeError, match="miss the true ATBLNFF by"):
        analyses.ff_maps(hooked, TEXTS)


def test_a_one_token_document_has_no_change_and_causes_no_nan(bridge, answered):
    joined = analyses.ff_maps(bridge(), [*TEXTS, "a"], layers=[LAYER])
    close(tiny.value(joined, "change_ff"), tiny.value(answered("gpt2"), "change_ff"))
    assert not joined.notes
    alone = analyses.ff_maps(bridge(), ["a"])
    assert tiny.value(alone, "mixing_ATBLNFFRES") == 0
    assert alone.summary["value"].notna().all()
    assert all(alone.plot(view).data for view in alone.views)


def test_an_overflow_is_named_and_not_averaged_away(folder):
    model = interp.load(folder(tie_word_embeddings=False))
    with torch.no_grad():
        model.embed.weight[tiny.ids("?")[0, 0]] = torch.inf
    result = analyses.ff_maps(model, [*TEXTS, "Mary met John?"])
    assert np.isnan([tiny.value(result, name) for name in ("change_ff", "mixing_ATB", "sum_residual")]).all()
    assert result.tables["cancellation"]["gain_correlation"].isna().all()
    assert "top_pairs" not in result.tables
    assert any("overflowed on document 2" in note for note in result.notes)


def test_gpt2_gives_the_known_maps(gpt2):
    expected = EXPECTED["ff_maps"]
    result = analyses.ff_maps(gpt2, [expected["text"]], layers=[expected["layer"]])
    for scope, norms in expected["norms"].items():
        found = grid(result, scope, expected["layer"])
        assert_matches(found, norms)
        np.testing.assert_allclose(found, norms, rtol=1e-3)  # The first token's 2,888 would hide every other entry.
    assert result.tables["sums"]["largest_residual"].max() < 1e-4
