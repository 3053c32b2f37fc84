"""Every kind of answer, replacement and frozen norms against literal passes, and 16-bit weights against float32."""

import pandas as pd
import pytest
import tiny
import torch
from literal_patching import SHORT, table
from literal_tasks import LiteralTask, means, zeros
from questions import question

import analyses
import interp
from interp.models.architecture import linear, readout
from interp.models.lens.model import Model
from interp.patching.replacement import Replacement

pytestmark = pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")

ANSWERS, WRONGS = [" Mary to the", " Mary and John", " the"], [" John to", " a"]
TASK = [SHORT[0] | {"answer": ANSWERS, "wrong": WRONGS}, SHORT[1] | {"answer": " the John"}, SHORT[2]]
TEXTS = [" Mary and John to the Mary", " the John to a", "a"]


def prompt(pair, name):
    return tiny.ids(tiny.END + pair[name])


def check(result, literal, number=0, tolerance=1e-9, **where):
    """The largest effect at each site, and the largest in the first layer."""
    for site in result.tables["effects"]["site"].unique():
        exact = table(result, site=site, pair=number, **where)
        estimates = table(result, "attribution", site=site, pair=number, **where)
        for cell in {exact.abs().idxmax(), exact.loc[[0]].abs().idxmax()}:
            assert exact[cell] != 0
            assert exact[cell] == pytest.approx(literal.exact((site, *cell)), abs=tolerance)
            assert estimates[cell] == pytest.approx(literal.gradient((site, *cell)), abs=tolerance)


@pytest.mark.parametrize(
    ("family", "metric", "tolerance"),
    [
        ("gpt2", "probability_difference", 1e-12),
        ("neox", "log_probability", 1e-9),
        ("gemma2", "logit_difference", 2e-5),
    ],
)
def test_sets_of_phrases_equal_one_pass_for_each_phrase(bridge, family, metric, tolerance):
    result = analyses.patching(bridge(family), TASK, metric=metric, site=["resid_pre", "z"])
    literal = LiteralTask(bridge(family), prompt(TASK[0], "corrupt"), prompt(TASK[0], "clean"), metric, ANSWERS, WRONGS)
    assert result.tables["pairs"]["corrupt"][0] == pytest.approx(literal.score().item(), abs=tolerance)
    check(result, literal, tolerance=tolerance)
    alone = analyses.patching(bridge(family), TASK[1:2], metric=metric, site=["resid_pre", "z"])
    assert table(alone).tolist() == pytest.approx(table(result, pair=1).tolist(), abs=tolerance)


def test_every_estimator_takes_a_set_of_phrases(folder):
    """Near a small patch the model is linear, so each estimator but RelP must approach the exact effect."""
    model = interp.load(folder(), dtype="float64")
    mary, john = tiny.ids(" Mary John")[0]
    with torch.no_grad():
        model.embed.weight[mary] = model.embed.weight[john].lerp(model.embed.weight[mary], 1e-4)
    estimators = ["gradient", "integrated", "atp_star", "relp"]
    result = analyses.patching(model, TASK[:1], metric="probability_difference", site=["k", "z"], estimator=estimators)
    errors = result.tables["errors"].groupby("estimator")["nmae"].max()
    assert errors[estimators[:3]].max() < 0.1
    assert 1 < errors["relp"] < 500


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("family", "tolerance"), [("gpt2", 1e-9), ("gemma3", 5e-5), ("olmo2", 5e-5)])
def test_frozen_norms_equal_a_pass_with_every_scale_pinned(bridge, family, tolerance, hooked):
    model = bridge(family)
    with model.hooks([("blocks.0.hook_in", lambda x, hook: None)] * hooked):
        result = analyses.patching({"m": model}, TASK[1:], site=["mlp_out", "q"], norms="both")
    assert any("your hooks" in note for note in result.notes) == hooked
    live, frozen = (result.tables["pairs"].query("checkpoint == @name") for name in ("m", "m (frozen norms)"))
    assert live[["clean", "corrupt"]].to_numpy().tolist() == frozen[["clean", "corrupt"]].to_numpy().tolist()
    assert result.provenance["m (frozen norms)"]["rounding"] < tolerance
    base, source = prompt(TASK[1], "corrupt"), prompt(TASK[1], "clean")
    literal = LiteralTask(model, base, source, "logit_difference", [" the John"], [" John"], frozen=True)
    check(result, literal, tolerance=tolerance, checkpoint="m (frozen norms)")


def test_frozen_norms_with_the_other_estimators(bridge):
    options = {"estimator": ["gradient", "integrated"], "steps": 40, "causes": True, "norms": "frozen"}
    result = analyses.patching(bridge(), SHORT[2:], **options)
    cell = (0, 2, -1)  # The one embedding that differs: integrated gradients follow exactly this patch.
    exact, estimate = (table(result, name, estimator="integrated")[cell] for name in ("exact", "attribution"))
    assert estimate == pytest.approx(exact, rel=0.01)
    assert exact != pytest.approx(result.tables["pairs"]["gap"].item(), rel=0.02)
    assert tiny.value(result, "share_norms") == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_mean_and_zero_need_no_corrupt_prompt(bridge, ablation):
    model, pairs = bridge(), [{key: pair[key] for key in ("clean", "answer")} for pair in TASK]
    source = means(model, [prompt(pair, "clean") for pair in pairs]) if ablation == "mean" else zeros
    result = analyses.patching(
        model, pairs, ablation=ablation, metric="log_probability", site=["mlp_out", "v"], together=2
    )
    check(result, LiteralTask(model, prompt(pairs[0], "clean"), source, "log_probability", ANSWERS))
    assert all(result.plot(view).data for view in result.views)


