"""How many standard errors a 95% interval reaches: the studentised bootstrap, and at least Student's t.

The method is the bootstrap-t of Efron and Tibshirani, "An Introduction to the Bootstrap" (1993). A mean or a ratio
of sums is resampled as it is. Any other metric is resampled as the mean of each group's influence on it.
`benchmarks/interval_coverage.py` measures how often the intervals hold the true value.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri, stdtrit

TAIL = 0.025
RESAMPLES = 2000
#: With fewer groups, resamples that repeat one or two groups fill the tails.
FEWEST_GROUPS = 6

_CELLS_AT_ONCE = 16  # Their resamples then stay in the processor's cache.
_MOST_DRAWN = 400_000  # Resamples × groups, which takes about 20 ms.
_ROUNDING = float(np.finfo(np.float32).eps)
_TINY = 1e-150  # Keeps 0 ÷ 0 away.

ByGroup = Float[np.ndarray, "cell group"]


def student(groups: Int[np.ndarray, "*cell"] | int) -> Float[np.ndarray, "*cell"]:
    return stdtrit(np.maximum(groups, 2) - 1, 1 - TAIL)


@lru_cache(maxsize=16)
def _resamples(groups: int) -> Float[np.ndarray, "group resample"]:
    """Each group's share of each resample, for groups in rising order.

    Every interval uses the same resamples, so their luck would never average out. They are therefore stratified: a
    larger draw is ordered by its t on normal scores, and one is kept from each stratum. The second half mirrors the
    first, so that −x gets the mirror of x's interval.
    """
    half = RESAMPLES // 2
    stratum = max(1, _MOST_DRAWN // (half * groups))
    drawn = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), half * stratum) / groups
    scores = ndtri((np.arange(groups) + 0.5) / groups)
    order = np.argsort((drawn @ scores / np.sqrt(drawn @ scores**2 + _TINY)).round(9), kind="stable")
    kept = drawn[order[stratum // 2 :: stratum]].T
    return np.hstack([kept, kept[::-1]])


def _signed_squares(residuals: ByGroup, weights: ByGroup | None) -> Float[np.ndarray, "cell resample"]:
    """Each resample's ± mean² ÷ variance, which is its t² but for a constant. No `weights` means equal ones."""
    resamples = _resamples(residuals.shape[1])
    mean, variance = residuals @ resamples, np.square(residuals) @ resamples
    if weights is None:
        variance -= np.square(mean)
    else:
        weight = weights @ resamples + _TINY
        shift = mean / weight  # The resample's ratio minus the sample's.
        variance += shift * (shift * (np.square(weights) @ resamples) - (2 * residuals * weights) @ resamples)
        mean *= np.sign(weight)
    mean *= np.abs(mean)
    return np.divide(mean, np.maximum(variance, _TINY, out=variance), out=mean)


def _tails(residuals: ByGroup, weights: ByGroup) -> Float[np.ndarray, "2 cell"]:
    """The upper 2.5% point of the resamples' t, and minus the lower. Infinite where those have no spread."""
    # Sorted, the groups meet the same resamples whatever order they came in.
    order = np.argsort(residuals)
    residuals, weights = (np.take_along_axis(x, order, 1) for x in (residuals, weights))
    residuals -= residuals.mean(1, keepdims=True)
    equal = np.ptp(weights, axis=1) == 0
    rank, squares = round(TAIL * RESAMPLES), np.empty((len(residuals), 2))
    for start in range(0, len(residuals), _CELLS_AT_ONCE):
        cells = slice(start, start + _CELLS_AT_ONCE)
        found = _signed_squares(residuals[cells], None if equal[cells].all() else weights[cells])
        found.sort()
        squares[cells] = found[:, [-rank, rank - 1]] * [1, -1]
    return np.where(squares < 1 / _ROUNDING, np.sqrt((residuals.shape[1] - 1) * squares.clip(0)), np.inf).T


def reach(
    influence: Float[np.ndarray, "group cell"],
    groups: Int[np.ndarray, " cell"],
    weights: Float[np.ndarray, "group cell"] | None,
) -> Float[np.ndarray, "2 cell"]:
    """The bootstrap's standard errors below and above each estimate: 0 with too few groups, and infinite if unbounded.

    Args:
        influence: The estimate minus the estimate without each group.
        groups: How many have data in each cell. The others have no influence, and are not resampled.
        weights: For a ratio of sums, each group's share of the denominator.
    """
    weights = np.broadcast_to(1 / len(influence) if weights is None else weights, influence.shape)
    residuals = influence * (1 - weights)  # For a ratio, in proportion to each group's top − ratio · bottom.
    size = np.abs(residuals).max(0)
    found = np.where(size == 0, np.inf, np.zeros((2, len(size))))
    wanted = (groups >= FEWEST_GROUPS) & np.isfinite(size) & (size > 0)
    for count in np.unique(groups[wanted]):
        cells = wanted & (groups == count)
        own = [(residuals[:, cells] / size[cells]).T, weights[:, cells].T]
        if count < len(influence):
            present = np.argsort(np.abs(own[0]) + np.abs(own[1]))[:, -count:]
            own = [np.take_along_axis(x, present, 1) for x in own]
        found[:, cells] = _tails(*own)
    return found
