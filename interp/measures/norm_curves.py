"""A norm's inputs against its outputs, summarised in bins so that any amount of text takes the same memory."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.measures.tanh import fit_tanh

Values = Float[Tensor, "*shape"]

TAIL_SHARE = 0.01  # The share of the inputs, by size, that makes the tails.
_PER_OCTAVE, _SMALLEST, _LARGEST = 32, -24, 40  # A bin is 2% wide. The limits are powers of two.
_SIZES = _PER_OCTAVE * (_LARGEST - _SMALLEST)
_STRATA, _PER_STRATUM = 48, 5


def bin_of(x: Values) -> Int[Tensor, "*shape"]:
    """Bins are in the order of |x|, and each size has a positive one and then a negative one."""
    size = (x.abs().log2_().sub_(_SMALLEST).mul_(_PER_OCTAVE)).nan_to_num_(_SIZES).clamp_(0, _SIZES - 1).long()
    return size.mul_(2).add_(x < 0)


@dataclass(frozen=True)
class Fits:
    """Both least-squares curves, and what is needed to score them."""

    height: float
    alpha: float
    line_slope: float
    line_offset: float
    mean: float  # Of the outputs.
    tail_mean: float
    tail_bin: int  # The first that is in the tails.
    std: float  # Of the inputs.

    def squares(self, x: Values, y: Values, bins: Int[Tensor, "*shape"]) -> dict[str, float]:
        """For all the points and for the tails: the squares about the mean, and how much each curve explains."""
        found: dict[str, float] = {}
        tail = bins >= self.tail_bin
        for name, xs, ys, mean in (("", x, y, self.mean), ("_tails", x[tail], y[tail], self.tail_mean)):
            total = (ys - mean).square_().sum().item()
            curves = {
                "tanh": (self.alpha * xs).tanh_().mul_(self.height),
                "line": self.line_slope * xs + self.line_offset,
            }
            found |= {f"{kind}{name}": total - curve.sub_(ys).square_().sum().item() for kind, curve in curves.items()}
            found |= {f"total{name}": total, f"count{name}": xs.numel()}
        return found


@dataclass(frozen=True)
class Cloud:
    """Points, as each bin's count and sums of x and y, and the overall sums of x² and xy."""

    bins: Float[Tensor, "3 bin"]
    products: Float[Tensor, "2"]

    @classmethod
    def of(cls, x: Values, y: Values) -> "Cloud":
        x, y = x.flatten().cpu(), y.flatten().cpu()
        index, x, y = bin_of(x), x.double(), y.double()
        sums = [index.bincount(weights, 2 * _SIZES).double() for weights in (None, x, y)]
        return cls(torch.stack(sums), torch.stack([x.dot(x), x.dot(y)]))

    def __add__(self, other: "Cloud") -> "Cloud":
        return Cloud(self.bins + other.bins, self.products + other.products)

    @property
    def count(self) -> int:
        return int(self.bins[0].sum())

    def fits(self) -> Fits:
        """The line is exact. The tanh is fitted to the bins' means, each weighted by its count."""
        count, x, y = self.bins[:, self.bins[0] > 0]
        height, alpha = fit_tanh(x / count, y / count, count)
        n, mean_x, mean_y = count.sum(), x.sum() / count.sum(), y.sum() / count.sum()
        variance, covariance = self.products / n - torch.stack([mean_x * mean_x, mean_x * mean_y])
        slope = covariance / variance
        at_least = self.bins[0].view(-1, 2).sum(1).flip(0).cumsum(0).flip(0)
        tail_bin = 2 * int((at_least >= TAIL_SHARE * n).nonzero().max())
        tails = self.bins[:, tail_bin:].sum(1)
        numbers = (slope, mean_y - slope * mean_x, mean_y, tails[2] / tails[0])
        line_slope, line_offset, mean, tail_mean = (number.item() for number in numbers)
        return Fits(height, alpha, line_slope, line_offset, mean, tail_mean, tail_bin, variance.sqrt().item())

    def chances(self) -> Float[Tensor, " bin"]:
        """The chance of drawing a point of each bin, such that a few are drawn from every stretch of the x axis."""
        count, means = self.bins[0], (self.bins[1] / self.bins[0]).nan_to_num(0, 0, 0)
        stratum = ((means - means.min()) / (means.max() - means.min()) * _STRATA).nan_to_num(0).long()
        return (_PER_STRATUM / stratum.bincount(count)[stratum]).clamp(max=1)
