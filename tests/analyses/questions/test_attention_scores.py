"""`attention_scores`, against one changed stream at a time in float64, and GPT-2's known answers."""

import numpy as np
import pytest
import tiny
import torch
from literal_heads import CAUSAL, LiteralScores, with_clamps, with_dyt

import analyses
import interp
from analyses.questions.attention_scores import passes

PROMPT = [{"clean": "Then Mary met John. John waved at", "roles": {"IO": " Mary"}}]
TOKENS = tiny.ids(tiny.END + PROMPT[0]["clean"])
LAST = TOKENS.shape[1] - 1


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=1e-5, atol=1e-5)


def check(model, layer, head, pairs, **options):
    """`pairs` are the queries and keys that the options should come to."""
    result = analyses.attention_scores(model, pairs=PROMPT, heads=(layer, head), bos=True, **options)
    literal, (queries, keys) = LiteralScores(model, TOKENS, layer), map(list, zip(*pairs, strict=True))

    def each(scores):
        against = options.get("against")
        return scores[head, queries, keys] - (scores[head, queries][:, against].mean(1) if against else 0)

    terms, senders = result.tables["terms"], result.tables["senders"]
    close([tiny.value(result, "score"), terms["value"].sum()], [each(literal.score).mean()] * 2)
    close(senders.groupby("side")["attribution"].sum(), [each(literal.score).mean()] * 2)
    close(tiny.value(result, "attention"), literal.pattern[head, queries, keys].mean())
    assert len(terms) == (len(literal.senders) + 1) ** 2
    some = terms.query("query_sender != 'bias' and key_sender != 'bias'").iloc[::9]
    close(some["value"], [each(literal.term(u, v)).mean() for u, v in some[["query_sender", "key_sender"]].to_numpy()])
    senders = senders.query("sender != 'bias'")
    held, exact = (
        torch.stack([each(literal.effect(*row, held)) for row in senders[["side", "sender"]].to_numpy()])
        for held in (True, False)
    )
    close(senders["attribution"], held.mean(1))
    close(senders["exact"], exact.mean(1))
    close(tiny.value(result, "nmae") / 100, (held - exact).abs().sum() / exact.abs().sum())
    return result


@pytest.mark.parametrize("family", CAUSAL)
def test_terms_and_effects_are_those_of_one_changed_stream_at_a_time(bridge, family):
    result = check(bridge(family), 2, 3, [(LAST, LAST - 1)], key=-2)
    assert (tiny.value(result, "nmae") < 1e-6) == (family == "gpt2-ln-free")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_many_queries_and_keys_against_others_in_many_pieces(bridge, family, monkeypatch):
    monkeypatch.setattr(passes, "_MOST_OUTPUTS", 3 * 6 * tiny.WIDTH)
    pairs = [(query, key) for query in range(3, LAST + 1) for key in range(query + 1) if key not in (0, 3)]
    check(bridge(family), 1, 2, pairs, query=None, against=[0, 3])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dyt", "dyt on q and k", "clamps"])
def test_a_clamp_or_a_dyt_is_held_channel_by_channel(folder, tmp_path, kind):
    model = with_clamps(tmp_path) if kind == "clamps" else with_dyt("gpt2" if kind == "dyt" else "qwen3", folder())
    assert tiny.value(check(model, 2, 1, [(LAST, LAST - 1)], key=-2), "nmae") > 1


@pytest.mark.slow
def test_keys_outside_a_window_do_not_count(bridge):
    model = bridge("qwen2")  # Every layer but the first sees three tokens.
    check(model, 1, 0, [(LAST, key) for key in range(LAST - 2, LAST + 1)])
    result = analyses.attention_scores(model, pairs=PROMPT, key="IO")
    assert set(result.tables["heads"]["layer"]) == set(result.tables["terms"]["layer"]) == {0}
    assert any("window of layer 1, 2" in note for note in result.notes)
    with pytest.raises(interp.NormscopeError, match="outside the sliding window"):
        analyses.attention_scores(model, pairs=PROMPT, key="IO", heads="a1.h0")


