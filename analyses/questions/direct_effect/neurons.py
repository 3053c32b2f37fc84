"""An MLP's DLA and direct effect, neuron by neuron. A neuron is read as a head of width one."""

from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.neurons import VectorMeans, neuron_rows, with_ranks
from interp.data.batches import Batch
from interp.measures.direct_effect import CappedLogit, HeadWriter, Logit, SquashedLogit
from interp.models.architecture.block import Block
from interp.models.architecture.norms import precise
from interp.results.intervals import UnitStatistics
from interp.runner import Context


def _landed(block: Block, activations: Float[Tensor, "token neuron"]) -> tuple[Tensor, Float[Tensor, "neuron d_model"]]:
    """The two factors of what each neuron adds to the stream. A norm after the MLP keeps the σ of the whole output."""
    weight, norm = precise(block.mlp_writer.weight), block.norm_after("mlp")
    if norm is None:
        return activations, weight
    return activations / norm.scale(block.mlp_writer(activations)), norm.centre(weight) * norm.gain


class NeuronEffects:
    """The means over the input, for the neurons of some layers."""

    def __init__(self, context: Context, layers: Sequence[int], by: str | None) -> None:
        self.context, self.layers = context, layers
        self.means = {name: VectorMeans(context, by) for name in ("dla", "direct_effect")}

    def observe(
        self,
        batch: Batch,
        where: Bool[Tensor, "row position"],
        logit: Logit | SquashedLogit | CappedLogit,
        layers: Sequence[tuple[Block, Float[Tensor, "row position neuron"]]],
    ) -> None:
        sums = []
        for block, activations in layers:
            read, weight = _landed(block, activations[where])
            writer = HeadWriter.of(weight[:, None], self.context.model.readout.norm)
            sums.append([batch.sum_rows(values, where) for values in logit.of_heads(read[..., None], writer)])
        for means, by_layer in zip(self.means.values(), zip(*sums, strict=True), strict=True):
            for unit, total, count in zip(batch.units, torch.cat(by_layer, 1), where.sum(1).tolist(), strict=True):
                means.add(unit.number, total.numpy(), count)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        neurons = neuron_rows(self.context, self.layers)
        for name, means in self.means.items():
            neurons = neurons.assign(**means.columns(name, sample))
        largest = with_ranks(neurons, "direct_effect", self.context).dropna(subset="rank")
        return {"neurons": neurons, "largest": largest.reset_index(drop=True)}
