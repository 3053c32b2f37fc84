"""Circuit files, ours and other tools', and which pairs count as held out from the ones that chose a circuit."""

import json

import numpy as np
import pytest
import tiny
from literal_patching import SHORT, pair
from paths import FORMATS
from tiny import value

import analyses
import interp
from interp import Circuit
from interp.circuits.graph import Graph

GRAPH = Graph(tiny.LAYERS, tiny.HEADS, False)
FIRST = FORMATS / "circuit-1"
OTHERS = [pair(" a John and Mary", " a Mary and Mary"), pair(" to John the", " to Mary the")]
GROUPED = [own | {"group": group} for own, group in zip(SHORT, "aab", strict=True)]
#: Documents of more than 200 characters.
STARTS = [" Mary and John" * 20, " John and Mary" * 20]


def mirror(own):
    return {"clean": own["corrupt"], "corrupt": own["clean"], "answer": own["wrong"], "wrong": own["answer"]}


def scored(model, **options):
    return analyses.faithfulness(model, random=0, **options).tables["pairs"]["pair"].tolist()


def foreign(path, scores, kept=()):
    """A file as EAP-IG and MIB write it. Older ones have no d_model."""
    edges = {name: {"score": x, "in_graph": name in kept} for name, x in zip(GRAPH.names(), scores, strict=True)}
    nodes = {name: {"in_graph": any(name in edge for edge in kept)} for name in [*GRAPH.senders, "logits"]}
    content = {"cfg": {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False}, "nodes": nodes, "edges": edges}
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    return content


def test_another_tools_scores_are_kept_as_they_are_and_given_no_sign(tmp_path):
    theirs = foreign(tmp_path / "theirs.json", [0.25] * len(GRAPH), ["input->m0", "m0->logits"])
    circuit = Circuit.load(tmp_path / "theirs.json")
    assert (circuit.edges, circuit.effects) == (["input->m0", "m0->logits"], {})
    assert {trace.line.dash for trace in circuit.plot().data if trace.hovertext} == {"solid"}
    ours = json.loads(circuit.save(tmp_path / "ours.json").read_text())
    assert {key: ours[key] for key in theirs} == theirs
    assert Circuit.load(tmp_path / "ours.json").effects == {}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_file_of_scores_alone_is_a_ranking(bridge, tmp_path, sign):
    result, path = analyses.edge_patching(bridge(), SHORT, estimator="gradient"), tmp_path / "importances.json"
    foreign(path, sign * result.tables["edges"]["effect"])
    assert Circuit.top(path, 60) == Circuit.top(result, 60)
    theirs, ours = (analyses.faithfulness(bridge(), OTHERS, ranking=x, random=0) for x in (path, result))
    assert value(theirs, "cmd") == pytest.approx(value(ours, "cmd"))
    assert "cpr" not in set(theirs.summary["metric"])
    with pytest.raises(interp.NormscopeError, match="which sign helps"):
        Circuit.top(path, 60, signed=True)
    with pytest.raises(interp.NormscopeError, match="so it is a ranking"):
        analyses.faithfulness(bridge(), OTHERS, circuit=path)


@pytest.mark.parametrize("metric", ["logit_difference", "kl"])
def test_an_edge_that_helps_has_a_positive_score_under_any_metric(bridge, tmp_path, metric):
    ablation = "zero" if metric == "kl" else "corrupt"  # KL from the clean run is a loss.
    result = analyses.edge_patching(bridge(), SHORT, metric=metric, ablation=ablation)
    circuit = Circuit.top(result, 10, signed=True, prune=False)
    edges = json.loads(circuit.save(tmp_path / "c.json").read_text())["edges"]
    assert sorted(edges, key=lambda name: -edges[name]["score"])[:10] == circuit.edges
    assert Circuit.load(tmp_path / "c.json").effects == circuit.effects
    assert Circuit.top(tmp_path / "c.json", 10, signed=True, prune=False) == circuit


