"""What a last-layer neuron's output weights say about it, before any text is read."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.architecture.readout import Readout


def _gram(x: Float[Tensor, "row d_model"]) -> Float[Tensor, "d_model d_model"]:
    """xᵀx, from the blocks on and above its diagonal."""
    width = x.shape[1]
    upper, step = x.new_zeros(width, width), -(-width // 6)
    for start in range(0, width, step):
        upper[start : start + step, start:] = x[:, start : start + step].T @ x[:, start:]
    return upper.triu() + upper.triu(1).T


@dataclass(frozen=True)
class UnembeddingSpectrum:
    """The second moments of the folded unembedding, from which no neuron needs a pass over the vocabulary."""

    singular_values: Float[Tensor, " d_model"]  # Largest first, relative to the largest.
    singular_vectors: Float[Tensor, "d_model direction"]
    cosine_covariance: Float[Tensor, "d_model d_model"]
    null_size: int

    @classmethod
    def of(cls, readout: Readout) -> "UnembeddingSpectrum":
        width, vocab = readout.unembed.weight.shape
        gram, unit_gram = torch.zeros(2, width, width, dtype=torch.float64)
        unit_mean = torch.zeros(width, dtype=torch.float64)
        for start in range(0, vocab, 8192):
            rows = readout.directions_of(slice(start, start + 8192))
            units = torch.nn.functional.normalize(rows, dim=1, eps=1e-30)
            gram += _gram(rows).cpu()
            unit_gram += _gram(units).cpu() / vocab
            unit_mean += units.sum(0).cpu() / vocab
        squares, vectors = torch.linalg.eigh(gram)
        values = (squares.flip(0) / squares[-1]).clamp(min=0).sqrt()
        return cls(values, vectors.flip(1), unit_gram - unit_mean.outer(unit_mean), _null_size(values, readout))

    def logit_variance(self, w: Float[Tensor, "neuron d_model"]) -> Float[Tensor, " neuron"]:
        """The variance, over the vocabulary, of the cosine between a neuron's output and each token's direction."""
        units = torch.nn.functional.normalize(w, dim=1)
        return ((units @ self.cosine_covariance) * units).sum(1)

    def alignment(self, w: Float[Tensor, "neuron d_model"]) -> Float[Tensor, "neuron direction"]:
        return (torch.nn.functional.normalize(w, dim=1) @ self.singular_vectors).abs()

    def null_share(self, w: Float[Tensor, "neuron d_model"]) -> Float[Tensor, " neuron"]:
        """Stolfo et al.'s ρ: the share of a neuron's output norm that lies in the weakest directions."""
        return self.alignment(w)[:, -self.null_size :].norm(dim=1)


def _null_size(values: Float[Tensor, " d_model"], readout: Readout) -> int:
    """The number of directions after the largest fall in the last tenth of the singular values.

    Centring makes the very last value zero. It belongs to the null space, but its fall is not the one sought.
    """
    start = len(values) - max(len(values) // 10, 3)
    tail = values[start : len(values) - readout.norm.centres]
    return len(values) - start - 1 - int((tail[:-1] - tail[1:]).argmax())
