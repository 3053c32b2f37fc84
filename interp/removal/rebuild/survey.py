"""A first look at the original: how large each branch's σ is, and whether its first token is an attention sink."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableModel
from interp.removal.precision import fast_matmuls
from interp.removal.settings import SinkSettings

Tokens = Int[Tensor, "row position"]
Mask = Bool[Tensor, "row position"]


@dataclass(frozen=True)
class Survey:
    sink: SinkSettings
    scales: list[float]  # By branch, the median σ.
    ratios: list[float]  # By branch, a first token's median σ over that.
    first_outputs: list[list[Float[Tensor, " outputs"]]]  # By sublayer and reader, the mean for a first token.
    #: By MLP branch, the neurons that write a sink's huge vector, and their median activation elsewhere.
    massive: dict[int, tuple[Int[Tensor, " neuron"], Float[Tensor, " neuron"]]]

    @property
    def has_sinks(self) -> bool:
        return max(self.ratios) > self.sink.massive

    def kinds(self, model: EditableModel, residuals: Mapping[nn.Module, Tensor]) -> tuple[Mask, Mask]:
        """Which tokens are sinks, and which are ordinary, from what each norm read.

        A sink is huge wherever a first token is: Pythia makes one of a text's first full stop. Some tokens are
        neither, such as those "the" that SmolLM2 makes huge for a few layers.
        """
        sizes = torch.stack([model.scale(residuals[x]) / y for x, y in zip(model.norms, self.scales, strict=True)])
        huge = (
            sizes[[branch for branch, ratio in enumerate(self.ratios) if ratio > self.sink.massive]] > self.sink.outlier
        )
        huge[:, :, 0] = True
        return huge.sum(0) > self.sink.mostly * len(huge), ~huge.any(0)


@torch.no_grad()
def survey(teacher: EditableModel, rows: Tokens, first_tokens: Tokens, sink: SinkSettings) -> Survey:
    def medians(residuals: dict[nn.Module, Tensor]) -> list[float]:
        return [teacher.scale(residuals[norm]).median().item() for norm in teacher.norms]

    writers = {branch: layer.writer for branch, layer in enumerate(teacher.branches) if layer.activation}
    readers = [reader for sublayer in teacher.branches for reader in sublayer.readers]
    with fast_matmuls(rows.device):
        with watching([*teacher.norms, *writers.values()]) as (usual, _):
            teacher.final(rows)
        with watching([*teacher.norms, *writers.values()], readers) as (first, outputs):
            teacher.final(first_tokens)
    scales, massive = medians(usual), {}
    huge = [
        teacher.scale(usual[x][:, 1:]) > sink.outlier * scale for x, scale in zip(teacher.norms, scales, strict=True)
    ]
    for branch, writer in writers.items():
        # A later token may get its huge vector from other neurons than a first token does.
        later, hidden = (huge[branch] | huge[branch + 1]) & teacher.architecture.rotary, usual[writer][:, 1:].float()
        on_sinks, elsewhere = first[writer].float().abs().mean((0, 1)), hidden[~later]
        if later.any():
            on_sinks = on_sinks.maximum(hidden[later].abs().mean(0))
        loud = on_sinks * matrix(writer).norm(dim=1) > scales[branch + 1] * matrix(writer).shape[1] ** 0.5 * sink.loud
        found = (loud & (on_sinks > sink.selective * elsewhere.square().mean(0).sqrt())).nonzero()[:, 0]
        massive[branch] = found, elsewhere.median(0).values[found]
    return Survey(
        sink,
        scales,
        [size / scale for size, scale in zip(medians(first), scales, strict=True)],
        [[outputs[reader].float().mean((0, 1)) for reader in sublayer.readers] for sublayer in teacher.branches],
        massive,
    )
