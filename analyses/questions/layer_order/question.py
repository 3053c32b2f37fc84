"""How `layer_order` is measured and presented."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.layer_plans.running import finals, log_probs, masking_notes, require_head, scored_tokens, spans
from interp.models.architecture.description import Architecture
from interp.models.architecture.kernels import FastProducts
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.runner import Context, Probe, Question, Rows
from interp.runner.plan_sweep import UNMODIFIED, Sweep, SweepOptions, case_table, views
from interp.runner.provenance import some

_EXPLODED = 100  # nats a token. A uniform guess over GPT-2's vocabulary costs 10.8.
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
            views=views(scores, log=["loss", "kl"]),
            published="On benchmarks with Llama 2 and BERT-large, Sun et al. find that repeating one middle layer does "
            "the most harm, then skipping, and that looped parallel layers do the least.",
        )

    def check(self, architecture: Architecture) -> None:
        self.sweep.check(architecture.n_layers)

    def probe(self, context: Context) -> Probe:
        return _Order(self.sweep, context)


class Reference:
    """The unmodified model's predictions, in the form that scores each plan with one pass over its own."""

    def __init__(self, log_p: Float[Tensor, "token vocab"], targets: Int[Tensor, " token"]) -> None:
        self.p, self.top, self.targets = log_p.exp(), log_p.argmax(-1), targets
        self.loss, self.entropy = self._losses(log_p)

    def _losses(self, log_q: Float[Tensor, "token vocab"]) -> tuple[Float[Tensor, " token"], Float[Tensor, " token"]]:
        """The cross-entropy with the text, and with the unmodified model."""
        return -log_q.gather(1, self.targets[:, None])[:, 0], -torch.linalg.vecdot(self.p, log_q)

    def scores(self, log_q: Float[Tensor, "token vocab"]) -> Float[Tensor, "token score"]:
        loss, cross_entropy = self._losses(log_q)
        increase = loss - self.loss
        agreement = (log_q.argmax(-1) == self.top).to(loss).where(increase.isfinite(), torch.nan)
        return torch.stack([loss, increase, (cross_entropy - self.entropy).clamp(min=0), agreement], 1)


class _Order(Probe):
    def __init__(self, sweep: Sweep, context: Context) -> None:
        model = context.model
        require_head(model)
        self.sweep, self.context, self.model, self.runner = sweep, context, model, model.runner
        self.cases = sweep.cases(model.n_layers)
        if sweep.variants:
            context.provenance["pairs_with"] = f"plans of {model.n_layers} layers"
        context.notes += masking_notes(model)

    def _sweep(self, batch: Batch) -> Rows:
        tokens, where, targets = scored_tokens(self.model, batch, self.context.seed)
        if not len(targets):
            return {}
        runner, plans, chunks = self.runner, list(self.cases["plan"]), spans(self.model, len(targets))
        embedded = runner.embed(tokens, batch.real, token_type_ids=batch.token_types)
        references: list[Reference] = []
        totals, early = {}, []
        for plan, residual in finals(self.model, plans, *embedded):
            early.append((plan, residual[where]))
            if plan == plans[0]:
                references = [Reference(log_probs(self.model, early[-1][1][at]), targets[at]) for at in chunks]
            while references and early:  # Plans that stop short of the unmodified one come before it, and wait.
                plan, read = early.pop()
                scores = [
                    ref.scores(log_probs(self.model, read[at])) for at, ref in zip(chunks, references, strict=True)
                ]
                totals[plan] = batch.sum_rows(torch.cat(scores), where)
        found = torch.stack([totals[plan] for plan in plans], 1)
        columns = dict(zip(_SCORES, found.where(found.isfinite(), torch.nan).unbind(-1), strict=True))
        frame = batch.frame({"case": self.cases["case"]}, columns | {"count": where.sum(1, True)}, where.any(1))
        return {"plans": frame.merge(self.cases[["case", "variant", "group", "change"]])}

    def revisit(self) -> Iterator[Rows]:
        products = FastProducts()
        for batch in self.context.batches(f"{len(set(self.cases['plan']))} plans"):
            with products:
                rows = self._sweep(batch)
            yield rows

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        scores = {name: ratio(name, "count", range=limits) for name, limits in _SCORES.items()}
        table = case_table(self.context, self.cases, sample.table("plans", ["case"], **scores), "loss")
        changes = sample.table("plans", ["change"], **scores)
        if exploded := [f"({change})" for change in changes["change"][changes["loss"] > _EXPLODED]]:
            self.context.notes.append(
                f"The loss passes {_EXPLODED} nats under {some(exploded, 5)}. That dominates any mean of losses or "
                "KLs, so read the top-1 agreement."
            )
        variants = table[table["variant"] != UNMODIFIED].reset_index(drop=True)
        return {"variants": variants} | self.sweep.figure_tables(self.cases, changes)