@pytest.mark.parametrize(("metric", "by_position"), [("loss", False), ("loss", True), ("kl", False)])
def test_ablation_on_text(bridge, metric, by_position):
    model, options = bridge("neox"), {"metric": metric, "by_position": by_position, "site": ["attn_out", "z"]}
    result = analyses.patching(model, texts=TEXTS, ablation="mean", **options)
    source = means(model, [tiny.ids(text) for text in TEXTS])
    check(result, LiteralTask(model, tiny.ids(TEXTS[1]), source, metric), number=1)
    if (metric, by_position) == ("loss", False):
        assert tiny.value(result, "clean") == pytest.approx(tiny.value(analyses.confidence(model, TEXTS), "loss"))
        one = analyses.ablate(model, TEXTS, heads=[(1, 2)])
        assert tiny.value(one, "effect") == pytest.approx(result.tables["cells"].query("cell == '1.2'")["exact"].item())
        assert all(result.plot(view).data for view in result.views)


def test_resampling_takes_another_prompt_of_the_same_length_in_any_order(bridge):
    pairs = [*SHORT, SHORT[2] | {"clean": " a Mary to"}, SHORT[2]]
    units = question().options.prompts(pairs).tokenise(Model(bridge()).encoder).units
    donors = [Replacement("resample", units, 0).prompt(unit).tolist() for unit in units]
    assert donors == [Replacement("resample", units[::-1], 0).prompt(unit).tolist() for unit in units]
    for unit, donor in zip(units, donors, strict=True):
        assert len(donor) == len(unit.tokens)
        assert donor != unit.tokens.tolist()
        assert donor.count(0) == 1 == donor[0] + 1  # One BOS, at the start.
    assert donors[2] == donors[4] == units[3].tokens.tolist()
    result = analyses.patching(bridge(), pairs, ablation="resample", site="z")
    source = torch.tensor([donors[1]])
    check(result, LiteralTask(bridge(), prompt(SHORT[1], "clean"), source, "logit_difference", [" Mary"], [" John"]), 1)
    with pytest.raises(interp.NormscopeError, match="two different"):
        analyses.patching(bridge(), [SHORT[0]] * 2, ablation="resample")


def test_ablating_or_keeping_heads_is_one_pass_with_them_replaced(bridge):
    model, heads = bridge(), [(0, 1), (2, 3), (2, 0)]
    everything = [(layer, head) for layer in range(tiny.LAYERS) for head in range(tiny.HEADS)]
    base, source = prompt(TASK[0], "clean"), prompt(TASK[0], "corrupt")
    literal = LiteralTask(model, base, source, "logit_difference", ANSWERS, WRONGS, frozen=True)

    def effect(replaced):
        return literal.exact(*(("z", layer, -1, head) for layer, head in replaced))

    options = {"pairs": TASK[:1], "ablation": "corrupt", "norms": "frozen"}
    assert tiny.value(analyses.ablate(model, heads=heads, **options), "effect") == pytest.approx(effect(heads))
    kept, others = analyses.ablate(model, keep=heads, **options), effect(set(everything) - set(heads))
    assert tiny.value(kept, "effect") == pytest.approx(others)
    assert tiny.value(kept, "faithfulness") == pytest.approx(1 - others / effect(everything))
    assert tiny.value(analyses.ablate(model, keep=everything, **options), "faithfulness") == 1
    assert tiny.value(analyses.ablate(model, keep=[], **options), "faithfulness") == 0
    for bad, message in (
        ({}, "either heads="),
        ({"heads": heads, "keep": heads}, "either"),
        ({"heads": [(3, 0)]}, "a3.h0"),
    ):
        with pytest.raises(interp.NormscopeError, match=message):
            analyses.ablate(model, TEXTS, **bad)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bfloat16_weights_give_the_effects_of_the_same_weights_in_float32(tmp_path, monkeypatch, family):
    tiny.save(tiny.plain(family).bfloat16(), tmp_path)
    narrow, wide = (interp.load(tmp_path, dtype=dtype) for dtype in ("bfloat16", "float32"))
    stored = dict(narrow.named_parameters())

    def hooked(model):
        with model.hooks([("blocks.1.hook_in", lambda x, hook: x / 2)]):
            return analyses.patching(model, TASK[1:], site="z").tables["effects"]

    calls = [
        lambda model: analyses.patching(model, TASK[1:], site="z", metric="log_probability").tables["effects"],
        hooked,
        lambda model: analyses.ablate(model, TEXTS, heads=[(1, 1)]).tables["documents"],
        lambda model: analyses.direct_effect(model, TEXTS).tables["heads"],
        lambda model: analyses.entropy_neurons(model, TEXTS).tables["neurons"].filter(regex="effect|change"),
    ]
    expected = [call(wide) for call in calls]
    # As for a large model: the unembedding is never folded, and weights are converted in several pieces.
    monkeypatch.setattr(readout, "_LARGEST_FOLDED", 0)
    monkeypatch.setattr(readout.Readout, "directions", None)
    monkeypatch.setattr(linear, "column_slices", lambda weight: [slice(0, 7), slice(7, None)])
    for call, right in zip(calls, expected, strict=True):
        pd.testing.assert_frame_equal(call(narrow), right, rtol=1e-3, atol=2e-5)
    assert all(parameter is stored[name] for name, parameter in narrow.named_parameters())
