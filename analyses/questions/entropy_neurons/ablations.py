"""Choose the neurons, ablate them, and tabulate what happened."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.neurons import first_added
from interp import processes
from interp.data.batches import Batch
from interp.errors import NormscopeError, UnsupportedError
from interp.measures.final_ablation import Ablator
from interp.measures.neuron_weights import UnembeddingSpectrum
from interp.models.lens.model import Activations, Tap
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows

_TOP = 7
#: An effect is an absolute change.
_EFFECTS = {
    "total_effect": ranges.NON_NEGATIVE,
    "frozen_effect": ranges.NON_NEGATIVE,
    "loss_change": ranges.ANY,
    "entropy_effect": ranges.NON_NEGATIVE,
    "frozen_entropy_effect": ranges.NON_NEGATIVE,
    "entropy_change": ranges.ANY,
}


def _rewired(context: Context, width: int) -> dict[int, str]:
    """The last MLP's neurons that a twin's recipe reused or silenced, each with the label of such a twin."""
    last, found = context.model.n_layers - 1, dict[int, str]()
    for label, manifest in context.manifests.items():
        for kind in ("reused_neurons", "silenced_neurons"):
            neurons = (manifest or {}).get(kind, {}).get(str(last), ())
            found = {neuron: label for neuron in neurons if neuron < width} | found
    return found


class Ablations(Probe):
    """The shared pass finds each neuron's mean and spills the final residuals. The ablations need only those."""

    def __init__(self, context: Context, wanted: Sequence[int] | None, controls: int) -> None:
        model, last = context.model, context.model.n_layers - 1
        self.context, self.readout = context, model.readout
        weights = self.readout.norm.centre(model.block(last).mlp_writer.precise().weight)
        if first := first_added(context):
            added, weights = len(weights) - first, weights[:first]  # The rest pair with the original's.
            context.notes.append(f"The {added:,} neurons that its recipe added to the last MLP are left out.")
        self.unembedding, self.all_weights = UnembeddingSpectrum.of(self.readout), weights.cpu().double()
        self.variance = self.unembedding.logit_variance(self.all_weights)
        self.score = (self.all_weights.norm(dim=1) / self.variance).nan_to_num(0)
        self.rewired = _rewired(context, len(weights))
        self.ranking = [x for x in self.score.argsort(descending=True, stable=True).tolist() if x not in self.rewired]
        self.chosen, self.controls = self._choose(wanted, controls, [model.n_layers, *weights.shape])
        self._note_rewired()
        context.provenance["pairs_with"] = f"neurons {self.chosen}"
        self.neurons = self.chosen + self.controls
        self.weights = weights[self.neurons]
        self.total, self.count = torch.zeros(len(self.neurons), dtype=torch.float64), 0
        self.taps = {
            "final": Tap("resid_post", [last]),
            "neurons": Tap("mlp_post", [last], keep=lambda post: post[..., self.neurons]),
        }

    def _choose(self, wanted: Sequence[int] | None, controls: int, shape: list[int]) -> tuple[list[int], list[int]]:
        """The neurons to test and the controls. Both are the baseline's, in every checkpoint of its shape."""
        context, width = self.context, len(self.score)
        if wanted and max(wanted) >= width:
            raise NormscopeError(
                f"{context.label} has neurons 0 to {width - 1} of its own in its last MLP, so no neuron {max(wanted)}."
            )
        if not (wanted or self.ranking):
            raise UnsupportedError("A twin's recipe rewired every neuron of the last MLP. Name some with neurons=.")
        chosen = context.memo.setdefault(f"neurons {shape}", list(wanted or self.ranking[:_TOP]))
        if context.memo.setdefault("baseline", shape) != shape and wanted is None:
            context.notes.append("It is not the baseline's shape, so its own top scorers were ablated.")
        taken, drawn = {*chosen, *self.rewired}, np.random.default_rng(context.seed).permutation(width).tolist()
        others = sorted([neuron for neuron in drawn if neuron not in taken][:controls])
        if self.rewired or context.memo["baseline"] != shape:  # Otherwise the seed alone decides them.
            others = context.choose("controls", lambda: others, shape)
        return chosen, others

    def _note_rewired(self) -> None:
        twins = " and ".join(dict.fromkeys(self.rewired.values()))
        if self.rewired:
            self.context.notes.append(
                f"The recipe of {twins} rewired {len(self.rewired)} neurons of the last MLP. They are left out of the "
                "ranking and the controls in every checkpoint."
            )
        for neuron in filter(self.rewired.__contains__, self.chosen):
            self.context.notes.append(
                f"Neuron {neuron} was rewired by the recipe of {self.rewired[neuron]}, so there it is not the "
                "original's neuron, and its effect is built in."
            )

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        final, neurons = activations["final"][0], activations["neurons"][0]
        self.total += neurons[batch.predicting].cpu().double().sum(0)
        self.count += int(batch.predicting.sum())
        for row, unit in enumerate(batch.units):
            where = batch.predicting[row]
            self.context.spill.put(unit.number, final=final[row, where], neurons=neurons[row, where])
        return {}

    def revisit(self) -> Iterator[Rows]:
        if not (count := sum(processes.gathered([self.count]))):
            return
        mean = (processes.summed(self.total) / count).to(self.weights)
        ablate = Ablator(self.readout, self.weights, len(self.chosen), self.context.norms)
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
                "rank": pd.Series(range(1, len(self.ranking) + 1), self.ranking, "Int64").reindex(range(len(weights))),
                "rewired": np.isin(range(len(weights)), list(self.rewired)),
                "weight_norm": weights.norm(dim=1).numpy(),
                "logit_variance": self.variance.numpy(),
                "null_share": unembedding.null_share(weights).numpy(),
            }
        )
        means = {name: ratio(name, "count", range=limits) for name, limits in _EFFECTS.items()}
        effects = sample.table("ablations", ["neuron"], **means)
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
                role=np.select(
                    [scores["rewired"], scores["neuron"].isin(self.chosen)],
                    ["rewired", "chosen neurons"],
                    "other neurons",
                )
            ),
            "spectrum": pd.DataFrame(spectrum),
        }

    def _by_scale(self, ablated: pd.DataFrame) -> pd.DataFrame:
        """The effects in long form, for the figure. A neuron keeps its place on the axis in every checkpoint."""
        roles = ["chosen"] * len(self.chosen) + ["random"] * len(self.controls)
        labels = [f"{neuron}{' (rewired)' * (neuron in self.rewired)}" for neuron in self.neurons]
        places = self.context.memo.setdefault("places", {})
        order = [places.setdefault(" ".join(key), len(places)) for key in zip(roles, labels, strict=True)]
        parts = [
            ablated[["neuron"]].assign(
                order=order,
                label=labels,
                role=roles,
                scale=scale,
                **{f"effect{end}": ablated[column + end] for end in ("", "_low", "_high")},
            )
            for scale, column in (("live scale", "total_effect"), ("frozen scale", "frozen_effect"))
        ]
        return pd.concat(parts, ignore_index=True)
