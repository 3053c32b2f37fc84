"""What is built in or holds by algebra is marked in every figure and table, and a result's notes are folded."""

from dataclasses import asdict, replace

import pandas as pd
import pytest
import tiny
from saved import LONG, relabelled, with_provenance

import analyses
import interp
from interp.removal import basis
from interp.results.figures.sizes import NAMED_SIZES
from interp.results.text import prose


def twin(marks=basis.REBUILT):
    """A twin's part of a provenance. With `marks=None` it is from before recipes listed them."""
    manifest = {"source": {"name": "gpt2"}, "recipe": {"name": "quick"}, "held_out": [{"gap": 0.125, "length": 64}]}
    return {"twin": manifest | ({} if marks is None else {"marks": list(map(asdict, marks))})}


def words(figure):
    texts = [*(note.text for note in figure.layout.annotations), *(x.name for x in figure.data if x.showlegend)]
    return [text.replace("<br>", " ").replace("\u00a0", " ") for text in texts]


@pytest.fixture(scope="module")
def models(bridge):
    return {"a": bridge(), "b": bridge(seed=1)}


@pytest.fixture(scope="module")
def sinks(models):
    return with_provenance(analyses.attention_sinks(models, tiny.TEXTS), b=twin())


def test_every_view_of_a_built_in_result_says_so_at_every_size(sinks):
    for view, size in zip([*sinks.views, "series"], [*NAMED_SIZES] * 2, strict=False):
        assert "† Built into b, and so not a finding. The recipe" in " ".join(words(sinks.plot(view, size=size)))
    assert words(sinks.plot("heads", size="two-columns"))[:3] == ["a", "b †", "b † − a"]
    assert words(sinks.plot("layers", size="column", names={"b": "Twin"}))[-2:] == ["a", "Twin †"]


def test_a_lettered_figure_marks_only_the_parts_that_are_built_in(sinks):
    measured = with_provenance(relabelled(["a", "b"]), b=twin(()) | {"marks": []})
    found = words(interp.compose([(measured, "layers"), (sinks, "layers", {"title": "Sinks"})], size="two-columns"))
    assert "† Sinks" in found
    assert next(text for text in found if "Built into" in text).startswith("(b) † Built into b")


def test_a_figure_without_the_twin_says_nothing_of_it(sinks):
    assert not any("†" in text or "recipe" in text for text in words(sinks.plot("layers", checkpoints="a")))


def test_a_twin_that_recorded_no_marks_is_not_passed_off_as_measured(sinks):
    assert "may build this in" in " ".join(words(with_provenance(sinks, b=twin(None)).plot()))


def test_the_ff_rows_that_folding_decides_are_not_measured(models, tmp_path):
    """Released twins marked only `change_ff`."""
    result = analyses.ff_maps(models, tiny.TEXTS[:1])
    released = [mark for mark in basis.REBUILT if mark.metric not in ("change_ff_norm", "mixing_ATBLN")]
    for marks in (basis.REBUILT, released):
        marked = with_provenance(result, b=twin(marks))
        built_in = marked.basis.query("basis == 'built in'")
        assert set(built_in["metric"]) == {"change_ff", "change_ff_norm", "mixing_ATBLN"}
        assert set(built_in["checkpoint"]) == {"b"}
    assert marked.export(tmp_path / "t.tex").read_text("utf-8").count(r"\dagger") == 3
    assert any("Built into b" in text for text in words(marked.plot("amplification")))
    assert not any("Built into" in text for text in words(marked.plot("attention_maps")))


def test_three_notes_are_shown_in_words_and_the_rest_are_folded():
    notes = ["1 of 2 documents were cut at 8 tokens.", "nmae_head_mean is noisy.", "Second.", "Third."]
    result = with_provenance(relabelled(["a", "b"]), a={"notes": notes}, b=twin(()) | {"notes": notes, "marks": []})
    shown = [line for line in repr(result).splitlines() if line.startswith("* ")]
    label = result._metric_labels["nmae_head_mean"]
    assert shown[0].startswith("* b is an LN-free twin of gpt2, made by normscope, with a loss gap of +0.12 nats")
    assert shown[1:] == [f"* “{label}” is noisy.", "* Second."]
    assert "3 more notes are in result.notes" in repr(result)
    before, folded = result._repr_html_().split("<details>")
    assert (before.count("<li>"), folded.count("<li>"), len(result.notes)) == (3, 3, 5)


@pytest.mark.parametrize(("unit", "value", "shown"), [("nats", 3e-8, 0), ("nats", 3e-5, 3e-5), ("", 3e-8, 3e-8)])
def test_rounding_noise_is_shown_as_zero_and_a_small_probability_is_not(unit, value, shown):
    result = with_provenance(relabelled(["a"]), a={"dtype": "float32"})
    metric = replace(result._presentation.metrics[0], unit=unit)
    result._presentation = replace(result._presentation, metrics=[metric])
    result.summary = pd.DataFrame([{"checkpoint": "a", "metric": metric.name, "value": value, "low": 0, "high": value}])
    assert prose.comparison_table([result]).lines[0].estimates["a"] == (shown, 0, shown)


def test_results_that_are_printed_together_lead_with_the_notes_that_they_share():
    one, other = (with_provenance(relabelled(["a"]), a={"notes": [own, "Shared."]}) for own in ("One.", "Other."))
    assert prose.as_text([one, other], headline=True).splitlines()[-3:] == ["* Shared.", "* One.", "* Other."]


def test_a_printed_table_that_would_wrap_gives_each_checkpoint_a_row():
    assert repr(relabelled(["a", "b", "c"])).splitlines()[1].split()[:4] == ["metric", "a", "b", "c"]
    assert repr(relabelled(LONG[:3])).splitlines()[1].split()[:3] == ["metric", "checkpoint", "value"]


def test_a_crossed_result_shows_no_rounding_noise_and_opens_with_few_columns(bridge):
    models = {"live": bridge(dtype="float32"), "free": bridge("gpt2-ln-free", dtype="float32")}
    result = analyses.direct_effect(models, tiny.TEXTS, norms="crossed")
    _, effects = prose.leading_tables(result)[-1]
    assert [line.metric.name for line in effects.lines] == ["nmae", "nmae_head_mean", "nmae_mlps"]
    assert prose.comparison_table([result], headline=True).paired == ["free"]
    noted = with_provenance(result, **{label: {"notes": ["Once."]} for label in ("free", "free (restored norms)")})
    assert [note for note in noted.notes if "Once." in note] == ["free: Once."]
