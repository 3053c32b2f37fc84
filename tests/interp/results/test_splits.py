"""Extra columns travel with their rows, and `by=` splits a result by one."""

import pandas as pd
import pytest
import tiny
from same import assert_same

import analyses
import interp
from interp.data.texts import SAMPLE

TEXTS = [text[:50] for text in interp.read_texts(SAMPLE)[:8]]
ROWS = [
    {"text": text, "Number": ["singular", "plural"][index % 2], "layer": index // 4, "loss": "mine"}
    for index, text in enumerate(TEXTS)
]


@pytest.fixture(scope="module")
def models(bridge):
    return {"a": bridge(), "b": bridge(seed=1)}


@pytest.fixture(scope="module")
def split(models):
    return analyses.attention_sinks(models, ROWS, by="number")


def test_each_level_is_what_a_call_on_its_rows_gives(models, split):
    alone = analyses.attention_sinks(models, TEXTS[1::2])
    pairs = [(split.summary, alone.summary), (split.differences, alone.differences)]
    pairs += [(split.tables[name], alone.tables[name]) for name in ("heads", "layers", "agreement")]
    for ours, theirs in pairs:
        plural = ours[ours["number"] == "plural"].drop(columns="number").reset_index(drop=True)
        pd.testing.assert_frame_equal(plural, theirs)
    pd.testing.assert_frame_equal(split.tables["overall"], analyses.attention_sinks(models, TEXTS).summary)


def test_a_split_result_prints_saves_and_compares(models, split, tmp_path):
    assert "sink_rate, plural" in repr(split)
    assert_same(interp.load_result(split.save(tmp_path / "saved")), split, 0)
    apart = [analyses.attention_sinks({label: model}, ROWS, by="number") for label, model in models.items()]
    assert_same(interp.compare(*apart), split, 0)


def test_extra_columns_join_the_per_input_tables_and_replace_none_of_ours(models):
    documents = analyses.confidence(models["a"], ROWS).tables["documents"]
    assert documents["Number"].tolist() == [row["Number"] for row in ROWS]
    assert (documents["input_loss"] == "mine").all()
    assert (documents["loss"] > 0).all()
    heads = analyses.attention_sinks(models["a"], ROWS, by="layer").tables["heads"]
    assert (set(heads["input_layer"]), set(heads["layer"])) == ({0, 1}, set(range(tiny.LAYERS)))


def test_levels_that_differ_only_in_spelling_are_pointed_out(models):
    rows = [{"text": text, "kind": kind} for text, kind in zip(TEXTS, ["plural", "Plural.", "dual"], strict=False)]
    assert "'Plural.' and 'plural'" in analyses.attention_sinks(models["a"], rows, by="kind").notes[0]


def test_rows_without_a_value_are_a_level_and_an_unknown_column_is_refused(models):
    result = analyses.confidence(models["a"], [*ROWS[:3], {"text": TEXTS[3]}], by="layer")
    assert result.summary.query("metric == 'loss'")[["layer", "n"]].values.tolist() == [["(empty)", 1], ["0", 3]]
    with pytest.raises(interp.NormscopeError, match=r"by='tense' is not a column.*'Number', 'layer'"):
        analyses.confidence(models["a"], ROWS, by="tense")
