"""Intervals hold the true value as often as they say, and claim no certainty that a sample cannot give."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny
from hypothesis import given
from hypothesis import strategies as st

import analyses
import interp
from interp.results import ranges
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric

TRIALS = 4000
#: How to draw from each population, and its mean.
POPULATIONS = {
    "normal": (lambda random, size: random.normal(3, 1, size), 3),
    "exponential": (lambda random, size: random.exponential(size=size), 1),
    "lognormal": (lambda random, size: random.lognormal(size=size), np.exp(0.5)),
    "left-skewed": (lambda random, size: -random.exponential(size=size), -1),
}


def sample(groups=None, **columns):
    frame = pd.DataFrame(columns)
    numbers = frame["unit"].unique()
    units = pd.DataFrame({"unit": numbers, "hash": [f"h{number}-0" for number in numbers], "text": ""})
    return UnitStatistics.of({"stats": frame}, units if groups is None else units.assign(group=groups), seed=0)


def draw(top, bottom=None, groups=None, **options):
    """Each column of `top` is one experiment, and each row one input."""
    unit, trial = np.indices(top.shape).reshape(2, -1)
    columns = {"top": top.ravel()} | ({} if bottom is None else {"bottom": bottom.ravel()})
    metric = Metric("", "", stats="stats", top="top", bottom=list(columns)[1:], by=["trial"], **options)
    return sample(groups, unit=unit, trial=trial, **columns).draw(metric)


def coverage(draws, truth):
    value, low, high = draws.estimates()
    assert ((low <= value) & (value <= high) & (low < high)).all()
    return ((low <= truth) & (truth <= high)).mean()


@pytest.mark.parametrize("n", [4, 6, 12, 40])
@pytest.mark.parametrize("population", POPULATIONS)
def test_means_ratios_and_paired_differences_are_covered(population, n):
    random, (values, mean) = np.random.default_rng(n), POPULATIONS[population]
    x, base = values(random, (n, TRIALS)), random.normal(0, 5, (n, TRIALS))
    lengths = random.integers(16, 65, x.shape)
    found = {
        "mean": coverage(draw(x), mean),
        "weighted": coverage(draw(x * lengths, lengths), mean),
        "ratio": coverage(draw(x, random.gamma(4, 0.5, x.shape)), mean / 2),
        "difference": coverage(draw(base + x).minus(draw(base)), mean),
    }
    assert min(found.values()) >= 0.93, found


def test_with_many_inputs_the_interval_is_students():
    x = np.random.default_rng(0).normal(size=(2000, 50))
    _, low, high = draw(x).estimates()
    student = 2 * scipy.stats.t.ppf(0.975, 1999) * scipy.stats.sem(x)
    assert 1 < np.mean((high - low) / student) < 1.05


@pytest.mark.parametrize("n", [4, 12, 40])
@pytest.mark.parametrize("p", [0.05, 0.5, 0.9])
def test_proportions_and_their_differences_are_covered(p, n):
    a, b = np.random.default_rng(n).random((2, n, TRIALS))
    ours, theirs = (draw(hits.astype(float), range=ranges.PROPORTION) for hits in (a < p, (a < p) & (b < 0.8)))
    assert min(coverage(ours, p), coverage(ours.minus(theirs), 0.2 * p)) >= 0.93


def test_eight_of_eight_and_none_of_eight_are_not_certain():
    exact = scipy.stats.binomtest(8, 8).proportion_ci()
    assert np.ravel(draw(np.ones((8, 1)), range=ranges.PROPORTION).estimates()) == pytest.approx([1, exact.low, 1])
    assert np.ravel(draw(np.zeros((8, 1)), range=ranges.PROPORTION).estimates()) == pytest.approx([0, 0, 1 - exact.low])
    assert np.isnan(draw(np.full((8, 1), 0.9)).estimates()[1:]).all()


def test_a_group_counts_once():
    random = np.random.default_rng(0)
    x = random.normal(size=(5, TRIALS)).repeat(4, 0) + 0.1 * random.normal(size=(20, TRIALS))
    grouped = draw(x, groups=np.arange(20) // 4)
    assert grouped.n == 5
    assert coverage(grouped, 0) >= 0.93 > 0.85 > coverage(draw(x), 0)


def test_identical_inputs_and_ioi_scenes_count_once(bridge):
    once, thrice = (analyses.first_token_norms(bridge(), tiny.TEXTS * times) for times in (1, 3))
    pd.testing.assert_frame_equal(once.summary, thrice.summary, rtol=0.05)
    assert any(f"make n = {len(tiny.TEXTS)}" in note for note in thrice.notes)
    pairs = [pair | {"group": "scene"} for pair in tiny.PAIRS]
    assert analyses.patching(bridge(), pairs, exact=False).summary[["low", "high"]].isna().all(axis=None)


def test_the_median_of_tokens_is_covered():
    random, hits = np.random.default_rng(0), []
    metric = Metric("", "", stats="stats", top="x", across="median")
    for _ in range(150):
        x = np.exp(random.normal(0, 0.4, (4, 1)) + random.normal(size=(4, 30)))
        hits.append(coverage(sample(unit=np.arange(120) // 30, x=x.ravel()).draw(metric), 1))
    assert np.mean(hits) >= 0.93


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-1e6, 1e6)), min_size=1, max_size=12))
def test_the_median_is_numpys(rows):
    units, values = zip(*rows, strict=True)
    draws = sample(unit=units, x=values).draw(Metric("m", "", stats="stats", top="x", across="median"))
    assert draws.values[0, 0] == pytest.approx(np.median(values))


def test_an_input_too_small_for_a_metric_gives_no_value_and_the_reason(bridge, tmp_path):
    one, two = (analyses.attention_sinks(bridge(), [ids]) for ids in ([5], [5, 6]))
    assert one.summary.empty
    assert "can only attend to itself" in repr(interp.load_result(one.save(tmp_path / "one")))
    assert two.summary["metric"].tolist() == ["sink_rate_per_query"]
    assert "would make every head a sink" in two.notes[0]
    brief = analyses.confidence(bridge(), [[5, 6, 7]])
    assert "ece" not in set(brief.summary["metric"])
    assert "needs 10 or more predictions" in brief.notes[0]


def test_a_cell_has_one_interval_alone_and_in_its_table():
    unit, cell = np.indices((5, 8)).reshape(2, -1)
    statistics = sample(unit=unit, cell=cell, size=np.random.default_rng(0).exponential(size=40))
    alone = statistics.draw(Metric("", "", stats="stats", top="size", where={"cell": [3]})).estimates()
    assert statistics.table("stats", ["cell"], size="size").iloc[3, 1:].tolist() == pytest.approx(np.ravel(alone))
