"""Ridge regression from streamed sums, so that memory follows the number of features and not of tokens."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

Fit = tuple[Float[Tensor, "inputs outputs"], Float[Tensor, " outputs"]]


class Moments:
    """The means and centred products of inputs x and outputs y."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self.count = 0

    def add(self, x: Float[Tensor, "*tokens inputs"], y: Float[Tensor, "*tokens outputs"] | None = None) -> "Moments":
        x = x.flatten(0, -2).float()
        y = x[:, :0] if y is None else y.flatten(0, -2).float()
        terms = [x.T @ x, x.T @ y, x.sum(0), y.sum(0)]
        self._sums = [total.add_(term) for total, term in zip(self._sums, terms, strict=True)] if self._sums else terms
        self.count += len(x)
        return self

    @property
    def mean(self) -> Float[Tensor, " inputs"]:
        return self._sums[2] / self.count

    @property
    def covariance(self) -> Float[Tensor, "inputs inputs"]:
        return self._sums[0] / self.count - self.mean.outer(self.mean)

    def solve(self, penalty: float | Float[Tensor, " inputs"]) -> Fit:
        """Regress y on x with an intercept. The penalty is relative to the median of the Gram matrix's diagonal."""
        gram, cross, x_sum, y_sum = (total.cpu().to(torch.float64, copy=True) for total in self._sums)
        gram -= x_sum.outer(x_sum) / self.count
        cross -= x_sum.outer(y_sum) / self.count
        unit = gram.diagonal().median().clamp(min=1e-6 * gram.diagonal().max() + 1e-30)
        gram.diagonal().add_(torch.as_tensor(penalty).cpu() * unit)
        weight = torch.linalg.solve(gram, cross)
        return weight.to(self._sums[0]), ((y_sum - x_sum @ weight) / self.count).to(self._sums[0])


def ridge(
    chunks: Iterable[tuple[Float[Tensor, "*tokens inputs"], Float[Tensor, "*tokens outputs"]]],
    penalty: float | Float[Tensor, " inputs"],
) -> Fit:
    moments = Moments()
    for x, y in chunks:
        moments.add(x, y)
    return moments.solve(penalty)


def eigen(matrix: Float[Tensor, "n n"]) -> tuple[Float[Tensor, " n"], Float[Tensor, "n n"]]:
    """Of a symmetric matrix, largest first, with the vectors in columns."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.flip(0).clamp(min=0).to(matrix), vectors.flip(1).to(matrix)
