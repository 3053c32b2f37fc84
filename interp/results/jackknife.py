"""Estimates with each group of inputs left out in turn (the jackknife), and the 95% intervals that follow from them.

The jackknife gives any metric's standard error, and each group's influence on it. `bootstrap` says how
many standard errors the interval reaches on each side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv

from interp.results import bootstrap
from interp.results.bootstrap import TAIL, student
from interp.results.ranges import ANY, Range

_PERTURBATIONS = 200

Cells = Float[np.ndarray, " cell"]
Replicates = Float[np.ndarray, "draw cell"]


def standard_error(influence: Float[np.ndarray, "group cell"], groups: Int[np.ndarray, "*cell"] | int) -> Cells:
    return np.sqrt(np.square(influence).sum(0) * (groups - 1) / groups)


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
    #: For a plain ratio of sums, each group's share of the denominator.
    weights: Float[np.ndarray, "group cell"] | None = None

    def derived(self, values: Replicates, low: float = -math.inf, high: float = math.inf) -> "Draws":
        """Another quantity of the same cells, computed row by row from `values`, and the limits of its range."""
        return Draws(self.cells, values, self.defined, self.n, self.support, Range(low, high))

    def scaled(self, factor: float) -> "Draws":
        plain = self.derived(self.values * factor)
        if factor > 0:
            plain = replace(plain, range=self.range.times(factor), binomial=self.binomial, logarithmic=self.logarithmic)
        weights = self.weights if plain.logarithmic == self.logarithmic else None
        return replace(plain, second=self.second and self.second.scaled(factor), weights=weights)

    def minus(self, other: "Draws") -> "Draws":
        """The paired difference. Both must be of the same groups."""
        within = self.range.minus(other.range)
        with np.errstate(invalid="ignore"):
            values = self.values - other.values
        support = np.minimum(self._n, other._n)
        second = self.second and other.second and self.second.minus(other.second)
        difference = Draws(self.cells, values, self.defined & other.defined, self.n, support, within, second=second)
        if self.weights is None or other.weights is None or self.logarithmic:
            return difference
        # Two ratios with one denominator differ by a ratio. Any other difference is resampled as a mean.
        shared = (self.weights == other.weights).all(0)
        return replace(difference, weights=np.where(shared, self.weights, 1 / len(self.weights)))

    @property
    def _n(self) -> Int[np.ndarray, " cell"]:
        return np.full(self.values.shape[1], self.n) if self.support is None else self.support

    def _margins(self) -> Float[np.ndarray, "2 cell"]:
        """How far the interval reaches below and above the estimate."""
        values = np.log(self.values) if self.logarithmic else self.values
        influence, groups = values[0] - values[1:], np.minimum(self._n, len(values) - 1)
        error, reach = standard_error(influence, groups), bootstrap.reach(influence, groups, self.weights)
        unbounded = np.isinf(reach)
        margins = error * np.maximum(student(groups), np.where(unbounded, 0, reach))
        if not self.range.proportion:
            return margins
        # The share of inputs that could behave otherwise, and yet be missing from a sample of this size.
        unseen = self.range.high * (1 - TAIL ** (1 / self._n))
        return margins + np.where(unbounded | (error < 1e-9 * self.range.high), unseen, 0)

    def _exact(self) -> tuple[Cells, Cells]:
        """Clopper and Pearson's interval for a count of successes."""
        n, scale = self._n, self.range.high
        hits = np.rint(self.values[0] / scale * n)
        low = np.where(hits > 0, betaincinv(hits, n - hits + 1, TAIL), 0)
        return scale * low, scale * np.where(hits < n, betaincinv(hits + 1, n - hits, 1 - TAIL), 1)

    def _bounds(self) -> tuple[Cells, Cells]:
        estimate, within = self.values[0], self.range
        if self.binomial:
            return self._exact()
        below, above = self._margins()
        if self.second:  # One draw says nothing of the others, so it gives no interval.
            below, above = np.hypot([below, above], self.second._margins() if self.second.n > 1 else np.nan)
        size = 1.0 if self.logarithmic else np.abs(estimate)
        constant = (below + above <= 1e-6 * size) & (size > 1e-9)  # It gives no measure of its own spread.
        below, above = np.where(constant, np.nan, [below, above])
        if self.logarithmic:
            return estimate * np.exp(-below), estimate * np.exp(above)
        floor, ceiling = np.minimum(within.low, estimate), np.maximum(within.high, estimate)
        return np.maximum(estimate - below, floor), np.minimum(estimate + above, ceiling)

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
    estimate, margin = float(found[0]), float(student(groups) * np.sqrt(np.mean((found[1:] - found[0]) ** 2)))
    if not margin > 1e-9:
        return estimate, math.nan, math.nan
    return estimate, max(estimate - margin, -1.0), min(estimate + margin, 1.0)
