"""95% intervals from leave-one-group-out estimates (the jackknife).

The interval is Student's t on the jackknife's standard error, widened for skewed data in two ways: on the side of the
sample's own skew, by a multiple of the first Cornish-Fisher term; and on both sides by 4/n, because a small sample from
a long-tailed population often shows no skew. `test_intervals.py` measures the coverage that these constants give.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv, stdtrit

from interp.results.ranges import ANY, Range

_TAIL = 0.025
_SMALL_SAMPLE, _SKEW = 4.0, 3.0
_PERTURBATIONS = 200

Cells = Float[np.ndarray, " cell"]
Replicates = Float[np.ndarray, "draw cell"]


def critical_value(n: Int[np.ndarray, "*cell"] | int, skew: Cells | float = 0.0) -> Cells:
    """How many standard errors the interval reaches. `skew` is the estimate's own, towards that side."""
    t, small = stdtrit(np.maximum(n, 2) - 1, 1 - _TAIL), np.maximum(n, 4)
    capped = stdtrit(small - 1, 1 - _TAIL)  # Below four groups, t alone is already vast.
    return t + capped * _SMALL_SAMPLE / small + _SKEW * (2 * capped**2 + 1) / 6 * np.maximum(skew, 0)


@dataclass(frozen=True)
class Draws:
    """A metric in each cell. Row 0 is the estimate, and each other row leaves out one group of inputs."""

    cells: pd.DataFrame
    values: Replicates
    defined: Bool[np.ndarray, "draw cell"]  # False where a denominator is zero.
    n: int  # The number of independent groups.
    support: Int[np.ndarray, " cell"] | None = None  # How many of those have data in each cell. By default all.
    range: Range = ANY
    binomial: bool = False  # Each group is one success or failure in each cell.
    logarithmic: bool = False  # The interval is made on the logarithm, as for a perplexity.
    #: The same estimate with each value of `Depends.sampled` left out in turn. Its margins add in quadrature.
    second: "Draws | None" = None

    def derived(self, values: Replicates, low: float = -math.inf, high: float = math.inf) -> "Draws":
        """Another quantity of the same cells, computed row by row from `values`, and the limits of its range."""
        return replace(self, values=values, range=Range(low, high), binomial=False, logarithmic=False, second=None)

    def scaled(self, factor: float) -> "Draws":
        if factor <= 0:
            plain = self.derived(self.values * factor)
        else:
            within = replace(self.range, low=self.range.low * factor, high=self.range.high * factor)
            plain = replace(self, values=self.values * factor, range=within)
        return replace(plain, second=self.second and self.second.scaled(factor))

    def minus(self, other: "Draws") -> "Draws":
        """The paired difference. Both must be of the same groups."""
        shares = self.range.proportion and other.range.proportion
        within = Range(-other.range.high, self.range.high, proportion=True) if shares else Range()
        with np.errstate(invalid="ignore"):
            values = self.values - other.values
        support = np.minimum(self._n, other._n)
        second = self.second and other.second and self.second.minus(other.second)
        return Draws(self.cells, values, self.defined & other.defined, self.n, support, within, second=second)

    @property
    def _n(self) -> Int[np.ndarray, " cell"]:
        return np.full(self.values.shape[1], self.n) if self.support is None else self.support

    def _margins(self, values: Replicates) -> tuple[Cells, Cells]:
        influence = values[0] - values[1:]
        squares = influence * influence
        total, n = squares.sum(0), np.minimum(self._n, len(influence))
        error = np.sqrt(total * (n - 1) / n)
        skew = np.nan_to_num((squares * influence).sum(0) / total**1.5, posinf=0, neginf=0)
        return error * critical_value(n, -skew), error * critical_value(n, skew)

    def _exact(self) -> tuple[Cells, Cells]:
        """Clopper and Pearson's interval for a count of successes."""
        n, scale = self._n, self.range.high
        hits = np.rint(self.values[0] / scale * n)
        low = np.where(hits > 0, betaincinv(hits, n - hits + 1, _TAIL), 0)
        return scale * low, scale * np.where(hits < n, betaincinv(hits + 1, n - hits, 1 - _TAIL), 1)

    def _bounds(self) -> tuple[Cells, Cells]:
        estimate, within = self.values[0], self.range
        if self.binomial:
            return self._exact()
        below, above = self._margins(np.log(self.values) if self.logarithmic else self.values)
        if self.second:  # One draw says nothing of the others, so it gives no interval.
            margins = self.second._margins(self.second.values) if self.second.n > 1 else np.nan
            below, above = np.hypot([below, above], margins)
        if within.proportion:
            # The share of inputs that could behave otherwise, and yet be missing from a sample of this size.
            unseen = np.where(below + above < 1e-9 * within.high, within.high * (1 - _TAIL ** (1 / self._n)), 0)
            below, above = below + unseen, above + unseen
        size = 1.0 if self.logarithmic else np.abs(estimate)
        constant = (below + above <= 1e-6 * size) & (size > 1e-9)  # It gives no measure of its own spread.
        below, above = np.where(constant, np.nan, [below, above])
        if self.logarithmic:
            return estimate * np.exp(-below), estimate * np.exp(above)
        low = estimate - below
        if within.low == 0 and not within.proportion:  # The same margin on a logarithmic scale, which stays above 0.
            low = np.where(estimate > 0, estimate * np.exp(-below / estimate), np.minimum(estimate, 0))
        floor, ceiling = np.minimum(within.low, estimate), np.maximum(within.high, estimate)
        return np.maximum(low, floor), np.minimum(estimate + above, ceiling)

    def estimates(self) -> tuple[Cells, Cells, Cells]:
        """Each cell's value and the ends of its interval. A cell has no interval with fewer than two groups."""
        with np.errstate(all="ignore"):
            low, high = self._bounds()
        usable = (self._n > 1) & (self.defined & np.isfinite(self.values)).all(0) & ~np.isnan(low + high)
        estimate = np.where(self.defined[0], self.values[0], np.nan)
        return estimate, np.where(usable, low, np.nan), np.where(usable, high, np.nan)

    def table(self, value: str = "value", low: str = "low", high: str = "high") -> pd.DataFrame:
        columns = pd.DataFrame(dict(zip((value, low, high), self.estimates(), strict=True)), self.cells.index)
        return pd.concat([self.cells, columns], axis=1) if len(self.cells.columns) else columns


def correlation_between(
    ours: Draws, theirs: Draws, correlation: Callable[[Replicates, Replicates], Float[np.ndarray, " draw"]]
) -> tuple[float, float, float]:
    """A correlation across the cells of two paired metrics, with its interval.

    Leaving out one input seldom changes a rank, so the jackknife would see no spread. The cells are instead perturbed
    by noise that has the jackknife's covariance.
    """
    both, groups = ours.defined[0] & theirs.defined[0], len(ours.values) - 1
    noise = np.random.default_rng(0).normal(size=(_PERTURBATIONS, groups)) * math.sqrt((groups - 1) / groups)
    perturbed = []
    with np.errstate(all="ignore"):
        for draws in (ours, theirs):
            values = np.where(draws.defined, draws.values, draws.values[0])[:, both]
            perturbed.append(np.vstack([values[0], values[0] + noise @ (values[0] - values[1:])]))
        found = correlation(*perturbed).clip(-1, 1)
    estimate, margin = float(found[0]), float(critical_value(groups) * np.sqrt(np.mean((found[1:] - found[0]) ** 2)))
    if not margin > 1e-9:
        return estimate, math.nan, math.nan
    return estimate, max(estimate - margin, -1.0), min(estimate + margin, 1.0)
