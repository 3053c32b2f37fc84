"""How `layer_order` is measured and presented."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from analyses.neurons import first_prediction_notes
from interp.data.batches import Batch
from interp.layer_plans.running import finals, log_probs, masking_notes, require_head, scored_tokens, spans
from interp.models.architecture.changed_norms import NormRecord
from interp.models.architecture.description import Architecture
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model
from interp.models.lens.norm_hooks import changing_norms, refuse_hooks_inside_norms
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.runner import Context, Probe, Question, Rows
from interp.runner.plan_sweep import UNMODIFIED, Sweep, SweepOptions, sweep_views, with_plans
from interp.runner.provenance import some

#: In the summary, a document's loss or KL counts as at most this many nats a token. A uniform guess costs about 11.
_CAP = 100
_SCORES = {
    "loss": ranges.NON_NEGATIVE,
    "loss_increase": ranges.ANY,
    "kl": ranges.NON_NEGATIVE,
    "agreement": ranges.PROPORTION,
}


class LayerOrder(Question):
    options: SweepOptions
    sharded = True

    def __init__(self, options: SweepOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.sweep = Sweep.of(options, by_default=True)

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | self.sweep.saved_options

    @property
    def presentation(self) -> Presentation:
        metrics = [
            Metric(
                "loss",
                "Unmodified loss",
                stats="plans",
                top="loss",
                bottom="count",
                where={"case": [0]},
                unit="nats",
                range=ranges.NON_NEGATIVE,
            )
        ]
        for column, title, unit in (
            ("loss_increase", "Loss increase", "nats"),
            ("kl", "KL from the unmodified model", "nats"),
            ("agreement", "Top-1 agreement", ""),
        ):
            metrics += [
                Metric(
                    f"{g.name}_{column}",
                    f"{title}, {g.label}",
                    stats="plans",
                    top=column,
                    bottom="count",
                    where=g.where,
                    unit=unit,
                    range=_SCORES[column],
                )
                for g in self.sweep.groups
            ]
        changed = {"variant": [*self.sweep.variants, "custom"]}
        metrics.append(
            Metric(
                "overflow",
                "Predictions that overflowed, over all plans",
                stats="uncapped",
                top="overflows",
                bottom="count",
                where=changed,
                scale=100,
                unit="%",
                range=ranges.PROPORTION,
            )
        )
        scores = {
            "agreement": "Top-1 agreement with unmodified",
            "loss": "Loss (nats per token)",
            "kl": "KL from unmodified (nats)",
        }
        return Presentation(
            name="layer_order",
            title="Layer order",
            measures="What the model predicts when its middle layers are skipped, repeated, reordered or run in "
            "parallel, against what it predicts unmodified. A variant's figure is its mean over the start layers.",
            reading="The later a line falls as more layers are affected, the less the model depends on their order.",
            metrics=metrics,
            headline=[f"{name}_agreement" for name in ("skip", "reverse", "parallel") if name in self.sweep.variants],
            components=[
                Metric(
                    "agreement",
                    "Plans' top-1 agreement",
                    stats="plans",
                    top="agreement",
                    bottom="count",
                    by=["change"],
                    where=changed,
                    range=ranges.PROPORTION,
                )
            ],
            views=sweep_views(scores, log=["loss", "kl"]),
            published="On benchmarks with Llama 2 and BERT-large, Sun et al. find that repeating one middle layer does "
            "the most harm, then skipping, and that looped parallel layers do the least.",
        )

    def check(self, architecture: Architecture) -> None:
        self.sweep.check(architecture.n_layers)

    def probe(self, context: Context) -> Probe:
        context.notes += first_prediction_notes(context)
        return _Order(self.sweep, context)


class Reference:
    """The unmodified model's predictions, in the form that scores each plan with one pass over its own."""

    def __init__(
        self, model: Model, residual: Float[Tensor, "token d_model"], targets: Int[Tensor, " token"], record: NormRecord
    ) -> None:
        self.model, self.targets, self.record = model, targets, record
        log_p = self._log_probs(residual)
        self.p, self.top = log_p.exp(), log_p.argmax(-1)
        self.loss, self.entropy = self._losses(log_p)

    def _log_probs(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        with changing_norms(self.model, self.record, names=self.model.norms.keys() & {"ln_final"}):
            return log_probs(self.model, residual)

    def _losses(self, log_q: Float[Tensor, "token vocab"]) -> tuple[Float[Tensor, " token"], Float[Tensor, " token"]]:
        """The cross-entropy with the text, and with the unmodified model."""
        return -log_q.gather(1, self.targets[:, None])[:, 0], -torch.linalg.vecdot(self.p, log_q)

    def scores(self, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token score"]:
        """`_SCORES` for a plan's last residual, and then whether it overflowed. If it did, the scores are zero."""
        log_q = self._log_probs(residual)
        loss, cross_entropy = self._losses(log_q)
        agreement = (log_q.argmax(-1) == self.top).to(loss)
        scores = torch.stack([loss, loss - self.loss, (cross_entropy - self.entropy).clamp(min=0), agreement], 1)
        overflowed = ~scores.isfinite().all(1, keepdim=True)
        return torch.cat([scores.masked_fill(overflowed, 0), overflowed], 1)


def _capped(rows: pd.DataFrame) -> pd.DataFrame:
    """Each document's scores as the summary takes them, so that no one plan or document can rule a mean."""
    most, lost = _CAP * rows["count"], rows["overflows"] > 0
    capped = {name: rows[name].clip(upper=most).mask(lost, most) for name in ("loss", "loss_increase", "kl")}
    return rows.assign(**capped).drop(columns="overflows")


class _Order(Probe):
    def __init__(self, sweep: Sweep, context: Context) -> None:
        model = context.model
        require_head(model)
        self.sweep, self.context, self.model, self.runner = sweep, context, model, model.runner
        self.cases = sweep.cases(model.n_layers)
        if sweep.variants:
            context.provenance["pairs_with"] = f"plans of {model.n_layers} layers"
        refuse_hooks_inside_norms(model, context.norms)
        context.notes += masking_notes(model)

    def _sweep(self, batch: Batch) -> Rows:
        tokens, where, targets = scored_tokens(self.model, batch, self.context.seed)
        if not len(targets):
            return {}
        runner, plans, chunks = self.runner, list(self.cases["plan"]), spans(self.model, len(targets))
        embedded = runner.embed(tokens, batch.real, token_type_ids=batch.token_types)
        references: list[Reference] = []
        totals, early = {}, []
        for plan, residual in finals(self.model, plans, *embedded, self.context.norms):
            early.append((plan, residual[where]))
            if plan == plans[0]:
                own, norms = early[-1][1], self.context.norms
                references = [Reference(self.model, own[at], targets[at], NormRecord(norms)) for at in chunks]
            while references and early:  # Plans that stop short of the unmodified one come before it, and wait.
                plan, read = early.pop()
                scores = [ref.scores(read[at]) for at, ref in zip(chunks, references, strict=True)]
                totals[plan] = batch.sum_rows(torch.cat(scores), where)
        found = torch.stack([totals[plan] for plan in plans], 1)
        columns = dict(zip([*_SCORES, "overflows"], found.unbind(-1), strict=True))
        frame = batch.frame({"case": self.cases["case"]}, columns | {"count": where.sum(1, True)}, where.any(1))
        frame = frame.merge(self.cases[["case", "variant", "group", "change"]])
        return {"plans": _capped(frame), "uncapped": frame}

    def revisit(self) -> Iterator[Rows]:
        products = FastProducts()

        def sweep(finished: Collection[int]) -> Iterator[tuple[list[int], Rows]]:
            for batch in self.context.batches(f"{len(set(self.cases['plan']))} plans"):
                if units := [unit for unit in batch.units if unit.number not in finished]:
                    with products:
                        rows = self._sweep(Batch.of(units, self.model.device))
                    yield [unit.number for unit in units], rows

        return (rows for _, rows in self.context.resumed(sweep))

    def _scores(self, sample: UnitStatistics, by: str) -> pd.DataFrame:
        """The true scores, with no cap. Where a prediction overflowed there is no loss or KL, and it disagrees."""
        scores = {name: ratio(name, "count", range=limits) for name, limits in _SCORES.items()}
        overflows = sample.restrict(sample["uncapped"]).groupby(by)["overflows"].sum().astype(int)
        table = sample.table("uncapped", [by], **scores).join(overflows, on=by)
        table.loc[table["overflows"] > 0, table.columns.str.startswith(("loss", "kl"))] = math.nan
        return table

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        table, changes = with_plans(self.cases, self._scores(sample, "case"), "loss"), self._scores(sample, "change")
        rows = sample.restrict(sample["uncapped"])
        if len(lost := rows[rows["overflows"] > 0]):
            self.context.notes.append(
                f"{lost['overflows'].sum():,.0f} of {rows['count'].sum():,.0f} predictions overflowed, under "
                f"{_named(lost)}. They count as disagreeing, and their documents as {_CAP} nats a token in the summary."
            )
        if len(huge := rows[rows[["loss", "kl"]].max(axis=1) > _CAP * rows["count"]]):
            self.context.notes.append(
                f"Some documents lose more than {_CAP} nats a token under {_named(huge)}. The summary counts them as "
                f"{_CAP}, so its losses and KLs are lower bounds. The table of variants has the true figures."
            )
        variants = table[table["variant"] != UNMODIFIED].reset_index(drop=True)
        return {"variants": variants} | self.sweep.figure_tables(self.cases, changes)


def _named(rows: pd.DataFrame) -> str:
    return some([f"({change})" for change in rows.sort_values("case")["change"].unique()], 5)
