"""What `analyses.patching` reports: known answers on GPT-2, its statistics, alignment, screening and refusals."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from expected import EXPECTED, assert_matches
from literal_patching import SHORT, pair, table
from questions import report_section
from scipy.stats import spearmanr
from tiny import value

import analyses
import interp
from analyses.cli import main

ALIGNED = [pair(f" Mary{word} John to the", f" Mary{word} Mary to the") for word in (" and", " the", " a", " to")]


def test_the_known_answer_on_gpt2(gpt2):
    expected = EXPECTED["patching"]
    result = analyses.patching(gpt2, [{key: expected[key] for key in ("clean", "corrupt", "answer", "wrong")}])
    for column in ("exact", "attribution"):
        assert_matches(table(result, column).to_numpy().reshape(12, 16), expected[column])
    for metric in ("gap", "attribution_nmae"):
        assert_matches(value(result, metric), expected[metric])
    figure = result.plot()
    assert [np.shape(trace.z) for trace in figure.data] == [(12, 5)] * 3  # From the first token that differs.
    assert figure.layout.xaxis.ticktext[-1] == " to"


def test_screening_finds_gpt2s_name_movers(gpt2):
    clean = EXPECTED["patching"]["clean"]
    result = analyses.patching(gpt2, pair(clean, clean.replace("John gave", "Mary gave")), site="z", screen=8, audit=1)
    verified = table(result, how="verified")
    assert verified[9, -1, 9] > 0.5
    assert verified[10, -1, 7] < -0.5  # A negative name mover.


@pytest.fixture(scope="module")
def compared(bridge):
    models = {"a": bridge(), "b": bridge("gpt2-ln-free")}
    return analyses.patching(models, ALIGNED + SHORT[1:2], top_k=2)


def test_errors_follow_their_definitions(compared):
    effects = compared.tables["effects"].query("checkpoint == 'a' and how == 'patched'")

    def errors(rows):
        pairs = [own for _, own in rows.groupby("pair")]
        k = [min(2, len(own) // 2) for own in pairs]
        tops = [
            [set(own[c].abs().nlargest(n).index) for c in ("exact", "attribution")]
            for own, n in zip(pairs, k, strict=True)
        ]
        return [
            100 * (rows["attribution"] - rows["exact"]).abs().sum() / rows["exact"].abs().sum(),
            np.mean([spearmanr(own["exact"], own["attribution"]).statistic for own in pairs]),
            np.mean([len(a & b) / len(a) for a, b in tops]),
        ]

    names = ["attribution_nmae", "rank_correlation", "top_k_recall"]
    assert [value(compared, name, "a") for name in names] == pytest.approx(errors(effects))
    layer = compared.tables["layers"].query("checkpoint == 'a' and layer == 1").iloc[0]
    assert layer[["nmae", *names[1:]]].tolist() == pytest.approx(errors(effects.query("layer == 1")))
    assert layer["nmae_low"] < layer["nmae"] < layer["nmae_high"]


def test_the_papers_improvement_under_both_averages(compared):
    rows = compared.tables["effects"].merge(compared.tables["pairs"]).eval("error = attribution - exact")
    gaps = compared.tables["pairs"].groupby("checkpoint")["gap"].sum().abs()
    each = (rows["error"] / rows["gap"]).abs().groupby([rows["checkpoint"], rows["layer"]]).sum() / 5
    cells = rows.groupby(["checkpoint", "layer", "group", "position"])["error"].sum()
    first = cells.abs().groupby(["checkpoint", "layer"]).sum().div(gaps, level="checkpoint")
    for averaging, error in {"per_pair": each, "mean_first": first}.items():
        gain = error["a"] - error["b"]
        layers, overall = (
            compared.tables[name].set_index("averaging").loc[averaging]
            for name in ("improvement", "improvement_summary")
        )
        assert layers["improvement"].tolist() == pytest.approx(gain.tolist())
        assert overall[["mean", "sd"]].tolist() == pytest.approx([gain.mean(), gain.std()])
        assert f"mean {gain.mean():+z.3f}" in " ".join(repr(compared).split())


def test_results_made_apart_give_the_same_improvement(bridge, compared, tmp_path):
    apart = [
        analyses.patching({label: bridge(family)}, ALIGNED + SHORT[1:2], top_k=2).save(tmp_path / label)
        for label, family in (("a", "gpt2"), ("b", "gpt2-ln-free"))
    ]
    joined = interp.compare(*map(interp.load_result, apart))
    pd.testing.assert_frame_equal(joined.tables["improvement"], compared.tables["improvement"])


def test_only_aligned_positions_are_averaged(bridge, compared):
    cells, effects = (compared.tables[name].query("checkpoint == 'a'") for name in ("cells", "effects"))
    assert effects.groupby("pair")["group"].first().tolist() == [0, 0, 0, 0, 1]
    means = effects.groupby(["group", "layer", "position"])[["exact", "attribution_normalised"]].mean()
    pd.testing.assert_frame_equal(cells.set_index(means.index.names)[means.columns], means, check_index_type=False)
    assert cells.query("group == 1")["exact_low"].isna().all()
    assert any("not aligned" in note for note in compared.notes)
    assert compared.plot().layout.xaxis.ticktext[1:] == (" to", " the")
    assert compared.tables["maps"]["label"][0] == " John → Mary"
    every = analyses.patching(bridge(), ALIGNED, ablation="zero", estimator=None)
    assert every.plot().layout.xaxis.ticktext[:4] == ("BOS", " Mary", "e.g. a", " John")


def test_roles_align_prompts_of_different_lengths(bridge):
    pairs = [
        SHORT[0] | {"roles": {"S2": [" John", 1], "END": -1}},
        SHORT[1] | {"roles": {"END": 4, "S2": [" John", 0]}},
    ]
    result = analyses.patching(bridge(), pairs)
    found = result.tables["roles"].set_index(["role", "layer"])["exact"]
    assert found["S2", 1] == pytest.approx((table(result, pair=0)[1, 5, -1] + table(result, pair=1)[1, 1, -1]) / 2)
    assert result.plot().layout.xaxis.ticktext == ("S2", "END", "all others,<br>summed")
    assert "[S2]" in (example := result._views["effects"].footnote) and example.endswith("[END]”.")
    unnamed = result.tables["effects"].query("role.isna() and layer == 1").groupby("pair")["exact"].sum()
    assert (unnamed != 0).any()
    assert found["all others, summed", 1] == pytest.approx(unnamed.mean())


def test_a_pair_with_no_gap_is_kept_raw_and_counted(bridge):
    same = pair(ALIGNED[0]["clean"], ALIGNED[0]["clean"])
    result = analyses.patching(bridge(), [*ALIGNED[:2], same], site="z")
    assert (table(result, pair=2) == 0).all()
    assert table(result, "exact_normalised", pair=2).isna().all()
    assert result.tables["pairs"]["zero_gap"].tolist() == [False, False, True]
    assert any("1 of 3 pairs (2)" in note for note in result.notes)
    effects = result.tables["effects"].groupby(["layer", "head"])
    assert result.tables["cells"]["exact"].tolist() == pytest.approx((effects["exact"].sum() / 3).tolist())
    normalised = effects["exact_normalised"].sum() / 2
    assert result.tables["cells"]["exact_normalised"].tolist() == pytest.approx(normalised.tolist())
    alone = analyses.patching(bridge(), [same], causes=True, screen=2)
    assert value(alone, "gap") == 0
    assert all(alone.plot(view) for view in alone.views)


def test_screening_patches_the_top_cells_and_a_weighted_sample(bridge):
    options = {"site": "v", "by_position": True}
    full = analyses.patching(bridge(), ALIGNED, **options)
    result = analyses.patching(bridge(), ALIGNED, screen=5, audit=6, **options)
    effects, truth = result.tables["effects"], full.tables["effects"]
    known = effects["how"] != "estimated"
    assert effects["exact"].notna().equals(known)
    np.testing.assert_allclose(effects["exact"][known], truth["exact"][known], atol=1e-12)
    assert set(table(result, how="verified").index) == set(
        table(full, "attribution").abs().groupby(["layer", "position", "head"]).sum().nlargest(5).index
    )
    counts = effects["how"].value_counts() / len(ALIGNED)
    assert counts[["verified", "audited"]].tolist() == [5, 6]

    weight = effects["how"].map({"verified": 1, "audited": (counts["estimated"] + 6) / 6}).fillna(0)
    error, size = (truth["attribution"] - truth["exact"]).abs(), truth["exact"].abs()
    assert value(result, "attribution_nmae") == pytest.approx(100 * (weight @ error) / (weight @ size))
    top = effects["how"] == "verified"
    assert value(result, "verified_nmae") == pytest.approx(100 * error[top].sum() / size[top].sum())
    assert value(result, "missed_effect") == pytest.approx(100 - 100 * size[top].sum() / (weight @ size))
    assert "rank_correlation" not in set(result.summary["metric"])
    assert result.tables["cells"].query("live")["exact"].notna().sum() < 8  # Only where every pair was patched.
    assert all(result.plot(view).data for view in result.views)

    again = analyses.patching(bridge(), ALIGNED, screen=5, audit=6, batch_size=1, **options)
    assert again.tables["effects"]["how"].equals(effects["how"])
    everything = analyses.patching(bridge(), ALIGNED, screen=5, audit=100, **options)
    assert value(everything, "attribution_nmae") == pytest.approx(value(full, "attribution_nmae"))


def test_estimating_alone_makes_no_patched_pass(bridge, monkeypatch):
    monkeypatch.setattr("interp.patching.partial_passes.PartialPasses.patched", None)
    with torch.inference_mode():
        result = analyses.patching(bridge(), SHORT, exact=False)
    assert table(result).isna().all()
    assert table(result, "attribution").abs().max() > 0
    assert result.summary["metric"].tolist() == ["gap"]
    assert result.plot().data


def test_the_top_heads_are_patched_together_and_all_of_them_recover_the_gap(bridge):
    result = analyses.patching(bridge(), ALIGNED[:1], site="z", together=tiny.LAYERS * tiny.HEADS)
    curve = result.tables["recovery"].query("method == 'exact'")
    assert curve["recovery"].iloc[0] == pytest.approx(table(result, "exact_normalised").max())
    assert value(result, "recovery") == pytest.approx(1)  # The last token is the same, so only heads carry the change.
    assert result.plot("recovery").data


@pytest.mark.parametrize(("options", "metric"), [({"together": 3}, "recovery"), ({"screen": 3}, "verified_nmae")])
def test_what_a_difference_compares_is_chosen_on_the_baseline(bridge, options, metric):
    models = {"a": bridge(), "b": bridge(seed=1), "deeper": bridge(num_hidden_layers=4)}

    def chosen(result, label):
        rows = (
            result.tables["recovery"] if "together" in options else result.tables["effects"].query("how == 'verified'")
        )
        return set(rows.loc[rows["checkpoint"] == label, ["layer", "head"]].itertuples(index=False))

    result = analyses.patching(models, ALIGNED, site="z", **options)
    apart = [analyses.patching({label: models[label]}, ALIGNED, site="z", **options) for label in "ab"]
    assert chosen(result, "b") == chosen(result, "a") == chosen(apart[0], "a") != chosen(apart[1], "b")
    assert result.differences.query("metric == @metric")["checkpoint"].tolist() == ["b"]
    joined = set(interp.compare(*apart).differences["metric"])
    assert "gap" in joined
    assert metric not in joined


def test_the_users_metric_reads_the_models_own_logits(bridge):
    def right(logits, answer, wrong):
        return logits.gather(1, answer[:, None])[:, 0]

    def accuracy(logits, answer, wrong):
        return logits.argmax(-1) == answer

    result = analyses.patching(bridge("neox"), SHORT[:1], metric=right)
    logits = bridge("neox")(tiny.ids(tiny.END + SHORT[0]["clean"]))
    assert result.tables["pairs"]["clean"].item() == pytest.approx(logits[0, -1, tiny.ids(" Mary").item()].item())
    other = analyses.patching(bridge("neox"), SHORT[:1], metric=accuracy, estimator=None)
    with pytest.raises(interp.NormscopeError, match="conflict"):
        interp.compare(result, other)
    with pytest.raises(interp.NormscopeError, match="no gradient"):
        analyses.patching(bridge(), SHORT, metric=accuracy)
    with pytest.raises(interp.NormscopeError, match=r"one number for each row.*returned shape \[\]"):
        analyses.patching(bridge(), SHORT, metric=lambda logits, answer, wrong: logits.mean())


def test_a_failing_metric_leaves_the_same_logits_and_only_the_users_hook(folder):
    model, calls = interp.load(folder()), []
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x / 2)
    logits = model(tiny.ids(tiny.P))

    def failing(logits, answer, wrong):
        calls.append(1)
        return logits[:, 0] * (1 / (len(calls) - 5))

    with pytest.raises(ZeroDivisionError):
        analyses.patching(model, SHORT, metric=failing)
    assert len({point.name for point in model.hook_dict.values() if point._forward_hooks}) == 1
    assert torch.equal(model(tiny.ids(tiny.P)), logits)


def test_effects_that_rounding_could_swamp_are_flagged(bridge):
    def flagged(**options):
        result = analyses.patching(bridge(dtype="float32"), ALIGNED + SHORT, **options)
        return any("Rounding counts as error" in note for note in result.notes)

    torch.manual_seed(0)
    # Noise of a known size stands in for rounding, which differs from one CPU to another.
    assert flagged(metric=lambda logits, answer, wrong: logits[:, 0] + 0.1 * torch.rand(len(logits)))
    assert not flagged()


def test_an_overflow_is_not_averaged_away(bridge):
    def overflowing(logits, answer, wrong):
        return logits[:, 0] * torch.where(answer > wrong, torch.nan, 1.0)

    pairs = [ALIGNED[0], ALIGNED[1] | {"answer": " John", "wrong": " Mary"}]
    result = analyses.patching(bridge(), pairs, metric=overflowing)
    assert result.summary["value"].isna().all()
    assert result.tables["cells"].query("live")["exact"].isna().all()
    assert any("overflowed on pair" in note for note in result.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [SHORT[0], {"clean": " to", "answer": " Mary", "wrong": " John"}]}, "Pair 1 has no 'corrupt'"),
        (
            {"pairs": [SHORT[0], pair(" Mary the the John", " Mary the John")]},
            r"Pair 1: .* either of two partners.*\n.*clean .*\n.*corrupt",
        ),
        ({"pairs": [SHORT[0] | {"answer": " Anastasia"}], "metric": lambda *x: x[0][:, 0]}, "must be one token"),
        ({"pairs": [{"clean": " to", "corrupt": " a", "answer": " Mary"}]}, "no 'wrong'"),
        ({"metric": "loss"}, "for plain text"),
        ({"texts": ["a b"], "ablation": "zero"}, "not both"),
        ({"pairs": None, "texts": ["a b"], "ablation": "corrupt"}, "no corrupt prompt"),
        ({"pairs": None, "texts": ["a b"], "ablation": "mean", "metric": "log_probability"}, "has no answers"),
        ({"ablation": "mean", "direction": "both"}, "clean run only"),
        ({"pairs": [SHORT[0] | {"answer": " John"}]}, "the same token"),
        ({"site": "pattern"}, "Choose from: 'resid_pre'"),
        ({"site": []}, "site is empty"),
        ({"site": "resid_mid"}, "side by side"),
        ({"direction": "noise"}, "Unknown direction"),
        ({"metric": "accuracy"}, "Unknown metric"),
        ({"estimator": None, "exact": False}, "nothing to measure"),
        ({"estimator": "atp_star"}, "only at q and k"),
        ({"estimator": "relp", "causes": True}, "plain gradient"),
        ({"screen": 0}, "screen must be a whole number"),
        ({"screen": 3, "exact": False}, "needs an estimator and exact=True"),
        ({"together": 2}, "needs one of the sites"),
        ({"site": "z", "together": 13}, "too many"),
        ({"site": "z", "together": [(3, 0)]}, "no head a3.h0"),
        ({"site": "z", "together": [(0, 0), (0, 0)]}, "twice"),
        ({"site": "z", "together": [1, 2]}, "1 is not a head"),
    ],
)
def test_bad_input_is_refused_before_any_work(bridge, monkeypatch, options, message):
    monkeypatch.setattr("interp.runner.run._Run.visit", None)
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.patching(bridge("neox"), **{"pairs": SHORT} | options)


def test_the_command(folder, tmp_path, capsys):
    pd.DataFrame(SHORT).assign(roles='{"END": -1}').to_csv(tmp_path / "pairs.csv", index=False)
    command = ["patching", str(folder()), "--pairs", str(tmp_path / "pairs.csv"), "--site", "z", "mlp_out"]
    assert main([*command, "--together", "0.1", "2.3", "--causes", "--out", str(tmp_path / "out")]) == 0
    assert "share_attention" in capsys.readouterr().out
    assert {"roles", "recovery", "causes"} <= interp.load_result(tmp_path / "out").tables.keys()
    assert main([*command, "--together", "a.b"]) == 1
    assert "is not a head" in capsys.readouterr().err


def test_the_reports_section_skips_a_masked_model(folder):
    (result,), skipped = report_section("patching", [folder(), folder("bert")], pack=True, max_tokens=4)
    assert not skipped
    assert list(result.provenance) == [folder().name, f"{folder().name} (frozen norms)"]
    assert any("masked language model" in note for note in result.notes)
