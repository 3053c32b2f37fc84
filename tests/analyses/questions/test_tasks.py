"""`score`, `direct_effect` on pairs and `entropy_neurons` beside a twin, with GPT-2's known answers for tasks."""

import json
import shutil

import pytest
import tiny
import torch
from literal_patching import SHORT, table
from literal_tasks import LiteralTask
from paths import FORMATS
from tiny import value

import analyses
import interp

SETS = [SHORT[0] | {"answer": [" Mary", " the"], "wrong": [" John", " a", " to"], "kind": "set"}]
SETS += [pair | {"kind": "token"} for pair in SHORT[1:]]


@pytest.mark.slow
def test_the_known_answers_on_gpt2(gpt2):
    war, years = "The war lasted from the year 1732 to the year 17", [f"{year:02}" for year in range(100)]
    sets = {"clean": war, "answer": years[33:], "wrong": years[:33]}
    assert value(analyses.score(gpt2, sets, metric="probability_difference"), "clean") == pytest.approx(0.956524, 1e-4)
    phrase = analyses.score(gpt2, {"clean": war, "answer": "45, and then"})
    assert value(phrase, "clean") == pytest.approx(-10.9659, 1e-4)

    clean = "Then, Mary and John went to the store. John gave a drink to"
    pair = {"clean": clean, "corrupt": clean.replace("John gave", "Mary gave"), "answer": " Mary", "wrong": " John"}
    result = analyses.ablate(gpt2, pairs=pair, heads=[(5, 5)], ablation="corrupt", norms="both")
    assert result.tables["pairs"]["effect"].tolist() == pytest.approx([-0.55386, -0.509983], abs=1e-4)


def test_score_takes_corrupt_prompts_of_any_length_or_none(bridge):
    pairs = [SETS[0] | {"corrupt": " to"}, {key: x for key, x in SETS[1].items() if key != "corrupt"}, SETS[2]]
    result = analyses.score(bridge(), pairs, metric="probability_difference")
    rows = result.tables["pairs"]
    for name in ("clean", "corrupt"):
        tokens = tiny.ids(tiny.END + pairs[0][name])
        literal = LiteralTask(bridge(), tokens, tokens, "probability_difference", pairs[0]["answer"], pairs[0]["wrong"])
        assert rows[name][0] == pytest.approx(literal.score().item())
        assert value(result, name) == pytest.approx(rows[name].mean())
    drawn = result.tables["scores"][["score", "score_low", "score_high"]].to_numpy()
    assert drawn == pytest.approx(result.summary[["value", "low", "high"]][:2].to_numpy())
    assert rows["corrupt"].isna().tolist() == [False, True, False]
    assert value(result, "gap") == pytest.approx((rows["clean"] - rows["corrupt"]).mean())
    assert any("1 pairs with no corrupt prompt" in note for note in result.notes)
    assert rows["correct"].equals(rows["clean"] > 0)
    split = analyses.score(bridge(), pairs, metric="probability_difference", by="kind")
    assert split.summary.query("metric == 'clean'")["value"].tolist() == pytest.approx(
        rows.groupby("kind")["clean"].mean().tolist()
    )
    assert all(split.plot(view).data for view in split.views)


def test_with_no_wrong_answer_a_prompt_is_right_if_greedy_decoding_gives_an_answer(bridge):
    top = bridge()(torch.tensor([[0, 40, 50]]))[0, -1].argmax().item()
    pairs = [{"clean": [40, 50], "answer_id": ids} for ids in ([top + 1, top], top + 1)]
    result = analyses.score(bridge(), pairs)
    assert result.options["metric"] == "log_probability"
    assert result.tables["pairs"]["correct"].tolist() == [True, False]
    assert value(result, "accuracy") == 0.5


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_direct_effect_keeps_each_prompt_and_takes_a_set_for_its_mean_logit(bridge, family):
    result = analyses.direct_effect(bridge(family), pairs=SETS)
    scores = analyses.score(bridge(family), SETS).tables["pairs"]["clean"]
    assert result.tables["pairs"]["logit"].tolist() == pytest.approx(scores.tolist(), abs=1e-5)
    effects = result.tables["effects"].query("component == 'head'")
    assert effects["kind"].unique().tolist() == ["set", "token"]
    means = effects.groupby(["layer", "head"])["direct_effect"].mean()
    assert result.tables["heads"]["direct_effect"].tolist() == pytest.approx(means.tolist())
    with pytest.raises(interp.NormscopeError, match="must be one token"):
        analyses.direct_effect(bridge(family), pairs=[SHORT[0] | {"answer": " Mary to"}])


