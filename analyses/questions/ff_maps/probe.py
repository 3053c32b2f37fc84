"""One checkpoint's pass: each layer's parts become a few numbers for each document, and are dropped."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.questions.ff_maps import scopes
from analyses.questions.ff_maps.amplification import Amplification, TokenPairs
from analyses.questions.ff_maps.kept_maps import KeptMaps
from interp import processes
from interp.data.words import Entry
from interp.errors import NormscopeError
from interp.measures.activation_slopes import activation_of
from interp.measures.distributions import PerToken
from interp.measures.ranks import dot, standard_ranks
from interp.measures.source_tokens import Parts, SourceSplit, SourceSplitter, is_uniform, length, ordinary_dimensions
from interp.models.lens.block_activations import block_activations
from interp.models.placement import rounding
from interp.progress import progress_bar
from interp.results import ranges
from interp.results.groupwise import keeping_nan
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows

Records = Iterator[dict[str, Any]]

_TRIMMED = "FF without outliers"


def _over(top: PerToken, bottom: PerToken) -> PerToken:
    """A ratio in float64, with 0 / 0 as 0: a sublayer whose weights are zeroed has not overflowed."""
    return (top / bottom.masked_fill(top == 0, 1)).cpu().double()


def _in_order(table: pd.DataFrame, column: str, order: Sequence[str]) -> pd.DataFrame:
    places = table[column].map({name: index for index, name in enumerate(order)})
    return table.iloc[np.lexsort((places, table["layer"]))].reset_index(drop=True)


class Maps(Probe):
    def __init__(
        self,
        context: Context,
        layers: Sequence[int],
        through_ff: bool,
        keep: int | None,
        categories: Mapping[str, Sequence[Entry]],
        full_matrix: bool,
    ) -> None:
        self.context, self.model, self.layers = context, context.model, layers
        architecture = self.model.architecture
        self.scopes = scopes.scopes_of(architecture, through_ff)
        self.steps = scopes.scope_steps(architecture, through_ff)
        self.kept = KeptMaps(context, keep, layers, list(self.scopes))
        self.triangle = architecture.causal and not full_matrix
        # In a causal model position 0 can be forty times as long as the rest, so cancellation's means leave it out.
        self.skipped = int(architecture.causal)
        self.pairs = Amplification(context, layers, categories) if scopes.FF in self.steps else None
        self.activation = activation_of(architecture) if self.pairs else None
        self.model.block(layers[0])  # Refuses a model whose weights cannot be read, before any pass.
        if architecture.parallel and through_ff:
            context.notes.append(scopes.PARALLEL)
        if architecture.normed_outputs:
            context.notes.append(scopes.NORMED_OUTPUTS)
        distilled = (twin := self.model.origin.twin) and not twin.get("control") and "auxiliary" not in twin["recipe"]
        if not architecture.post_norm and (distilled or all(map(is_uniform, self.model.norms.values()))):
            context.notes.append(scopes.FOLDED)

    def revisit(self) -> Iterator[Rows]:
        for batch in self.context.batches():
            rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
            documents = {unit.number: TokenPairs(unit, self.pairs) for unit in batch.units} if self.pairs else {}
            outputs: dict[int, list[Tensor]] = defaultdict(list)  # Σ |FF output| over a document's tokens, by layer.
            found = block_activations(self.model, batch, self.layers)
            for layer, by_row in progress_bar(None, found, total=len(self.layers), unit=" layers", delay=10):
                splitter = SourceSplitter(
                    self.model, layer, self.activation, sum(len(unit.tokens) for unit in batch.units)
                )
                for unit, seen in zip(batch.units, by_row, strict=True):
                    parts = splitter(seen)
                    records = {"sums": self._sums(layer, parts), "changes": self._changes(parts)}
                    records |= {"mixing": self._mixing(parts), "biases": self._biases(parts)}
                    if self.pairs:
                        records["amplification"] = documents[unit.number].add(parts.maps["normed"], parts.maps["ff"])
                        records["cancellation"] = self._cancellation(parts)
                        outputs[unit.number].append(parts.splits["ff"].true[self.skipped :].cpu().double().abs().sum(0))
                    for name, made in records.items():
                        rows[name] += [{"unit": unit.number, "layer": layer} | record for record in made]
                    self.kept.add(unit, layer, {scope: parts.maps[stage] for scope, stage in self.scopes.items()})
                del splitter  # Its copies of the weights go before the next block runs.
            if self.pairs:
                for unit in batch.units:
                    self.pairs.store(unit, documents[unit.number])
                    self.context.spill.put(self._outputs_key(unit.number), sums=torch.stack(outputs[unit.number]))
            yield {name: pd.DataFrame(records) for name, records in rows.items()}
        if self.context.sharded:
            self.kept.join()

    def _outputs_key(self, unit: int) -> tuple[str, int, str]:
        return self.context.label, unit, "FF outputs"

    def _summed_outputs(self, sample: UnitStatistics) -> Float[np.ndarray, "layer d_model"]:
        total, spill = np.zeros((len(self.layers), self.model.d_model)), self.context.spill
        for key in map(self._outputs_key, sample.hashes.index):
            if key in spill:  # Other processes hold the rest.
                total += spill.get(key, torch.device("cpu"))["sums"].numpy()
        return np.sum(processes.gathered([total]), 0) if self.context.sharded else total

    def _splits(self, parts: Parts) -> dict[str, SourceSplit]:
        return {scope: parts.splits[stage] for scope, stage in self.scopes.items() if stage in parts.splits}

    def _sums(self, layer: int, parts: Parts) -> Records:
        for scope, split in (self._splits(parts) | {"output": parts.output}).items():
            residual = _over(length(split.own + split.context + split.bias - split.true), length(split.true))
            if (largest := residual.max().item()) > max(1e-3, 16 * rounding(split.true.dtype, self.model.device)):
                hooks = [name for name in self.model.hooked if name.startswith(f"blocks.{layer}.")]
                cause = f"your hook on {', '.join(hooks)}" if hooks else "rounding, or a module that was replaced,"
                raise NormscopeError(
                    f"{self.context.label}: in layer {layer} the parts miss the true {scope} by {largest:.1%}, so "
                    f"{cause} changes it in a way that belongs to no source token. Leave the layer out with layers=, "
                    "or make the edit in the weights, in attn.hook_v or in hook_resid_pre."
                )
            yield {"scope": scope, "residual": residual.sum().item(), "largest": largest, "count": len(residual)}

    def _biases(self, parts: Parts) -> Records:
        # An MLP that is not split stands in the output's bias part, whose size then means nothing.
        for scope, split in (self._splits(parts) | ({"output": parts.output} if self.pairs else {})).items():
            bias, tokens = length(split.bias), length(split.own + split.context)
            yield {"scope": scope, "share": _over(bias, bias + tokens).sum().item(), "count": len(bias)}

    def _changes(self, parts: Parts) -> Records:
        size = len(parts.output.own)
        entries = np.tri(size, dtype=bool) if self.triangle else np.ones((size, size), bool)
        ranks = cache(lambda stage: standard_ranks(parts.maps[stage].cpu().numpy()[entries]))
        steps = {step: (self.scopes[before], self.scopes[after]) for step, (before, after) in self.steps.items()}
        for step, stages in (steps | ({_TRIMMED: ("normed_trimmed", "ff_trimmed")} if self.pairs else {})).items():
            before, after = map(ranks, stages)
            if before is None or after is None:  # A map whose entries are all equal has no order to change.
                yield {"step": step, "change": 0.0, "count": 0}
            else:
                yield {"step": step, "change": float(np.clip(1 - dot(before, after), 0, 2)), "count": 1}

    def _mixing(self, parts: Parts) -> Records:
        for scope, stage in self.scopes.items():
            if stage in parts.splits:
                own, context = length(parts.splits[stage].own), length(parts.splits[stage].context)
            else:
                own = parts.maps[stage].diagonal()
                context = parts.maps[stage].sum(1) - own
            ratios = _over(context, context + own).numpy()
            yield {"scope": scope, "ratio": ratios.sum(), "min": ratios.min(), "max": ratios.max(), "count": len(own)}

    def _cancellation(self, parts: Parts) -> Records:
        stages = ("ff", "residual" if not self.model.architecture.post_norm else "normed")
        ff, skip = (parts.splits[stage].true[self.skipped :].cpu().double() for stage in stages)
        yield {"ff": length(ff).sum().item(), "skip": length(skip).sum().item(), "count": len(ff)}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        by_scope = ["layer", "scope"]
        every = sample.table("changes", ["layer", "step"], change=ratio("change", "count", range=ranges.Range(0, 2)))
        ends = pd.DataFrame([(step, *pair) for step, pair in self.steps.items()], columns=["step", "before", "after"])
        mixing = sample.table("mixing", by_scope, mixing_ratio=ratio("ratio", "count", 100, range=ranges.ZERO_TO_ONE))
        extremes = 100 * sample["mixing"].groupby(by_scope).agg({"min": "min", "max": "max"})
        biases = sample.table("biases", by_scope, bias_share=ratio("share", "count", 100, range=ranges.ZERO_TO_ONE))
        largest = keeping_nan(sample["sums"].groupby(by_scope)["largest"], "max").rename("largest_residual")
        whole = len(sample.hashes) == len(self.context.units)  # A level of by= would only repeat the kept maps.
        tables = (self.kept.tables() if whole else {}) | {
            "changes": _in_order(every.merge(ends), "step", list(self.steps)),
            "mixing": _in_order(mixing.join(extremes, on=by_scope), "scope", scopes.ALL),
            "sums": _in_order(largest.reset_index().merge(biases, how="left"), "scope", [*scopes.ALL, "output"]),
        }
        if not self.pairs:
            return tables
        gains = sample.table("amplification", ["layer", "category"], amplification=ratio("gain", "count"))
        counts = sample["amplification"].groupby(["layer", "category"])["count"].sum().astype(int).rename("pairs")
        gains = gains.join(counts, on=["layer", "category"])
        if absent := [name for name in self.pairs.own if not gains["pairs"][gains["category"] == name].any()]:
            self.context.notes.append(f"No pair in the text belongs to {', '.join(map(repr, absent))}.")
        if len(gains := gains[gains["pairs"] > 0]):
            tables["amplification"] = _in_order(gains, "category", self.pairs.kinds)
        return tables | self.pairs.tables(set(sample.hashes.index)) | self._cancellation_tables(sample, every)

    def _cancellation_tables(self, sample: UnitStatistics, changes: pd.DataFrame) -> dict[str, pd.DataFrame]:
        if not (count := sample["cancellation"]["count"].sum() / len(self.layers)):
            return {}
        dimensions = []
        for layer, outputs in zip(self.layers, self._summed_outputs(sample), strict=True):
            norm = self.model.norms[self.model.architecture.norms_around_mlp(layer)[1]]
            columns = {
                "dimension": range(self.model.d_model),
                "ff_output": outputs / count,
                "gain": norm.gain.cpu().double().numpy(),
                "dropped": (ordinary_dimensions(norm) == 0).cpu().numpy(),
            }
            dimensions.append(pd.DataFrame({"layer": layer} | columns))
        lengths = {
            "ff_norm": ratio("ff", "count", range=ranges.NON_NEGATIVE),
            "skip_norm": ratio("skip", "count", range=ranges.NON_NEGATIVE),
        }
        table = sample.table(
            "cancellation", ["layer"], **lengths, ff_to_skip=ratio("ff", "skip", range=ranges.NON_NEGATIVE)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            table["gain_correlation"] = [
                rows["ff_output"].corr(rows["gain"], min_periods=len(rows)) for rows in dimensions
            ]
        for step, name in ((scopes.FF, "change"), (_TRIMMED, "change_without_outliers")):
            rows = changes[changes["step"] == step].drop(columns="step")
            table = table.merge(rows.rename(columns={f"change{end}": name + end for end in ("", "_low", "_high")}))
        uniform = [not rows["dropped"].any() for rows in dimensions]
        table.loc[uniform, table.columns.str.contains("gain|outliers")] = np.nan
        return {"cancellation": table, "dimensions": pd.concat(dimensions, ignore_index=True)}
