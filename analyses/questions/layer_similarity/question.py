"""How `layer_similarity` is measured and presented."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.errors import NormscopeError, UnsupportedError
from interp.layer_plans.plan import Plan
from interp.layer_plans.running import overflowed, states
from interp.layer_plans.steps import steps_of
from interp.models.architecture.description import Architecture
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines
from interp.runner import Context, Options, Probe, Question, Rows

_SMALLEST_BLOCK = 3  # states
_LABELS = {
    "step": "Steps completed",
    "other": "Steps completed",
    "flattened": "flattened",
    "per_token": "per token",
    "value": "Cosine",
    "variance": "Variance, all positions",
    "variance_rest": "Variance, without position 0",
}


class SimilarityOptions(Options):
    plan: Plan | None
    threshold: float


class LayerSimilarity(Question):
    options: SimilarityOptions
    sharded = True

    @property
    def presentation(self) -> Presentation:
        def middle(name: str, label: str, count: str | None) -> Metric:
            return Metric(
                f"middle_{name}",
                f"Middle layers' {label}",
                stats="cosines",
                top=name,
                bottom=count,
                where={"middle": [True]},
                range=ranges.MINUS_ONE_TO_ONE,
            )

        return Presentation(
            name="layer_similarity",
            title="Layer similarity",
            measures="The cosine between the residual stream at two depths: over a whole document as one vector, and "
            "token by token without position 0. The summary is its mean between the states in the middle half of the "
            "depth.",
            reading="A bright block that fades in the per-token map was made by the first token, not by a shared "
            "space.",
            metrics=[middle("flattened", "flattened cosine", None), middle("per_token", "per-token cosine", "rest")],
            headline=["middle_flattened", "middle_per_token"],
            labels=_LABELS,
            views=[
                Heatmap(
                    name="cosines",
                    title="Cosine between two depths (per token: without position 0)",
                    x="step",
                    y="other",
                    value=["flattened", "per_token"],
                    floor=1.0,
                ),
                Lines(
                    name="variance",
                    title="Variance of the residual",
                    x="step",
                    y=["variance", "variance_rest"],
                    hover=["layers"],
                    log=["variance", "variance_rest"],
                    same_scale=True,
                    metrics=["middle_flattened"],
                ),
            ],
            published="With the flattened cosine, Sun et al. find beginning, middle and end blocks in every Pythia "
            "model from 14M to 12B parameters, always with one end layer.",
        )

    def check(self, architecture: Architecture) -> None:
        try:
            steps_of(self.options.plan or Plan([0]), architecture.n_layers)
        except NormscopeError as error:
            raise UnsupportedError(str(error)) from None

    def probe(self, context: Context) -> Probe:
        return _Similarity(self.options.plan or Plan(range(context.model.n_layers)), self.options.threshold, context)


def _cosines(gram: Float[Tensor, "*batch state state"]) -> Float[Tensor, "*batch state state"]:
    lengths = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    return gram / (lengths[..., None] * lengths[..., None, :])


def _longest_block(cosines: Float[np.ndarray, "state state"], threshold: float) -> range:
    """The earliest of the longest. It is empty if no run is long enough."""
    runs = [range(a, b) for a in range(len(cosines)) for b in range(a + _SMALLEST_BLOCK, len(cosines) + 1)]
    return max((run for run in runs if (cosines[np.ix_(run, run)] >= threshold).all()), key=len, default=range(0))


class _Similarity(Probe):
    def __init__(self, plan: Plan, threshold: float, context: Context) -> None:
        self.plan, self.threshold, self.context, self.runner = plan, threshold, context, context.model.runner
        self.steps = range(len(plan) + 1)
        first = min(-(-len(plan) // 4), len(plan) - 1)
        self.middle = range(first, max(3 * len(plan) // 4, first + 1) + 1)

    def _document(self, x: Float[Tensor, "position state d_model"]) -> tuple[Tensor, ...]:
        lost = overflowed(self.context.model, x).any(0).cummax(0).values
        x = x.cpu().double().masked_fill(lost.cpu()[:, None], torch.nan)
        grams = x @ x.mT
        rest = x[1:].var((0, 2), correction=0) if len(x) > 1 else x.new_zeros(len(self.steps))
        return _cosines(grams.sum(0)), _cosines(grams[1:]).sum(0), x.var((0, 2), correction=0), rest

    def _observe(self, batch: Batch) -> Rows:
        residual, attention = self.runner.embed(batch.tokens, batch.real, token_type_ids=batch.token_types)
        stack = torch.stack([residual, *states(self.context.model, self.plan, residual, attention)], 2)
        documents = [self._document(row[:length]) for row, length in zip(stack, batch.lengths.tolist(), strict=True)]
        flattened, per_token, variance, rest = map(torch.stack, zip(*documents, strict=True))
        later = (batch.lengths - 1)[:, None]
        columns = {"flattened": flattened, "per_token": per_token, "rest": later[..., None]}
        cosines = batch.frame({"step": self.steps, "other": self.steps}, columns).query("step <= other")
        middle = cosines[["step", "other"]].isin(self.middle).all(axis=1) & (cosines["step"] < cosines["other"])
        columns = {"variance": variance, "variance_rest": rest, "has_rest": later > 0}
        return {"cosines": cosines.assign(middle=middle), "variance": batch.frame({"step": self.steps}, columns)}

    def revisit(self) -> Iterator[Rows]:
        return map(self._observe, self.context.batches())

    def _blocks(self, cosines: pd.DataFrame) -> pd.DataFrame:
        flattened, per_token = (
            cosines.pivot(index="step", columns="other", values=name).to_numpy(float)
            for name in ("flattened", "per_token")
        )
        block = _longest_block(flattened, self.threshold)
        inside = np.ix_(block, block)
        left = [block[k] for k in _longest_block(per_token[inside], self.threshold)]
        means = [x[inside][np.triu_indices(len(block), 1)].mean() if block else np.nan for x in (flattened, per_token)]
        if not block:
            verdict, note = (
                "no block",
                f"No {_SMALLEST_BLOCK} states in a row reach a flattened cosine of {self.threshold}.",
            )
        elif np.isnan(means[1]):
            verdict, note = "unknown", "No document has a second token, so there is no per-token cosine."
        else:
            verdict = "survives" if len(left) == len(block) else "shrinks" if left else "disappears"
            extent = f" to states {left[0]} to {left[-1]}" if verdict == "shrinks" else ""
            note = (
                f"States {block[0]} to {block[-1]} form a block of flattened cosines of at least {self.threshold}. Per "
                f"token, without position 0, it {verdict}{extent}: "
                f"its mean cosine goes from {means[0]:.2f} to {means[1]:.2f}."
            )
        self.context.notes.append(note)
        ends = [run[k] if run else None for run in (block, left) for k in (0, -1)]
        table = pd.DataFrame([ends], columns=["first", "last", "per_token_first", "per_token_last"], dtype="Int64")
        return table.assign(flattened=means[0], per_token=means[1], verdict=verdict)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        half = sample.table(
            "cosines",
            ["step", "other"],
            flattened=ratio("flattened", range=ranges.MINUS_ONE_TO_ONE),
            per_token=ratio("per_token", "rest", range=ranges.MINUS_ONE_TO_ONE),
        )
        mirrored = half[half["step"] < half["other"]].rename(columns={"step": "other", "other": "step"})
        cosines = pd.concat([half, mirrored]).sort_values(["step", "other"], ignore_index=True)
        variance = sample.table(
            "variance",
            ["step"],
            variance=ratio("variance", range=ranges.NON_NEGATIVE),
            variance_rest=ratio("variance_rest", "has_rest", range=ranges.NON_NEGATIVE),
        )
        variance.insert(1, "layers", ["embedding", *map(str, self.plan)])
        if len(lost := variance["step"][variance["variance"].isna()]):
            self.context.notes.append(f"The plan overflows at step {lost.min()}, so later states have no figures.")
        return {"cosines": cosines, "variance": variance, "blocks": self._blocks(cosines)}
