"""How often the 95% intervals hold the true value, how wide they are, and what they cost. It needs no model.

Each experiment is one cell of one table, so a whole simulation is one call of the code that analyses use.
A paired difference of two means is the mean of the differences, and so has that coverage.
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy import stats

from interp.results import ranges
from interp.results.comparison import _agreement
from interp.results.intervals import Draws, UnitStatistics, mean_intervals
from interp.results.presentation import Metric

SIZES = [4, 6, 8, 12, 40]
#: How to draw from each population, and its mean.
POPULATIONS = {
    "normal": (lambda random, size: random.normal(3, 1, size), 3),
    "exponential": (lambda random, size: random.exponential(size=size), 1),
    "lognormal": (lambda random, size: random.lognormal(size=size), np.exp(0.5)),
}


def draw(top: np.ndarray, bottom: np.ndarray | None = None, **fields: object) -> Draws:
    """Each row of `top` is one input, and each column one cell."""
    unit, cell = np.indices(top.shape).reshape(2, -1)
    rows = pd.DataFrame({"unit": unit, "cell": cell, "top": top.ravel()})
    rows = rows if bottom is None else rows.assign(bottom=bottom.ravel())
    metric = Metric("", "", stats="", top="top", bottom=list(rows)[3:], by=["cell"], **fields)
    return UnitStatistics({"": rows}, pd.Series(np.arange(len(top))), 0).draw(metric)


def held(draws: Draws, truth: float) -> float:
    _, low, high = draws.estimates()
    return 100 * np.mean((low <= truth) & (truth <= high))


def means(random: np.random.Generator, n: int, trials: int) -> dict[str, float]:
    found = {}
    for name, (values, mean) in POPULATIONS.items():
        x, lengths = values(random, (n, trials)), random.integers(16, 65, (n, trials))
        found[f"{name}: mean"] = held(draw(x), mean)
        found[f"{name}: weighted mean"] = held(draw(x * lengths, lengths), mean)
        found[f"{name}: ratio"] = held(draw(x, random.gamma(4, 0.5, x.shape)), mean / 2)
    x = random.normal(size=(n, trials))
    _, low, high = draw(x).estimates()
    return found | {"width over Student's": np.mean((high - low) / (2 * stats.t.ppf(0.975, n - 1) * stats.sem(x)))}


def proportions(random: np.random.Generator, n: int, trials: int) -> dict[str, float]:
    """The worst over five accuracies. The second checkpoint loses a fifth of the first's successes."""
    found = []
    for p in (0.05, 0.25, 0.5, 0.75, 0.9):
        a, b = random.random((2, n, trials))
        ours, theirs = (draw(hits * 1.0, range=ranges.PROPORTION) for hits in (a < p, (a < p) & (b < 0.8)))
        found.append([held(ours, p), held(ours.minus(theirs), 0.2 * p)])
    return dict(zip(["accuracy", "difference of accuracies"], np.min(found, 0), strict=True))


def medians_and_correlations(random: np.random.Generator, n: int, trials: int) -> dict[str, float]:
    """A median of 30 lognormal tokens a document, and two checkpoints' correlation over 144 heads."""
    found, median = [], Metric("", "", stats="", top="x", across="median")
    ours = random.normal(size=144)
    theirs = 0.8 * ours + 0.6 * random.normal(size=144)
    truths = {"correlation": stats.pearsonr(ours, theirs)[0], "rank_correlation": stats.spearmanr(ours, theirs)[0]}
    for _ in range(trials):
        tokens = np.exp(random.normal(0, 0.4, (n, 1)) + random.normal(size=(n, 30)))
        rows = pd.DataFrame({"unit": np.arange(n).repeat(30), "x": tokens.ravel()})
        hits = {"median": held(UnitStatistics({"": rows}, pd.Series(np.arange(n)), 0).draw(median), 1)}
        row = _agreement(*(draw(heads + random.normal(size=(n, 144))) for heads in (ours, theirs)))
        found.append(
            hits | {name: 100 * (row[f"{name}_low"] <= x <= row[f"{name}_high"]) for name, x in truths.items()}
        )
    return pd.DataFrame(found).mean().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000, help="medians and correlations get a twentieth")
    parser.add_argument("--sizes", type=int, nargs="*", default=SIZES)
    given, found = parser.parse_args(), {}
    for n in given.sizes:
        random = np.random.default_rng(n)
        found[n] = means(random, n, given.trials) | proportions(random, n, given.trials // 4)
        found[n] |= medians_and_correlations(random, n, given.trials // 20)
    print(pd.DataFrame(found).round(2).to_string())
    for n in (16, 64):
        sums, start = np.random.default_rng(0).normal(size=(n, 36_864)), time.process_time()
        mean_intervals(sums, np.ones(n))
        print(f"36,864 cells of {n} groups: {time.process_time() - start:.2f} CPU-seconds")


if __name__ == "__main__":
    main()
