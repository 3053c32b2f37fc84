"""A first look at the original: how large each site's σ is, and whether its first token is an attention sink."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.plain import PlainModel, matrix, watching
from interp.removal.precision import fast_matmuls

Tokens = Int[Tensor, "row position"]

#: A first token whose σ gets this many times the others' is a sink, and needs handling apart from them.
MASSIVE = 4.0
_OUTLIER = 3.0  # In the same unit, for any other token that the model treats likewise.


@dataclass(frozen=True)
class Survey:
    scales: list[float]  # By site, the median σ.
    ratios: list[float]  # By site, a first token's median σ over that.
    first_outputs: list[list[Float[Tensor, " outputs"]]]  # By sublayer and reader, the mean for a first token.
    first_final: Float[Tensor, " d_model"]  # The same after the final norm.
    #: By MLP site, the neurons that write a sink's huge vector, and their median activation elsewhere.
    massive: dict[int, tuple[Int[Tensor, " neuron"], Float[Tensor, " neuron"]]]

    @property
    def peak(self) -> int:
        return max(range(len(self.ratios)), key=self.ratios.__getitem__)

    @property
    def has_sinks(self) -> bool:
        return self.ratios[self.peak] > MASSIVE

    def sinks(self, scale_at_peak: Float[Tensor, "row position"]) -> Bool[Tensor, "row position"]:
        """Pythia, for one, makes a second sink of a text's first full stop or newline."""
        found = scale_at_peak > _OUTLIER * self.scales[self.peak]
        found[:, 0] = True
        return found & self.has_sinks


@torch.no_grad()
def survey(teacher: PlainModel, rows: Tokens, first_tokens: Tokens) -> Survey:
    def medians(residuals: dict[torch.nn.Module, Tensor]) -> list[float]:
        return [teacher.scale(residuals[norm]).median().item() for norm in teacher.norms]

    writers = {site: layer.writer for site, layer in enumerate(teacher.sublayers) if layer.activation}
    readers = [reader for sublayer in teacher.sublayers for reader in sublayer.readers]
    with fast_matmuls(rows.device):
        with watching([*teacher.norms, *writers.values()]) as (usual, _):
            teacher.final(rows)
        with watching([*teacher.norms, *writers.values()], readers) as (first, outputs):
            final = teacher.final(first_tokens)
    scales, massive = medians(usual), {}
    for site, writer in writers.items():
        on_first, elsewhere = first[writer].float().abs().mean((0, 1)), usual[writer][:, 1:].flatten(0, 1).float()
        loud = on_first * matrix(writer).norm(dim=1) > scales[site + 1] * matrix(writer).shape[1] ** 0.5 / 4
        found = (loud & (on_first > 5 * elsewhere.square().mean(0).sqrt())).nonzero()[:, 0]
        massive[site] = found, elsewhere.median(0).values[found]
    return Survey(
        scales,
        [size / scale for size, scale in zip(medians(first), scales, strict=True)],
        [[outputs[reader].float().mean((0, 1)) for reader in sublayer.readers] for sublayer in teacher.sublayers],
        final.float().mean((0, 1)),
        massive,
    )