@pytest.mark.parametrize("norms", ["live", "frozen"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_last_mlps_direct_effect_is_its_zero_ablation(bridge, family, norms):
    direct = analyses.direct_effect(bridge(family), pairs=SHORT[2:], norms=norms).tables["mlps"]["direct_effect"]
    ablated = analyses.patching(bridge(family), SHORT[2:], site="mlp_out", ablation="zero", estimator=None, norms=norms)
    assert direct.iloc[-1] == pytest.approx(-table(ablated)[tiny.LAYERS - 1, 3, -1], abs=1e-5)


def test_with_frozen_norms_no_neuron_acts_through_the_norm(bridge):
    result = analyses.entropy_neurons({"m": bridge()}, tiny.TEXTS, norms="both")
    assert value(result, "total_effect", "m (frozen norms)") == pytest.approx(value(result, "frozen_effect", "m"))
    assert value(result, "norm_share", "m (frozen norms)") == 0 != value(result, "norm_share", "m")


def test_the_controls_interval_covers_which_neurons_were_drawn(bridge):
    """On plenty of text the documents' own spread is small, and nearly all of the doubt is in the draw."""
    texts = torch.randint(5, tiny.VOCAB, (60, 20), generator=torch.Generator().manual_seed(0)).tolist()
    every = analyses.entropy_neurons(bridge(), texts, controls=1000)
    few = analyses.entropy_neurons(bridge(), texts)
    effects = few.tables["controls"]["total_effect"]
    low, high = (value(few, "control_effect", column=end) for end in ("low", "high"))
    assert low < value(every, "control_effect") < high
    assert high - effects.mean() > 2.776 * effects.sem()  # Student's t, for five neurons.
    assert analyses.entropy_neurons(bridge(), tiny.TEXTS, controls=1).summary["low"].isna().sum() == 1


def test_a_twins_added_neurons_are_left_out_and_the_rest_pair_with_the_originals(folder, tmp_path):
    own = tiny.plain().transformer.h[0].mlp.c_fc.nf
    tiny.save(tiny.plain("gpt2-ln-free", n_inner=2 * own), tmp_path)
    manifest = json.loads((FORMATS / "twin-1" / "normscope.json").read_text())
    manifest |= {"reused_neurons": {}, "added_neurons": {"first": own, "count": own}}
    (tmp_path / "normscope.json").write_text(json.dumps(manifest))
    result = analyses.entropy_neurons({"original": folder(), "twin": tmp_path}, tiny.TEXTS, norms="crossed")
    for name in ("neurons", "controls", "scores"):
        original, frozen, twin, restored = (x["neuron"].tolist() for _, x in result.tables[name].groupby("checkpoint"))
        assert original == frozen == twin == restored
    assert result.summary.query("metric == 'norm_share'")["high"].max() <= 100


def test_a_change_on_text_says_that_a_twins_first_prediction_is_built_in(folder, tmp_path):
    shutil.copytree(folder("gpt2-ln-free"), tmp_path / "twin")
    manifest = json.loads((FORMATS / "twin-1" / "normscope.json").read_text()) | {"silenced_neurons": {"0": [1]}}
    (tmp_path / "twin" / "normscope.json").write_text(json.dumps(manifest))
    models = {"original": folder(), "twin": tmp_path / "twin"}
    results = [analyses.layer_order(models, tiny.TEXTS, variants="skip")]
    results += [analyses.ablate(models, heads="a0.h0", **given) for given in ({"texts": tiny.TEXTS}, {"pairs": SHORT})]
    said = [[note.split(":")[0] for note in result.notes if "a text's first token" in note] for result in results]
    assert said == [["twin"], ["twin"], []]


def test_neurons_that_a_twin_rewired_are_left_out_for_every_checkpoint(bridge, folder, tmp_path):
    alone = analyses.entropy_neurons(bridge(), tiny.TEXTS)
    rewired = [int(alone.tables[name]["neuron"][0]) for name in ("neurons", "controls")]
    shutil.copytree(folder("gpt2-ln-free"), tmp_path / "twin")
    manifest = json.loads((FORMATS / "twin-1" / "normscope.json").read_text())
    manifest["reused_neurons"] = {"0": [int(alone.tables["neurons"]["neuron"][1])], str(tiny.LAYERS - 1): rewired}
    (tmp_path / "twin" / "normscope.json").write_text(json.dumps(manifest))
    models = {"original": bridge(), "twin": interp.load(tmp_path / "twin", dtype="float64")}

    result = analyses.entropy_neurons(models, tiny.TEXTS)
    for name in ("neurons", "controls"):
        original, twin = (rows["neuron"].tolist() for _, rows in result.tables[name].groupby("checkpoint"))
        assert original == twin
        assert set(alone.tables[name]["neuron"]) - set(original) == set(rewired) & set(alone.tables[name]["neuron"])
    assert result.tables["scores"].query("rewired")["rank"].isna().tolist() == [True] * 4

    asked = analyses.entropy_neurons(models, tiny.TEXTS, neurons=rewired[:1])
    assert asked.tables["neurons"]["rewired"].all()
    assert any(f"Neuron {rewired[0]} was rewired by the recipe of twin" in note for note in asked.notes)
