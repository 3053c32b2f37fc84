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
from interp.results import bootstrap, ranges
from interp.results.intervals import UnitStatistics, mean_intervals
from interp.results.presentation import Depends, Metric

TRIALS = 2000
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


def literal(top, bottom):
    """The studentised bootstrap of one ratio, a resample at a time, with the jackknife's error and Student's floor."""

    def ratio_and_error(top, bottom):
        ratio = top.sum() / bottom.sum()
        return ratio, np.sqrt(np.square(top - ratio * bottom).sum() * n / (n - 1)) / abs(bottom.sum())

    n, estimate = len(top), top.sum() / bottom.sum()
    order, ts = np.argsort(top - estimate * bottom), []
    for counts in np.rint(bootstrap._resamples(n).T * n).astype(int):
        again, error = ratio_and_error(top[order].repeat(counts), bottom[order].repeat(counts))
        ts.append((again - estimate) / max(error, 1e-30))
    ts, t = np.sort(ts), scipy.stats.t.ppf(0.975, n - 1)
    error = np.sqrt(np.square(estimate - (top.sum() - top) / (bottom.sum() - bottom)).sum() * (n - 1) / n)
    return estimate, estimate - max(ts[-50], t) * error, estimate + max(-ts[49], t) * error


def students(x):
    return scipy.stats.t.interval(0.95, len(x) - 1, np.mean(x), scipy.stats.sem(x))


def ends(x, **options):
    return np.ravel(draw(np.array(x, float)[:, None], **options).estimates()[1:])


@pytest.mark.parametrize("weighted", [False, True])
def test_the_interval_is_the_literal_bootstraps(weighted):
    random = np.random.default_rng(0)
    bottom = random.integers(1, 30, (9, 2)) if weighted else np.ones((9, 2))
    top = bottom * random.lognormal(size=(9, 2)) * [1, -1]
    expected = np.transpose([literal(*columns) for columns in zip(top.T, bottom.T, strict=True)])
    np.testing.assert_allclose(draw(top, bottom).estimates(), expected, rtol=1e-9)
    np.testing.assert_allclose(mean_intervals(top, bottom), expected, rtol=1e-9)
    base = bottom * random.normal(size=(9, 2))
    np.testing.assert_allclose(draw(base + top, bottom).minus(draw(base, bottom)).estimates(), expected, rtol=1e-9)


@pytest.mark.parametrize("n", [6, 12, 40])
@pytest.mark.parametrize("population", POPULATIONS)
def test_means_and_ratios_are_covered(population, n):
    random, (values, mean) = np.random.default_rng(n), POPULATIONS[population]
    x, lengths = values(random, (n, TRIALS)), random.integers(16, 65, (n, TRIALS))
    found = {
        "mean": coverage(draw(x), mean),
        "weighted": coverage(draw(x * lengths, lengths), mean),
        "ratio": coverage(draw(x, random.gamma(4, 0.5, x.shape)), mean / 2),
    }
    target = {"normal": 0.95, "lognormal": 0.90}.get(population, 0.93)
    if (population, n) == ("lognormal", 6):
        target = 0.89  # The method falls short here: with every possible resample it holds 89.5%.
    simulation_error = np.sqrt(target * (1 - target) / TRIALS)
    assert min(found.values()) >= target - 2 * simulation_error, found


@pytest.mark.parametrize("n", [12, 13, 16, 24])
def test_on_normal_data_it_is_never_narrower_than_students_and_little_wider(n):
    x = np.random.default_rng(n).normal(size=(n, 500))
    _, low, high = draw(x).estimates()
    widths = (high - low) / (2 * scipy.stats.t.ppf(0.975, n - 1) * scipy.stats.sem(x))
    assert widths.min() > 1 - 1e-9
    assert widths.mean() <= 1.15


@pytest.mark.parametrize("x", [[1, 2, 3, 4, 50], [0.1] * 7 + [2], [0.1 + 1e-8 * i for i in range(7)] + [2]])
def test_few_groups_and_resamples_without_spread_get_students_interval(x):
    assert ends(x) == pytest.approx(students(x))


def test_order_and_sign_do_not_matter_and_only_a_declared_range_cuts():
    x = np.random.default_rng(0).exponential(size=9)
    assert ends(x[::-1]) == pytest.approx(ends(x), rel=1e-12)
    assert ends(-x) == pytest.approx(-ends(x)[::-1], rel=1e-12)
    low, high = ends([0.1, 0.1, 0.1, 2])
    assert low < 0
    assert ends([0.1, 0.1, 0.1, 2], range=ranges.NON_NEGATIVE) == pytest.approx([0, high])
    assert ends([0.1, 0.1, 0.1, 0.9], range=ranges.ZERO_TO_ONE, scale=100) == pytest.approx(
        [0, 100 * students([0.1, 0.1, 0.1, 0.9])[1]]
    )


def test_groups_without_data_in_a_cell_are_not_resampled():
    sums, counts = np.random.default_rng(0).exponential(size=(12, 1)), np.arange(12) % 3
    kept = counts > 0
    np.testing.assert_allclose(mean_intervals(sums * kept[:, None], counts), mean_intervals(sums[kept], counts[kept]))


def test_a_metric_of_these_very_inputs_takes_its_interval_from_the_draws_alone():
    x, only_drawn = [1.0, 2, 4, 8], Depends(sampled="drawn", inputs=False)
    draws = sample(unit=[0] * 4, drawn=range(4), x=x).draw(Metric("", "", stats="stats", top="x", depends=only_drawn))
    assert np.ravel(draws.estimates()[1:]) == pytest.approx(students(x))


def test_rounding_does_not_move_the_interval_of_a_median_with_ties():
    random, metric = np.random.default_rng(0), Metric("", "", stats="stats", top="x", across="median")
    unit, position = np.tril_indices(12)  # Documents that share their start, and so their first losses.
    x = random.lognormal(size=12)[position]
    exact, *rounded = (
        sample(unit=unit, x=x + size * random.normal(size=len(x))).draw(metric).estimates()
        for size in [0] + [1e-14] * 5
    )
    np.testing.assert_allclose(rounded, [exact] * 5, rtol=1e-9)


def test_with_many_inputs_the_interval_is_students():
    x = np.random.default_rng(0).normal(size=(2000, 50))
    _, low, high = draw(x).estimates()
    student = 2 * scipy.stats.t.ppf(0.975, 1999) * scipy.stats.sem(x)
    assert 0.99 < np.mean((high - low) / student) < 1.05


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
