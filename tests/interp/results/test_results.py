"""Comparison and storage."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny
from paths import FORMATS
from questions import question
from same import assert_same

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.results import storage
from interp.runner import answer_all

TEXTS = [text[:60] for text in interp.read_texts(SAMPLE)]
SAVED = FORMATS / "result-1"


@pytest.fixture(scope="module")
def models(bridge):
    return {"a": bridge(), "b": bridge(seed=1), "c": bridge("gpt2-ln-free")}


@pytest.fixture(scope="module")
def joint(models):
    return analyses.direct_effect(models, TEXTS)


def test_one_document_has_no_interval(models):
    assert analyses.confidence(models["a"], TEXTS[:1]).summary[["low", "high"]].isna().all(axis=None)


def test_differences_are_paired(models, joint):
    same = analyses.confidence({"a": models["a"], "again": models["a"]}, TEXTS)
    assert (same.summary.query("metric == 'loss'").eval("high - low") > 0.01).all()
    assert (same.differences[["value", "low", "high"]] == 0).all(axis=None)
    row = joint.differences.set_index(["checkpoint", "metric"]).loc["c", "nmae"]
    assert row["value"] == pytest.approx(tiny.value(joint, "nmae", "c") - tiny.value(joint, "nmae", "a"))


def test_agreement_between_heads(joint):
    heads = joint.tables["heads"].pivot(index=["layer", "head"], columns="checkpoint", values="direct_effect")
    row = joint.tables["agreement"].set_index(["checkpoint", "metric"]).loc["b", "direct_effect"]
    tops = [set(heads[label].abs().nlargest(row["top_k"]).index) for label in "ab"]
    assert row["rank_correlation"] == pytest.approx(scipy.stats.spearmanr(heads["a"], heads["b"]).statistic)
    assert row["correlation"] == pytest.approx(scipy.stats.pearsonr(heads["a"], heads["b"]).statistic)
    assert row["rank_correlation_low"] < row["rank_correlation"] < row["rank_correlation_high"]
    assert row["top_k_overlap"] == len(tops[0] & tops[1]) / row["top_k"]
    differences = joint.tables["component_differences"].query("checkpoint == 'b' and metric == 'direct_effect'")
    np.testing.assert_allclose(differences["difference"], heads["b"] - heads["a"])


def test_comparing_saved_results_equals_a_joint_call(models, joint, tmp_path):
    apart = [analyses.direct_effect({label: model}, TEXTS).save(tmp_path / label) for label, model in models.items()]
    assert_same(interp.compare(*map(interp.load_result, apart)), joint, 0)


def test_only_identical_documents_are_paired(models):
    a, b = (
        analyses.direct_effect({"a": models["a"]}, TEXTS[:9]),
        analyses.direct_effect({"b": models["b"]}, TEXTS[:3:-1]),
    )
    shared = analyses.direct_effect({label: models[label] for label in "ab"}, TEXTS[4:9])
    pd.testing.assert_frame_equal(interp.compare(a, b).differences, shared.differences)
    assert "only the 5 inputs" in interp.compare(a, b).notes[0]


def test_conflicts_are_refused(models, joint):
    with pytest.raises(interp.NormscopeError, match="target='next' and another target='current'"):
        interp.compare(joint, analyses.direct_effect(models["a"], TEXTS, target="current"))
    with pytest.raises(interp.NormscopeError, match="direct_effect with one of confidence"):
        interp.compare(joint, analyses.confidence(models["a"], TEXTS))


def test_a_kl_stays_tied_to_its_baseline(models):
    def ask(labels):
        return analyses.confidence({label: models[label] for label in labels}, TEXTS[:4])

    assert_same(interp.compare(ask("ab"), ask("ac")), ask("abc"))
    mixed = interp.compare(ask("a"), ask("bc"))
    assert mixed.summary.query("metric.str.startswith('kl')")[["checkpoint", "metric"]].values.tolist() == [
        ["c", "kl from b"]
    ]
    assert tiny.value(mixed, "kl from b") == tiny.value(ask("bc"), "kl", "c")
    assert "kl" not in set(mixed.differences["metric"])
    assert "kl from b" in repr(mixed)


def test_different_neurons_are_not_paired(models):
    result = interp.compare(*(analyses.entropy_neurons({label: models[label]}, TEXTS[:2]) for label in "ab"))
    assert result.differences.empty
    assert "so they are not paired" in result.notes[0]


def test_saving_again_replaces_the_result_and_touches_no_other_file(models, joint, tmp_path):
    joint.save(tmp_path / "out")
    with (tmp_path / "out" / "run.log").open("w") as log:
        interp.compare(joint).save(tmp_path / "out")
        analyses.direct_effect(models["a"], TEXTS[:2]).save(tmp_path / "out")
        log.write("a later line")
    assert (tmp_path / "out" / "run.log").read_text() == "a later line"
    assert len(interp.load_result(tmp_path / "out").provenance) == 1
    assert not (tmp_path / "out" / "agreement.parquet").exists()
    (tmp_path / "out" / "agreement.parquet").write_text("mine")
    with pytest.raises(interp.NormscopeError, match=r"agreement\.parquet is not normscope's"):
        joint.save(tmp_path / "out")
    with pytest.raises(interp.NormscopeError, match="holds a result of direct_effect"):
        analyses.confidence(models["a"], TEXTS[:2]).save(tmp_path / "out")
    with pytest.raises(interp.NormscopeError, match="is not a saved result"):
        joint.save(tmp_path)
    assert len(interp.load_result(tmp_path / "out").provenance) == 1


@pytest.mark.parametrize("index", ["[1]", '{"format": 2}', '{"format": "csv", "analysis": "mine"}', "not JSON"])
def test_a_foreign_index_is_named_and_kept(joint, tmp_path, index):
    (tmp_path / "result.json").write_text(index)
    for use in (interp.load_result, joint.save):
        with pytest.raises(interp.NormscopeError, match=r"result\.json is damaged, or is not normscope's"):
            use(tmp_path)
    assert (tmp_path / "result.json").read_text() == index


def test_no_file_holds_an_absolute_path(folder, tmp_path):
    for index, models in enumerate([{"mine": folder()}, [folder(), folder("bert")]]):
        results, _ = answer_all([question("confidence", models, texts=TEXTS[:2])])
        results[0].export(results[0].save(tmp_path / str(index)) / "table.tex")
    for path in tmp_path.glob("*/*"):
        assert str(folder().parent).encode() not in path.read_bytes(), path


def test_a_confidence_result_keeps_one_token_of_each_document(models, tmp_path):
    saved = analyses.confidence(models["a"], TEXTS).save(tmp_path / "saved")
    tables = map(pd.read_parquet, saved.glob("*.parquet"))
    assert [len(table) for table in tables if "token" in table] == [len(TEXTS)]


def test_each_figure_has_its_basis(joint):
    basis = joint.basis.set_index(["checkpoint", "metric"])["basis"]
    assert (basis["a", "nmae"], basis["c", "nmae"], basis["c", "logit"]) == ("measured", "algebra", "measured")
    assert any(note.startswith("≡ By algebra in c: DLA error over all heads") for note in joint.notes)


def test_large_tables_are_saved_in_pieces_and_read_back_whole(joint, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.results.storage._ROWS_AT_ONCE", 100)
    assert_same(interp.compare(interp.load_result(joint.save(tmp_path / "out"))), joint, 0)


def test_an_interrupted_save_keeps_the_earlier_result(joint, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    joint.save(tmp_path / "out")
    monkeypatch.setattr(storage, "write_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        joint.save(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same(interp.load_result(tmp_path / "out"), joint, 0)


def test_a_format_1_result_opens_compares_and_plots():
    result = interp.load_result(SAVED)
    assert list(result.provenance) == ["live", "frozen"]
    assert tiny.value(result, "nmae", "live") > 1 > tiny.value(result, "nmae", "frozen")
    again = interp.compare(result)  # Its intervals are made afresh, by today's method.
    pd.testing.assert_frame_equal(*(one.summary.drop(columns=["low", "high"]) for one in (again, result)))
    assert [bool(result.plot(view).data) for view in result.views] == [True] * 6


def test_a_format_2_result_opens_compares_and_plots(bridge):
    result = interp.load_result(FORMATS / "result-2")
    assert list(result.provenance) == ["tiny", "tiny (frozen norms)"]
    nmae = result.summary.query("metric == 'nmae' and checkpoint == 'tiny'")
    assert nmae[["kind", "n"]].values.tolist() == [["long", 2], ["short", 3]]
    assert result.basis.query("metric == 'nmae'")["basis"].tolist() == ["measured", "algebra"]
    again = interp.compare(result)
    pd.testing.assert_frame_equal(*(one.summary.drop(columns=["low", "high"]) for one in (again, result)))
    assert all(result.plot(view).data for view in result.views)
    assert result.tables["layers"].groupby("checkpoint")["kind"].nunique().tolist() == [2, 2]
    rows = result.tables["inputs"].query("checkpoint == 'tiny'")[["text", "kind"]]
    joined = interp.compare(result, analyses.direct_effect({"new": bridge()}, rows, by="kind"))
    assert joined.differences.query("checkpoint == 'new' and metric == 'nmae'")["n"].tolist() == [2, 3]


def test_a_damaged_or_later_result_is_named(tmp_path):
    folder = shutil.copytree(SAVED, tmp_path / "copy")
    (folder / "heads.parquet").unlink()
    with pytest.raises(interp.NormscopeError, match=r"damaged.*heads\.parquet"):
        interp.load_result(folder)
    (folder / "result.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(interp.NormscopeError, match="format 99"):
        interp.load_result(folder)
