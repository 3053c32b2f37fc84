"""The least-squares fit of A·tanh(αx)."""

import math

import pytest
import torch
from scipy.optimize import curve_fit

from interp.measures.tanh import fit_tanh

X = torch.randn(500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(("height", "alpha", "spread"), [(3, 0.7, 1), (27, 0.002, 1e3), (-1, 40, 0.1)])
def test_it_recovers_the_curve_at_any_scale(height, alpha, spread):
    assert fit_tanh(spread * X, height * (alpha * spread * X).tanh()) == pytest.approx((height, alpha), rel=1e-5)


def test_it_agrees_with_scipy_on_noisy_weighted_points():
    y, weights = 2 * X / (1 + X**2).sqrt() + 0.1 * X.roll(1), X.roll(2).abs() + 0.1
    expected, _ = curve_fit(lambda x, a, b: a * (b * X).tanh().numpy(), X, y, sigma=weights**-0.5)
    assert fit_tanh(X, y, weights) == pytest.approx(tuple(expected), rel=1e-4)


def test_a_line_fixes_the_slope_and_an_overflow_gives_no_fit():
    assert math.prod(fit_tanh(X, 0.3 * X)) == pytest.approx(0.3, rel=1e-5)
    assert all(map(math.isnan, fit_tanh(X, X / 0)))