def test_every_head_keeps_its_largest_terms_over_all_inputs_and_they_still_add_up(bridge):
    few = analyses.attention_scores(bridge(), pairs=tiny.PAIRS, key=2, top=3, batch_size=2).tables
    close(few["terms"].groupby(["layer", "head"])["value"].sum(), few["heads"]["score"])
    alone = [analyses.attention_scores(bridge(), pairs=[x], key=2, heads="L2H1").tables["terms"] for x in tiny.PAIRS]
    mean = sum(terms.set_index(["query_sender", "key_sender"])["value"] for terms in alone) / len(alone)
    kept = few["terms"].query("layer == 2 and head == 1").set_index(["query_sender", "key_sender"])
    assert list(kept.index) == [*mean.abs().nlargest(3).index, ("other", "other")]
    close(kept["value"][:3], mean[kept.index[:3]])
    assert (kept["value_low"] < kept["value"]).all()


def test_frozen_norms_have_no_error_and_restored_ones_bring_it_back(bridge):
    models = {"live": bridge(), "constant": bridge("gpt2-ln-free")}
    result = analyses.attention_scores(models, pairs=PROMPT, key="IO", norms="crossed")
    errors = result.summary.query("metric == 'nmae'").set_index("checkpoint")["value"]
    basis = result.basis.query("metric == 'nmae'").set_index("checkpoint")["basis"]
    assert (
        set(errors.index[errors < 1e-6]) == set(basis.index[basis == "algebra"]) == {"live (frozen norms)", "constant"}
    )
    assert errors["constant (restored norms)"] > 1


@pytest.mark.parametrize(("family", "norms"), [("gpt2", "live"), ("gpt2-ln-free", "restored")])
def test_taking_out_the_only_sender_magnifies_no_rounding_error(bridge, family, norms):
    result = analyses.attention_scores(bridge(family, dtype="float32"), pairs=PROMPT, norms=norms)
    assert result.tables["heads"].query("layer == 0")["nmae"].max() < 0.1


def test_a_hook_on_the_stream_counts_as_bias_and_one_inside_attention_is_refused(folder):
    model = interp.load(folder(), dtype="float64")
    model.add_hook("blocks.0.hook_resid_post", lambda x, hook: x + torch.arange(tiny.WIDTH) / 9)
    check(model, 2, 0, [(LAST, 2)], key=2)
    model.add_hook("blocks.2.attn.hook_k", lambda x, hook: 2 * x)
    with pytest.raises(interp.NormscopeError, match="hooks change the queries, keys or attention of layer 2"):
        analyses.attention_scores(model, pairs=PROMPT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "S2"}, "not a role of input 0. Its roles are IO"),
        ({"key": 99}, "key=99 is outside input 0"),
        ({"query": 1, "key": -1}, "comes after the query"),
        ({"key": -1, "against": LAST}, "the same token"),
        ({"key": 1.5}, "not a position"),
        ({"key": []}, "not a position"),
        ({"heads": "a3.h0"}, "no head a3.h0"),
        ({"heads": []}, "heads is empty"),
    ],
)
def test_a_mistake_is_named(bridge, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.attention_scores(bridge(), pairs=PROMPT, bos=True, **options)


def test_gpt2s_name_mover(gpt2):
    """From plain transformers in float64."""
    result = analyses.attention_scores(gpt2, pairs=[{"clean": tiny.P}], heads=(9, 9), query=14, key=2)
    assert tiny.value(result, "score") == pytest.approx(6.17417, abs=1e-3)
    assert tiny.value(result, "nmae") == pytest.approx(62.3848, abs=0.01)
    expected = {("a8.h3", "m0"): 0.761843, ("bias", "bias"): -0.519661, ("bias", "m1"): -0.364043}
    expected |= {("a1.h4", "m0"): 0.314053, ("bias", "a0.h5"): -0.301201, ("m8", "bias"): 0.294942}
    largest = result.tables["terms"].set_index(["query_sender", "key_sender"])["value"][:6]
    assert largest.to_dict() == pytest.approx(expected, abs=1e-4)
