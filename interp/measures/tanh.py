"""Least squares for y ≈ A·tanh(αx), the curve that Zhu et al. (arXiv 2503.10622) see in a trained norm."""

import math

import torch
from jaxtyping import Float
from scipy.optimize import minimize_scalar
from torch import Tensor

#: At α·max|x| = 0.001, tanh is a straight line to three parts in ten million.
_STRAIGHT = 1e-3
_STEPS_PER_DECADE = 4


def fit_tanh(
    x: Float[Tensor, "*shape"], y: Float[Tensor, "*shape"], weights: Float[Tensor, "*shape"] | None = None
) -> tuple[float, float]:
    """A and α > 0, for points that may each stand for `weights` others. Both are NaN if a point is not finite.

    A is linear, so only α is searched: on a grid from a straight line to a step, then between the best one's
    neighbours. Points on a straight line fix only the product Aα. They get a tiny α and a huge A.
    """
    x, y = (values.detach().flatten().cpu().double() for values in (x, y))
    weights = torch.ones_like(x) if weights is None else weights.detach().flatten().cpu().double()
    if not (len(x) and x.isfinite().all() and y.isfinite().all()):
        return math.nan, math.nan
    if not x.any():
        return 0.0, 1.0

    def fit(log_alpha: float) -> tuple[float, float]:
        curve = (math.exp(log_alpha) * x).tanh()
        height = (weights * curve).dot(y) / (weights * curve).dot(curve)
        return (y - height * curve).square().dot(weights).item(), height.item()

    size = x[x != 0].abs()
    low, high = math.log(_STRAIGHT / size.max()), math.log(100 / size.median())
    grid = torch.linspace(low, high, math.ceil((high - low) / math.log(10) * _STEPS_PER_DECADE) + 1).tolist()
    best = min(range(len(grid)), key=lambda index: fit(grid[index])[0])
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(lambda log_alpha: fit(log_alpha)[0], bounds=bounds, options={"xatol": 1e-7}).x
    return fit(found)[1], math.exp(found)
