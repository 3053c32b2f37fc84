"""Neurons in `patching`, `ablate`, `direct_effect` and `custom`, and the neurons that a twin adds."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from literal_patching import SHORT, hook_name, table
from literal_tasks import LiteralTask
from paths import FORMATS
from tiny import value

import analyses
import interp
from interp.results.intervals import mean_intervals

OWN, ADDED = 4 * tiny.WIDTH, 6


def literal(model, row, base="corrupt", source="clean"):
    prompts = (tiny.ids(tiny.END + row[name]) for name in (base, source))
    return LiteralTask(model, *prompts, "logit_difference", [row["answer"]], [row["wrong"]])


@pytest.mark.parametrize(("family", "tolerance"), [("gpt2", 1e-9), ("llama", 1e-5), ("gemma2", 5e-5)])
def test_every_neuron_is_estimated_and_the_largest_are_patched(bridge, family, tolerance):
    model = bridge(family)
    result = analyses.patching(model, SHORT, site="neurons", screen=5, audit=2)
    neurons = result.tables["neurons"].set_index(["layer", "neuron"])
    patched = neurons["exact"].dropna().index
    assert set(patched) == set(neurons["attribution"].abs().nlargest(5).index)
    layer, neuron = patched[0]
    for column, method in (("exact", LiteralTask.exact), ("attribution", LiteralTask.gradient)):
        each = np.array([[method(literal(model, row), ("neurons", layer, -1, neuron))] for row in SHORT])
        found = neurons.loc[(layer, neuron), [column, f"{column}_low", f"{column}_high"]].tolist()
        assert found == pytest.approx(np.ravel(mean_intervals(each, np.ones(3))), abs=10 * tolerance)
    assert max(map(len, result.tables.values())) == len(neurons)
    assert f"m{layer}.n{neuron}" in repr(result)
    assert all(result.plot(view).data for view in result.views)


def test_the_audit_of_neurons_estimates_the_error_over_all(bridge):
    def error(**options):
        return value(analyses.patching(bridge(), SHORT, site="neurons", **options), "attribution_nmae")

    assert error(screen=5, audit=150) == pytest.approx(error(screen=tiny.LAYERS * OWN), rel=0.15)


def test_neurons_split_by_a_column_and_resume(bridge, tmp_path):
    rows = [row | {"half": half} for row, half in zip(SHORT, "aba", strict=True)]

    def neurons(rows, **options):
        return analyses.patching(bridge(), rows, site="neurons", screen=2, audit=1, **options).tables["neurons"]

    split = neurons(rows, by="half", resume=tmp_path)
    columns = ["attribution", "attribution_low", "attribution_high"]
    np.testing.assert_allclose(split.query("half == 'a'")[columns], neurons(rows[::2])[columns], atol=1e-10)
    pd.testing.assert_frame_equal(neurons(rows, by="half", resume=tmp_path), split)


def test_keeping_a_neuron_ablates_the_others(bridge):
    model, options = bridge(), {"pairs": SHORT[:1], "ablation": "corrupt"}
    others = [("neurons", 2, -1, neuron) for neuron in range(OWN) if neuron != 7]
    expected = literal(model, SHORT[0], "clean", "corrupt").exact(("mlp_out", 0, -1, -1), *others)
    assert value(analyses.ablate(model, keep=["m1", "m2.n7"], **options), "effect") == pytest.approx(expected)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_an_mlps_direct_effect_splits_into_its_neurons(bridge, family):
    model = bridge(family)
    result = analyses.direct_effect(model, pairs=SHORT[:1], neurons=["m2", 0])
    neurons = result.tables["neurons"].set_index(["layer", "neuron"])
    if family == "gemma2":  # Its MLP has no bias, so the neurons are all of it.
        assert neurons["dla"].groupby("layer").sum().tolist() == pytest.approx(
            result.tables["mlps"]["dla"][::2].tolist()
        )
        return
    top = neurons["direct_effect"][2].abs().idxmax()  # In the last MLP, a neuron has no other effect.
    ablated = analyses.ablate(model, SHORT[:1], heads=f"m2.n{top}", ablation="zero")
    assert neurons["direct_effect"][2, top] == pytest.approx(-value(ablated, "effect"))
    assert result.plot().data
    with pytest.raises(interp.NormscopeError, match="no MLP m3"):
        analyses.direct_effect(model, pairs=SHORT, neurons=3)


def test_a_custom_vector_of_any_length_has_intervals(bridge):
    def measure(model, tokens):
        cache = model.run_with_cache(tokens)[1]
        neurons = torch.stack([cache[hook_name(model, "neurons", layer)][0, -1] for layer in range(tiny.LAYERS)])
        return {"all": neurons, "few": neurons[1, :7], "one": neurons[1, 5]}

    result = analyses.custom(bridge(), measure, tiny.TEXTS)
    one = [value(result, "one", column=column) for column in ("value", "low", "high")]
    assert result.tables["few"].query("index == 5").filter(like="few").iloc[0].tolist() == pytest.approx(one)
    row = result.tables["all"].query("layer == 1 and neuron == 5")
    assert row.filter(like="all").iloc[0].tolist() == pytest.approx(one)
    assert all(result.plot(view).data for view in result.views)


@pytest.fixture(scope="module")
def models(bridge, tmp_path_factory):
    """An original, and a stand-in for its twin, which has more neurons in each MLP."""
    folder = tiny.save(tiny.plain("gpt2-ln-free", n_inner=OWN + ADDED), tmp_path_factory.mktemp("widened"))
    manifest = json.loads((FORMATS / "twin-1" / "normscope.json").read_bytes())
    manifest |= {"added_neurons": {"first": OWN, "count": ADDED}, "silenced_neurons": {"1": [3]}, "marks": []}
    (folder / "normscope.json").write_text(json.dumps(manifest))
    return {"original": bridge(), "twin": interp.load(folder, dtype="float64")}


def test_a_twins_added_neurons_are_shown_apart_and_marked(models):
    row, added = SHORT[2], [("neurons", 2, -1, neuron) for neuron in range(OWN, OWN + ADDED)]
    patched = analyses.patching(models, [row], site="mlp_out")
    apart = patched.tables["added_neurons"].query("layer == 2").iloc[-1]
    assert (apart["checkpoint"], apart["basis"]) == ("twin", "built in")
    assert apart["exact"] == pytest.approx(literal(models["twin"], row).exact(*added))
    assert apart["exact"] != pytest.approx(table(patched, checkpoint="twin").iloc[-1])

    ablated = analyses.ablate(models, [row], heads="m2", ablation="zero")
    effect = value(
        analyses.ablate(models["twin"], [row], heads=[f"m2.n{x[3]}" for x in added], ablation="zero"), "effect"
    )
    assert value(ablated, "added_neurons_effect") == pytest.approx(effect)
    marked = ablated.basis.query("basis == 'built in'")
    assert marked[["checkpoint", "metric"]].to_numpy().tolist() == [["twin", "added_neurons_effect"]]

    direct = analyses.direct_effect(models, pairs=[row])
    assert direct.tables["added_neurons"]["direct_effect"].iloc[-1] == pytest.approx(-effect)
    for result in (patched, direct):
        assert "Built into twin" in result.plot("added_neurons").to_json()
    assert "comes from added neurons" in patched.plot().to_json().replace("\\u003cbr\\u003e", " ")


def test_a_twin_pairs_with_its_original_neuron_by_neuron(models):
    result = analyses.patching(models, SHORT, site="neurons", screen=4, audit=1, norms="crossed")
    neurons = result.tables["neurons"]
    patched = neurons.dropna(subset="exact").groupby(["layer", "neuron"])["checkpoint"].nunique()
    assert patched.tolist() == [4] * 4
    assert len(result.tables["component_differences"].query("checkpoint == 'twin'")) == 4
    built_in = neurons.query("basis == 'built in' and checkpoint == 'twin' and layer == 1")["neuron"]
    assert built_in.tolist() == [3, *range(OWN, OWN + ADDED)]
