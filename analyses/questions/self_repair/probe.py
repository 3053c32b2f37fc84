"""The passes of `self_repair`: on pairs one for each head, and on text a first one that finds each head's tokens."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby, product
from typing import Any, Self

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from analyses.graph_question import GraphProbe
from analyses.intervention import Intervention, array
from interp import processes
from interp.circuits.by_head import head_outputs
from interp.circuits.runs import GraphRuns
from interp.circuits.self_repair import STAGES, at_clean_scale, repair_stages
from interp.components import Head
from interp.errors import NormscopeError
from interp.patching.metrics import Final
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Rows

REPAIRS = ("self_repair", *STAGES[1:])
ByRead = Float[Tensor, "row read"]
Counted = Bool[Tensor, "row read"]
#: The metric in some pairs' runs, in the places that are wanted.
MetricAt = Callable[[Final, Int[Tensor, " row"], Counted], ByRead]


class RepairOptions(Intervention):
    heads: list[Head] | None
    top_share: float
    on_logit: bool  # Whether the metric is the true next token's logit, as it is by default on text.
    reads_text_by_default = True

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        if given["heads"] == []:
            raise NormscopeError("heads is empty. Give at least one.")
        on_logit = given["pairs"] is None and given["metric"] is None
        return super().of(given | {"on_logit": on_logit, "heads": given["heads"] and sorted(set(given["heads"]))})

    @property
    def unit(self) -> str:
        return "logits" if self.on_logit else super().unit


class PairProbe(GraphProbe[RepairOptions]):
    """A pair has one place at which the metric is read, and it always counts."""

    @cached_property
    def layers(self) -> dict[int, list[int]]:
        """The heads to replace, by layer."""
        heads = sorted(self.options.heads or product(range(self.graph.n_layers), range(self.graph.n_heads)))
        return {layer: [head for _, head in own] for layer, own in groupby(heads, lambda head: head[0])}

    def measure(self, runs: GraphRuns) -> MetricAt:
        score = self.score(runs)
        return lambda final, pair, _: score(final, pair)[:, None]

    def wanted(self, runs: GraphRuns, layer: int) -> Bool[Tensor, "head pair read"]:
        return runs.everyone.new_ones(len(self.layers[layer]), len(runs.pairs), 1, dtype=torch.bool)

    def _repairs(self, runs: GraphRuns, measure: MetricAt, layer: int) -> Iterator[pd.DataFrame]:
        wanted, units = self.wanted(runs, layer), [pair.number for pair in runs.pairs]
        index, pair = wanted.any(-1).nonzero().T
        head, unpatched = (
            pair.new_tensor(self.layers[layer])[index],
            measure(runs.clean.final, runs.everyone, wanted.any(0)),
        )
        for rows, finals in repair_stages(runs, layer, pair, head):
            counted = wanted[index[rows], pair[rows]]
            stages = torch.stack([unpatched[pair[rows]], *(measure(final, pair[rows], counted) for final in finals)])
            parts = dict(zip(STAGES, array(stages.diff(dim=0).masked_fill(~counted, 0)), strict=True))
            direct = parts["direct_effect"]
            parts["total_effect"] = sum(parts.values())
            parts["self_repair"] = parts["total_effect"] - direct
            parts |= {f"against_{name}": -direct * parts[name] for name in REPAIRS} | {"direct_squared": direct**2}
            place = {"unit": [units[row] for row in pair[rows].tolist()], "layer": layer, "head": head[rows].tolist()}
            sums = {name: values.sum(1) for name, values in parts.items()}
            yield pd.DataFrame(place | sums | {"count": array(counted.sum(1))})

    def _rows(self, runs: GraphRuns) -> Rows:
        measure = self.measure(runs)
        frames = [frame for layer in self.layers for frame in self._repairs(runs, measure, layer)]
        return {"heads": pd.concat(frames)} if frames else {}

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.groups, self._rows))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        means = {name: ratio(name, "count") for name in ("total_effect", "direct_effect", *REPAIRS)}
        share = ratio("against_self_repair", "direct_squared", 100)
        heads = sample.table("heads", ["layer", "head"], **means, repaired=share)
        shares = [
            sample.table("heads", ["layer"], repaired=ratio(f"against_{name}", "direct_squared", 100)).assign(part=name)
            for name in STAGES[1:]
        ]
        return {"heads": heads, "layers": pd.concat(shares, ignore_index=True)}


class TextProbe(PairProbe):
    """A document has a place for each token, and a head counts only where its direct effect is among its largest."""

    def _targets(self, runs: GraphRuns) -> Int[Tensor, "pair read"]:
        """Each column's true next token, or -1 where nothing is predicted."""
        return runs.score("loss", runs.clean.final).following[..., 0]

    def measure(self, runs: GraphRuns) -> MetricAt:
        return self._logit(runs) if self.options.on_logit else self._divergence(runs)

    def _logit(self, runs: GraphRuns) -> MetricAt:
        unembed, targets = self.model.unembed, self._targets(runs).clamp(min=0)
        mean = None if unembed.cap else self._mean_logit

        def logit(final: Final, pair: Tensor, _: Counted) -> ByRead:
            return unembed.at(final, targets[pair]) - (0 if mean is None else final @ mean)

        return logit

    @cached_property
    def _mean_logit(self) -> Float[Tensor, " d_model"]:
        """The direction that raises every logit alike, which changes no prediction."""
        weight = self.model.unembed.weight
        return weight.mean(1, dtype=torch.promote_types(weight.dtype, torch.float32))

    def _divergence(self, runs: GraphRuns) -> MetricAt:
        unembed, targets = self.model.unembed, self._targets(runs)

        def divergence(final: Final, pair: Tensor, wanted: Counted) -> ByRead:
            values = final.new_zeros(wanted.shape)
            for row, read in (places.T for places in wanted.nonzero().split(128)):
                log_q = unembed(final[row, read]).log_softmax(-1)
                if self.options.metric == "kl":
                    log_p = unembed(runs.clean.final[pair[row], read]).log_softmax(-1)
                    values[row, read] = (log_p.exp() * (log_p - log_q)).sum(-1)
                else:
                    values[row, read] = -log_q.gather(1, targets[pair[row], read, None])[:, 0]
            return values

        return divergence

    def _direct_effects(self, runs: GraphRuns, layer: int) -> Float[Tensor, "head pair read"]:
        """What each head adds to the true next token's logit in the clean run, or -inf where nothing is predicted."""
        logit, normed, predicts = self._logit(runs), at_clean_scale(runs), self._targets(runs) >= 0
        outputs = head_outputs(runs.blocks[layer], runs.clean.sites["z", layer])[self.layers[layer]]
        without = torch.stack([logit(normed(-own, runs.everyone), runs.everyone, predicts) for own in outputs])
        return (logit(runs.clean.final, runs.everyone, predicts) - without).masked_fill(~predicts, -torch.inf)

    def wanted(self, runs: GraphRuns, layer: int) -> Bool[Tensor, "head pair read"]:
        effects = self._direct_effects(runs, layer)
        least = self.least[layer].to(effects)[:, None, None]
        # Tokens that tie but for rounding all count, and so does one that overflowed, so that the result shows it.
        return ~(effects < least - 1e3 * torch.finfo(effects.dtype).eps * least.abs())

    def revisit(self) -> Iterable[Rows]:
        most = math.ceil(self.options.top_share * sum(len(unit.tokens) for unit in self.context.units))
        largest = {layer: torch.zeros(len(heads), 0, dtype=torch.float64) for layer, heads in self.layers.items()}
        predictions = 0
        for runs in self.groups("direct effects"):
            predictions += int((self._targets(runs) >= 0).sum())
            for layer, so_far in largest.items():
                seen = torch.cat([so_far, self._direct_effects(runs, layer).flatten(1).cpu().double()], 1)
                largest[layer] = seen.topk(min(most, seen.shape[1])).values
        shares = processes.gathered([(predictions, largest)])
        if not (count := math.ceil(self.options.top_share * sum(share[0] for share in shares))):
            return ()
        self.context.provenance["tokens_for_each_head"] = count
        self.least = {n: torch.cat([own[n] for _, own in shares], 1).topk(count).values[:, -1] for n in largest}
        return super().revisit()
