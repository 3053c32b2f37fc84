"""Choose the neurons, ablate them, and tabulate what happened."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import processes
from interp.data.batches import Batch
from interp.errors import NormscopeError
from interp.measures.final_ablation import Ablator
from interp.measures.neuron_weights import UnembeddingSpectrum
from interp.models.lens.model import Activations, Tap
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows

_TOP = 7
_EFFECTS = ("total_effect", "frozen_effect", "loss_change", "entropy_effect", "frozen_entropy_effect", "entropy_change")


class Ablations(Probe):
    """The shared pass finds each neuron's mean and spills the final residuals. The ablations need only those."""

    def __init__(self, context: Context, wanted: Sequence[int] | None, controls: int) -> None:
        model, last = context.model, context.model.n_layers - 1
        self.context, self.readout = context, model.readout
        weights = self.readout.norm.centre(model.block(last).mlp_writer.precise().weight)
        self.unembedding, self.all_weights = UnembeddingSpectrum.of(self.readout), weights.cpu().double()
        self.variance = self.unembedding.logit_variance(self.all_weights)
        self.score = (self.all_weights.norm(dim=1) / self.variance).nan_to_num(0)
        self.chosen, self.controls = self._choose(wanted, controls, [model.n_layers, *weights.shape])
        context.provenance["pairs_with"] = f"neurons {self.chosen}"
        self.neurons = self.chosen + self.controls
        self.weights = weights[self.neurons]
        self.total, self.count = torch.zeros(len(self.neurons), dtype=torch.float64), 0
        self.taps = {
            "final": Tap("resid_post", [last]),
            "neurons": Tap("mlp_post", [last], keep=lambda post: post[..., self.neurons]),
        }

    def _choose(self, wanted: Sequence[int] | None, controls: int, shape: list[int]) -> tuple[list[int], list[int]]:
        context, width = self.context, len(self.score)
        own = list(wanted or self.score.argsort(descending=True)[:_TOP].tolist())
        if max(own) >= width:
            raise NormscopeError(
                f"{context.label} has neurons 0 to {width - 1} in its last MLP, so no neuron {max(own)}."
            )
        base_shape, base = context.memo.setdefault("baseline", (shape, own))
        chosen = base if shape == base_shape else own
        if shape != base_shape and wanted is None:
            context.notes.append("It is not the baseline's shape, so its own top scorers were ablated.")
        others = [
            neuron for neuron in np.random.default_rng(context.seed).permutation(width).tolist() if neuron not in chosen
        ]
        return chosen, sorted(others[:controls])

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        final, neurons = activations["final"][0], activations["neurons"][0]
        self.total += neurons[batch.predicting].cpu().double().sum(0)
        self.count += int(batch.predicting.sum())
        for row, unit in enumerate(batch.units):
            end = len(unit.tokens) - 1
            self.context.spill.put(unit.number, final=final[row, :end], neurons=neurons[row, :end])
        return {}

    def revisit(self) -> Iterator[Rows]:
        if not (count := sum(processes.gathered([self.count]))):
            return
        mean = (processes.summed(self.total) / count).to(self.weights)
        ablate = Ablator(self.readout, self.weights, len(self.chosen))
        for batch in self.context.batches("ablating"):
            where = batch.predicting
            if not where.any():
                continue
            saved = [self.context.spill.get(unit.number, mean.device) for unit in batch.units]
            final, neurons = (torch.cat([tensors[name] for tensors in saved]) for name in ("final", "neurons"))
            yield self._rows(batch, ablate(final, mean - neurons, batch.next_tokens[where]))

    def _rows(self, batch: Batch, runs: Float[Tensor, "token run 2"]) -> Rows:
        base, count = runs[:, :1], len(self.neurons)
        singles, together = (runs[:, 1:] - base).split([2 * count, len(self.chosen)], 1)
        live, frozen = singles[:, 0::2], singles[:, 1::2]

        def frame(axes: dict[str, Sequence[int]], **columns: Tensor) -> pd.DataFrame:
            columns["count"] = torch.ones_like(next(iter(columns.values())))
            sums = {name: batch.sum_rows(values, batch.predicting) for name, values in columns.items()}
            return batch.frame(axes, sums, batch.predicting.any(1))

        ablations = frame(
            {"neuron": self.neurons},
            total_effect=live[..., 0].abs(),
            frozen_effect=frozen[..., 0].abs(),
            mediated=live[..., 0].abs() - frozen[..., 0].abs(),
            loss_change=live[..., 0],
            entropy_effect=live[..., 1].abs(),
            frozen_entropy_effect=frozen[..., 1].abs(),
            entropy_change=live[..., 1],
        )
        steps = {"ablated": range(1, len(self.chosen) + 1)}
        return {
            "ablations": ablations.assign(role=np.where(ablations["neuron"].isin(self.chosen), "chosen", "random")),
            "cumulative": frame(
                dict(steps),
                loss_change=together[..., 0],
                entropy_change=together[..., 1],
                loss=base[..., 0],
                entropy=base[..., 1],
            ),
            "totals": frame({}, loss=base[:, 0, 0], entropy=base[:, 0, 1], entropy_change=together[:, -1, 1]),
        }

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        unembedding, weights = self.unembedding, self.all_weights
        scores = pd.DataFrame(
            {
                "neuron": range(len(weights)),
                "score": self.score.numpy(),
                "rank": self.score.argsort(descending=True).argsort().numpy() + 1,
                "weight_norm": weights.norm(dim=1).numpy(),
                "logit_variance": self.variance.numpy(),
                "null_share": unembedding.null_share(weights).numpy(),
            }
        )
        effects = sample.table("ablations", ["neuron"], **{name: ratio(name, "count") for name in _EFFECTS})
        ablated = scores.loc[self.neurons].merge(effects)
        cumulative = sample.table(
            "cumulative",
            ["ablated"],
            loss_change_percent=ratio("loss_change", "loss", 100),
            entropy_change_percent=ratio("entropy_change", "entropy", 100),
        )
        direction = np.arange(weights.shape[1])
        spectrum = {
            "direction": direction,
            "singular_value": unembedding.singular_values.numpy(),
            "top_neuron_cosine": unembedding.alignment(weights[self.chosen[:1]])[0].numpy(),
            "weak": direction >= len(direction) - max(len(direction) // 10, 8),
            "null": direction >= len(direction) - unembedding.null_size,
        }
        return {
            "neurons": ablated[: len(self.chosen)],
            "controls": ablated[len(self.chosen) :].reset_index(drop=True),
            "effects": self._by_scale(ablated),
            "cumulative": cumulative.assign(neuron=self.chosen),
            "scores": scores.assign(
                role=np.where(scores["neuron"].isin(self.chosen), "chosen neurons", "other neurons")
            ),
            "spectrum": pd.DataFrame(spectrum),
        }

    def _by_scale(self, ablated: pd.DataFrame) -> pd.DataFrame:
        """The effects in long form, for the figure. A neuron keeps its place on the axis in every checkpoint."""
        labels = [str(neuron) if neuron in self.chosen else f"{neuron}*" for neuron in self.neurons]
        places = self.context.memo.setdefault("places", {})
        order = [places.setdefault(label, len(places)) for label in labels]
        parts = [
            ablated[["neuron"]].assign(
                order=order,
                label=labels,
                scale=scale,
                **{f"effect{end}": ablated[column + end] for end in ("", "_low", "_high")},
            )
            for scale, column in (("live scale", "total_effect"), ("frozen scale", "frozen_effect"))
        ]
        return pd.concat(parts, ignore_index=True)