@pytest.mark.parametrize(("name", "expected"), json.loads((FIRST / "expected.json").read_text()).items())
def test_the_first_circuit_files_open_whole(tmp_path, name, expected):
    circuit = Circuit.load(FIRST / f"{name}.json")
    for own in (circuit, Circuit.load(circuit.save(tmp_path / "again.json"))):
        assert (own.edges, own.effects) == (list(expected["effects"]), expected["effects"])
        np.testing.assert_equal(own.stability, expected["stability"] or np.nan)
        assert own.heads == ({(0, 1): None, (1, 0): ["S2", -1]} if name == "heads" else None)
    first, again = (json.loads(path.read_text()) for path in (FIRST / f"{name}.json", tmp_path / "again.json"))
    assert again["edges"] == first["edges"]
    assert again["normscope"].items() >= first["normscope"].items()


def test_the_first_files_and_results_still_know_what_chose_them(bridge):
    circuit = Circuit.top(FIRST / "ranking", 40)
    assert circuit.effects == Circuit.load(FIRST / "top.json").effects
    assert scored(bridge(), pairs=SHORT + OTHERS, circuit=FIRST / "top.json") == [3, 4]
    assert scored(bridge(), pairs=[OTHERS[0] | {"group": "a"}, OTHERS[1]], circuit=circuit) == [1]
    texts = [STARTS[0] + " went", *tiny.TEXTS[:2]]
    assert scored(bridge(), texts=texts, max_tokens=8, circuit=FIRST / "loss.json") == [1, 2]
    curve = analyses.faithfulness(bridge(), OTHERS, ranking=FIRST / "ranking", sizes=40, random=0)
    alone = analyses.faithfulness(bridge(), OTHERS, circuit=circuit, random=0)
    assert value(curve, "faithfulness_40") == pytest.approx(value(alone, "faithfulness"))


def test_a_mirror_or_a_member_of_the_same_group_is_not_held_out(bridge, tmp_path):
    ranking = analyses.edge_patching(bridge(), GROUPED, estimator="gradient")
    near, path = [mirror(SHORT[2]), OTHERS[0] | {"group": "b"}], Circuit.top(ranking, 80).save(tmp_path / "c.json")
    assert scored(bridge(), pairs=[*near, OTHERS[1]], circuit=path) == [2]
    assert scored(bridge(), pairs=[*near, OTHERS[1]], ranking=path, sizes=80) == [2]
    without = Circuit.top(analyses.edge_patching(bridge(), GROUPED[:2], estimator="gradient"), 80)
    curve = analyses.faithfulness(bridge(), near, ranking=ranking, sizes=80, random=0)
    alone = analyses.faithfulness(bridge(), near, circuit=without, random=0)
    assert value(curve, "faithfulness_80") == pytest.approx(value(alone, "faithfulness"))


def test_documents_that_start_alike_are_different(bridge):
    texts = [STARTS[0] + end for end in (" went", " gave", " to the", " a")]
    ranking = analyses.edge_patching(bridge(), texts=texts[:2], estimator="gradient")
    assert sorted(ranking.tables["pairs"]["fold"]) == [0, 1]
    assert scored(bridge(), texts=texts[1:], circuit=Circuit.top(ranking, 40)) == [1, 2]


def test_one_group_is_one_fold_and_gives_no_interval(bridge):
    for pairs in (GROUPED[:2], [SHORT[0], mirror(SHORT[0])]):
        result = analyses.edge_patching(bridge(), pairs, estimator="gradient")
        assert result.tables["pairs"]["fold"].tolist() == [0, 0]
        assert result.tables["edges"]["effect_low"].isna().all()


def test_an_edge_has_the_interval_that_any_other_mean_has(bridge):
    words = [" the", " a", " to", " and", " John", " Mary", " went"]
    pairs = [pair(f"{word} John and Mary", f"{word} Mary and Mary") | {"group": f"g{word}"} for word in words]
    pairs.append(OTHERS[1] | {"group": "g the"})
    edge = analyses.edge_patching(bridge(), pairs, estimator=None, exact="m2->logits").tables["edges"]
    path = analyses.path_patching(bridge(), pairs).tables["paths"].query("sender == 'm2'")
    columns = ["effect", "effect_low", "effect_high"]
    np.testing.assert_allclose(edge[columns], path[columns], rtol=1e-6)
