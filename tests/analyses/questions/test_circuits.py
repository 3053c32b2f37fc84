"""The four analyses of circuits, through their public calls."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from contract import REFUSE_HOOKS, ask
from literal_circuits import LiteralGraph
from literal_patching import SHORT, pair
from tiny import value

import analyses
import interp
from interp import Circuit
from interp.circuits.graph import Graph

GRAPH = Graph(tiny.LAYERS, tiny.HEADS, False, tiny.WIDTH)
OTHERS = [pair(" a John and Mary", " a Mary and Mary"), pair(" to John the", " to Mary the")]
SOME = ["input->m0", "m0->a1.h2<v>", "a1.h2->logits", "m0->logits"]


@pytest.fixture(scope="module")
def ranking(bridge):
    return analyses.edge_patching(bridge(), SHORT, estimator=["integrated", "gradient"], exact=True)


@pytest.fixture(scope="module")
def literals():
    return [LiteralGraph("gpt2", own) for own in SHORT]


def edges_of(result, estimator="integrated"):
    return result.tables["edges"].query("estimator == @estimator").set_index("edge")


def test_an_edges_mean_and_interval_come_from_the_pairs_own_effects(ranking, literals):
    effects = [literal.without({SOME[1]}) - literal.clean_score for literal in literals]
    row, half = edges_of(ranking).loc[SOME[1]], 4.302653 * np.std(effects, ddof=1) / 3**0.5
    np.testing.assert_allclose([row["exact"], row["exact_high"]], np.mean(effects) + np.array([0, half]), rtol=1e-6)
    estimate = np.mean([literal.estimate(SOME[1:2]) for literal in literals])
    assert edges_of(ranking, "gradient").loc[SOME[1], "attribution"] == pytest.approx(estimate)
    assert value(ranking, "gap") == pytest.approx(np.mean([x.clean_score - x.corrupt_score for x in literals]))


def test_a_list_gives_those_edges_and_their_error(bridge, ranking, literals):
    listed = analyses.edge_patching(bridge(), SHORT, estimator="gradient", exact=Circuit(SOME))
    exact = edges_of(listed, "gradient")["exact"].dropna()
    pd.testing.assert_series_equal(exact.sort_index(), edges_of(ranking)["exact"][sorted(SOME)])
    true = np.array([[literal.without({edge}) - literal.clean_score for edge in SOME] for literal in literals])
    error = np.abs([literal.estimate(SOME) for literal in literals] - true).sum() / np.abs(true).sum()
    assert value(listed, "attribution_nmae") == pytest.approx(100 * error)
    alone = analyses.edge_patching(bridge(), SHORT, estimator=None, exact=SOME)
    assert sorted(alone.tables["edges"]["edge"]) == sorted(SOME)
    with pytest.raises(interp.NormscopeError, match="scored only some edges"):
        Circuit.top(alone, 2)


def test_a_screen_patches_the_largest_and_its_audit_estimates_the_whole_error(bridge, ranking):
    screened = analyses.edge_patching(bridge(), SHORT, screen=20, audit=400)
    edges = edges_of(screened)
    assert set(edges["exact"].dropna().index) == set(edges["attribution"].abs().nlargest(20).index)
    assert value(screened, "attribution_nmae") == pytest.approx(value(ranking, "attribution_nmae"), rel=0.08)
    assert 10 < value(screened, "missed_effect") < 90


def test_by_gives_each_level_the_effects_of_its_own_pairs(bridge):
    pairs = [own | {"Kind": kind} for own, kind in zip(SHORT, "aab", strict=True)]
    split = analyses.edge_patching(bridge(), pairs, estimator="gradient", by="kind")
    own = analyses.edge_patching(bridge(), SHORT[:2], estimator="gradient").tables["edges"]
    level = split.tables["edges"].query("kind == 'a'")
    np.testing.assert_allclose(level["attribution"], own["attribution"], atol=1e-12)
    assert Circuit.top(split, 60) == Circuit.top(analyses.edge_patching(bridge(), SHORT, estimator="gradient"), 60)


def test_the_top_edges_are_the_largest_and_survive_saving(ranking, tmp_path):
    exact, circuit = edges_of(ranking)["exact"], Circuit.top(ranking, 40, prune=False)
    assert circuit.effects == pytest.approx(exact[exact.abs().nlargest(40).index].to_dict())
    assert set(Circuit.top(ranking, 40)) < set(circuit)
    helping = (exact * np.sign(value(ranking, "gap"))).nsmallest(10).index
    assert Circuit.top(ranking, 10, signed=True, prune=False).edges == list(helping)
    reopened = Circuit.top(interp.load_result(ranking.save(tmp_path / "ranking")), 40, prune=False)
    loaded = Circuit.load(reopened.save(tmp_path / "circuit.json"))
    assert (loaded, loaded.stability, loaded._chosen_on) == (circuit, circuit.stability, circuit._chosen_on)
    assert 0 < circuit.stability < 1


def test_faithfulness_is_a_ratio_of_means(bridge, literals):
    result = analyses.faithfulness(bridge(), SHORT, circuit=SOME)
    kept = [literal.without(set(GRAPH.names()) - set(SOME)) for literal in literals]
    full, empty = (np.mean([getattr(x, name) for x in literals]) for name in ("clean_score", "corrupt_score"))
    assert value(result, "circuit_score") == pytest.approx(np.mean(kept))
    assert value(result, "faithfulness") == pytest.approx((np.mean(kept) - empty) / (full - empty))
    assert result.tables["curve"][["method", "edges"]].to_numpy().tolist() == [["circuit", 4], ["random", 4]]


@pytest.mark.parametrize("ablation", ["corrupt", "mean", "resample", "zero"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_all_edges_give_the_model_and_none_the_empty_score_with_phrases(bridge, family, ablation):
    pairs = [own | {"answer": [" Mary and", " the"], "wrong": " John to a"} for own in SHORT]
    for edges, expected in ((GRAPH.names(), 1), ([], 0)):
        options = {"ablation": ablation, "metric": "log_probability", "norms": "both", "random": 0}
        result = analyses.faithfulness(bridge(family), pairs, circuit=edges, **options)
        np.testing.assert_allclose(result.summary.query("metric == 'faithfulness'")["value"], [expected] * 2, atol=1e-9)


def test_zero_ablation_removes_each_senders_output(bridge, literals):
    zeros = dict.fromkeys(GRAPH.senders, 0)
    kept = analyses.faithfulness(bridge(), SHORT, circuit=SOME, ablation="zero").tables["pairs"]["circuit_score"]
    np.testing.assert_allclose(kept, [literal.without(set(GRAPH.names()) - set(SOME), zeros) for literal in literals])
    exact = analyses.edge_patching(bridge(), SHORT, estimator=None, exact=SOME[1], ablation="zero").tables["edges"]
    assert exact["exact"].item() == pytest.approx(
        np.mean([x.without({SOME[1]}, zeros) - x.clean_score for x in literals])
    )


def test_a_circuit_of_heads_keeps_each_at_its_positions_only(bridge, literals):
    model, literal, heads = bridge(), literals[1], {(0, 1): ["S+1", -1], (1, 2): None, (2, 0): [0, 2]}
    corrupt = model.run_with_cache(tiny.ids(tiny.END + SHORT[1]["corrupt"]))[1]
    kept = torch.zeros(tiny.LAYERS, literal.tokens.shape[1], tiny.HEADS, 1, dtype=torch.bool)
    kept[0, [2, -1], 1] = kept[1, :, 2] = kept[2, [0, 2], 0] = True
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(tiny.LAYERS)]
    hooks = [
        (name, lambda z, hook, name=name, own=own: z.where(own, corrupt[name]))
        for name, own in zip(names, kept, strict=True)
    ]
    expected = literal.metric(model.run_with_hooks(literal.tokens, fwd_hooks=hooks)[0]).item()
    result = analyses.faithfulness(model, SHORT[1] | {"roles": {"S": 1}}, circuit=Circuit.of_heads(heads))
    assert value(result, "circuit_score") == pytest.approx(expected)
    with pytest.raises(interp.NormscopeError, match=r"a role that input \d lacks"):
        analyses.faithfulness(model, SHORT, circuit=Circuit.of_heads(heads))


def test_a_circuit_is_scored_only_on_pairs_that_did_not_choose_it(bridge, ranking):
    circuit = Circuit.top(ranking, 80)
    mixed = analyses.faithfulness(bridge(), SHORT + OTHERS, circuit=circuit)
    assert mixed.tables["pairs"]["pair"].tolist() == [3, 4]
    assert "3 of the 5 pairs helped to choose the circuit" in str(mixed.notes)
    with pytest.raises(interp.NormscopeError, match="Every pair here helped"):
        analyses.faithfulness(bridge(), SHORT, circuit=circuit, bos=False)
    assert (
        value(analyses.faithfulness(bridge(), SHORT, circuit=circuit, held_out=False), "faithfulness", column="n") == 3
    )


@pytest.mark.parametrize("search", ["top", "greedy"])
def test_a_ranking_scores_each_of_its_own_pairs_with_the_others_circuit(bridge, ranking, literals, search):
    result = analyses.faithfulness(bridge(), SHORT, ranking=ranking, estimator="gradient", sizes=80, search=search)
    scores = []
    for index, literal in enumerate(literals):
        others = analyses.edge_patching(bridge(), SHORT[:index] + SHORT[index + 1 :], estimator="gradient")
        scores.append(literal.without(set(GRAPH.names()) - set(getattr(Circuit, search)(others, 80))))
    assert result.tables["curve"].query("method == 'by size'")["score"].item() == pytest.approx(np.mean(scores))


def test_cmd_and_cpr_are_the_areas_under_the_curves(bridge, ranking):
    result = analyses.faithfulness(bridge(), OTHERS, ranking=ranking, random=1)
    size, signed, random = (rows for _, rows in result.tables["curve"].groupby("method", sort=False))
    assert value(result, "cmd") == pytest.approx(np.trapezoid(abs(1 - size["faithfulness"]), size["share"] / 100))
    assert value(result, "cpr") == pytest.approx(np.trapezoid(signed["faithfulness"], signed["share"] / 100))
    assert random["edges"].tolist() == size["edges"].tolist()
    half = Circuit.top(ranking, len(GRAPH) // 2, signed=True)
    alone = analyses.faithfulness(bridge(), OTHERS, circuit=half)
    assert signed.iloc[-2][["faithfulness", "stability"]].tolist() == pytest.approx(
        [value(alone, "faithfulness"), half.stability]
    )


def test_one_checkpoints_circuit_is_scored_in_another(bridge):
    models = {"a": bridge(), "b": bridge(seed=1)}
    both = analyses.edge_patching(models, SHORT, estimator="gradient")
    assert "a and b share" in both.plot().layout.annotations[0].text
    for ranked_on, source in ((None, "b"), ("a", "a")):
        curve = analyses.faithfulness(models, OTHERS, ranking=both, ranked_on=ranked_on, sizes=90, random=0)
        one = analyses.faithfulness(models["b"], OTHERS, circuit=Circuit.top(both, 90, checkpoint=source), random=0)
        assert value(curve, "faithfulness_90", "b") == pytest.approx(value(one, "faithfulness"))


def test_path_patching_gives_each_senders_mean(bridge, literals):
    paths = (
        analyses.path_patching(bridge(), SHORT, receivers=["a1.h1<q>", "a1.h2<v>"]).tables["paths"].set_index("sender")
    )
    expected = np.mean([literal.path("a0.h3", ["a1.h1<q>", "a1.h2<v>"]) for literal in literals])
    assert paths.loc["a0.h3", ["layer", "head", "effect"]].tolist() == pytest.approx([0, 3, expected])
    assert (paths["effect"]["a1.h0":] == 0).all()


def test_self_repair_adds_up_and_frozen_norms_repair_nothing(bridge, literals):
    result = analyses.self_repair({"a": bridge()}, pairs=SHORT, heads=[(1, 2)], norms="both")
    live, frozen = (row for _, row in result.tables["heads"].iterrows())
    expected = pd.DataFrame([{name: x.item() for name, x in literal.repair(1, 2).items()} for literal in literals])
    assert live[expected.columns].tolist() == pytest.approx(expected.mean().tolist())
    assert live["self_repair"] == pytest.approx(live[["by_heads", "by_mlps", "by_norm"]].sum())
    direct, repair = expected["direct_effect"], expected["total_effect"] - expected["direct_effect"]
    assert value(result, "repaired", "a") == pytest.approx(-100 * (direct @ repair) / (direct @ direct))
    assert abs(live["by_norm"]) > 1e-4
    assert frozen["by_norm"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("metric", [None, "loss"])
@torch.no_grad()
def test_self_repair_on_text_reads_each_heads_top_tokens(bridge, metric):
    model, name, direct, total = bridge(), "blocks.1.attn.hook_z", [], []
    for tokens in map(tiny.ids, tiny.TEXTS[:3]):
        (logits, cache), targets = model.run_with_cache(tokens), tokens[0, 1:, None]

        def true_logit(logits, targets=targets):
            return (logits - logits.mean(-1, keepdim=True))[0, :-1].gather(1, targets)[:, 0]

        output = cache[name][:, :, 2] @ model.blocks[1].attn.W_O[2]
        normed = (output - output.mean(-1, keepdim=True)) / cache["ln_final.hook_scale"] * model.ln_final.weight
        direct += true_logit(normed @ model.W_U).tolist()
        ablated = model.run_with_hooks(tokens, fwd_hooks=[(name, lambda z, hook: z * (torch.arange(4) != 2)[:, None])])
        loss = logits.log_softmax(-1) - ablated.log_softmax(-1)
        total += (loss[0, :-1].gather(1, targets)[:, 0] if metric else true_logit(ablated - logits)).tolist()
    top = np.argsort(direct)[-int(np.ceil(0.1 * len(direct))) :]
    result = analyses.self_repair(model, tiny.TEXTS[:3], heads=[(1, 2)], ablation="zero", top_share=0.1, metric=metric)
    assert result.tables["heads"]["total_effect"].item() == pytest.approx(np.array(total)[top].mean())
    if not metric:
        assert result.tables["heads"]["direct_effect"].item() == pytest.approx(-np.array(direct)[top].mean())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("edge_patching", {"estimator": None}, "nothing to measure"),
        ("edge_patching", {"exact": ["m0->m9"]}, "no edge m0->m9 in a model with 3 layers"),
        ("edge_patching", {"exact": 3}, "True, False or a list of edges"),
        ("edge_patching", {"exact": SOME, "screen": 3}, "and no list"),
        ("edge_patching", {"metric": "kl", "ablation": "zero", "estimator": "gradient"}, "is zero there"),
        ("edge_patching", {"tolerance": 2}, "such as 0.02"),
        ("edge_patching", {"tolerance": 0.1, "screen": 3}, "leave out screen="),
        ("edge_patching", {"tolerance": 0.1, "estimator": "integrated"}, "must estimate effects"),
        ("edge_patching", {"texts": ["a b"]}, "not both"),
        ("path_patching", {"receivers": "a1.h1"}, "is not a receiver"),
        ("path_patching", {"receivers": "a1.h4<q>"}, "no receiver a1.h4<q>"),
        ("path_patching", {"receivers": ["logits", "m1"]}, "no other receiver matters"),
        ("faithfulness", {}, "either circuit="),
        ("faithfulness", {"ranking": Circuit(SOME)}, "a result of analyses.edge_patching"),
        ("faithfulness", {"circuit": SOME, "sizes": 5}, "leave it out"),
        ("faithfulness", {"circuit": Circuit(SOME, Graph(2, 4, False, 8))}, "is for a model with 2 layers"),
        ("self_repair", {"heads": [(3, 0)]}, "no head a3.h0"),
    ],
)
def test_a_bad_call_is_refused(bridge, name, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        getattr(analyses, name)(bridge(), pairs=SHORT, **options)


@pytest.mark.parametrize("name", sorted(REFUSE_HOOKS))
def test_a_users_hook_is_refused_and_not_ignored(bridge, name):
    model = bridge()
    with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x / 2)]), pytest.raises(interp.NormscopeError) as error:
        ask(name, model)
    assert all(words in str(error.value) for words in ("your hook", "blocks.0", "would be ignored"))


@pytest.mark.parametrize(
    ("name", "options", "table", "column"),
    [
        ("edge_patching", {"tolerance": 0.1}, "edges", "effect"),
        ("faithfulness", {"circuit": SOME, "random": 0}, "pairs", "circuit_score"),
        ("path_patching", {}, "paths", "effect"),
        ("self_repair", {"heads": ["a1.h2"]}, "heads", "total_effect"),
    ],
)
def test_crossed_norms_are_the_four_runs_made_apart(bridge, name, options, table, column):
    models, analysis = {"a": bridge(), "b": bridge("gpt2-ln-free")}, getattr(analyses, name)
    rows = analysis(models, pairs=SHORT[:2], norms="crossed", **options).tables[table]
    found = {label: own[column].to_numpy() for label, own in rows.groupby("checkpoint")}
    assert set(found) == {"a", "a (frozen norms)", "b", "b (restored norms)"}
    for label, norms in (("a", "frozen"), ("b", "restored")):
        apart = analysis(models[label], pairs=SHORT[:2], norms=norms, **options).tables[table][column]
        np.testing.assert_allclose(found[f"{label} ({norms} norms)"], apart, atol=1e-12)
        assert not np.allclose(found[label], apart, atol=1e-9, rtol=0)


def test_each_crossed_run_scores_the_circuits_of_its_own_ranking(bridge):
    models = {"a": bridge(), "b": bridge("gpt2-ln-free")}
    ranking = analyses.edge_patching(models, SHORT, estimator="gradient", norms="crossed")
    result = analyses.faithfulness(models, OTHERS, ranking=ranking, sizes=[40], random=0, norms="crossed")
    assert {label: entry["ranked_on"] for label, entry in result.provenance.items()} == {
        x: x for x in ranking.provenance
    }
