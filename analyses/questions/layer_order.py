"""What breaks when frozen layers are skipped, repeated, reordered or run in parallel?

The variants are those of Sun et al. (arXiv 2407.09298), with the indexing of their code: see `interp.Plan.variant`.
Each plan is scored on every next-token prediction, or in a masked model on 15% of the tokens, hidden at random:

    loss        KL(unmodified ‖ plan)        the share of predictions whose top token is the unmodified model's
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.data.texts import Texts
from interp.layer_plans.running import finals, log_probs, masking_notes, require_head, scored_tokens, spans
from interp.models.architecture.families import Family
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.block_runner import BlockRunner
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented
from interp.runner.plan_sweep import UNMODIFIED, Numbers, Plans, Sweep, case_table, views
from interp.runner.provenance import some

_EXPLODED = 100  # nats a token. A uniform guess over GPT-2's vocabulary costs 10.8.
_SCORES = ("loss", "loss_increase", "kl", "agreement")


@documented
def layer_order(
    models: Models,
    texts: Texts | None = None,
    *,
    starts: Numbers | None = None,
    variants: str | Iterable[str] | None = None,
    loops: Numbers = 3,
    permutations: int = 10,
    plans: Plans | None = None,
    **options: Unpack[Options],
) -> Result:
    """Loss, KL from the unmodified model and top-1 agreement with it, under changes to the order of the layers.

    Args:
        starts: The start layers N, by default all. Layers 0 to N and the last N run as usual, and the rest are changed.
            For single_skip and adjacent_switch, N is the layer itself.
        variants: Any of "skip", "repeat", "reverse", "random", "parallel", "looped_parallel", "full_repeat",
            "single_skip" and "adjacent_switch". By default all, or none if you give only `plans`.
        loops: How often looped_parallel and full_repeat run the middle. Several counts add the `loops` figure.
        permutations: How many random orders to average, seeded from `seed` upwards.
        plans: Your own: one `interp.Plan`, or a list of them.

    Table: `variants`, with a row for each plan. A plan that overflows has the `status` "overflow" and no scores.
    """
    settings = Settings.of(options)
    sweep = Sweep.of(variants, starts, loops, permutations, plans, settings.seed, by_default=True)
    return answer(LayerOrder(sweep), models, settings.text(texts), settings)


@dataclass(frozen=True)
class LayerOrder(Question):
    sweep: Sweep
    sharded = True

    @property
    def options(self) -> dict[str, Any]:
        return self.sweep.options

    @property
    def presentation(self) -> Presentation:
        metrics = [Metric("loss", "Unmodified loss", "plans", "loss", "count", where={"case": [0]}, unit="nats")]
        for column, title, unit in (
            ("loss_increase", "Loss increase", "nats"),
            ("kl", "KL from the unmodified model", "nats"),
            ("agreement", "Top-1 agreement", ""),
        ):
            metrics += [
                Metric(f"{g.name}_{column}", f"{title}, {g.label}", "plans", column, "count", where=g.where, unit=unit)
                for g in self.sweep.groups
            ]
        changed = {"variant": [*self.sweep.variants, "custom"]}
        scores = {
            "agreement": "Top-1 agreement with unmodified",
            "loss": "Loss (nats per token)",
            "kl": "KL from unmodified (nats)",
        }
        return Presentation(
            "layer_order",
            "Layer order",
            "What the model predicts when its middle layers are skipped, repeated, reordered or run in parallel, "
            "against what it predicts unmodified. A variant's figure is its mean over the start layers.",
            "The later a line falls as more layers are affected, the less the model depends on their order.",
            metrics=metrics,
            headline=[f"{name}_agreement" for name in ("skip", "reverse", "parallel") if name in self.sweep.variants],
            components=[
                Metric("agreement", "Plans' top-1 agreement", "plans", "agreement", "count", ["change"], where=changed)
            ],
            views=views(scores, log=["loss"]),
            published="On benchmarks with Llama 2 and BERT-large, Sun et al. find that repeating one middle layer does "
            "the most harm, then skipping, and that looped parallel layers do the least.",
        )

    def check(self, family: Family, config: Any) -> None:
        self.sweep.check(config.num_hidden_layers)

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
        self.sweep, self.context, self.model, self.runner = sweep, context, model, BlockRunner(model)
        self.cases = sweep.cases(model.n_layers)
        if sweep.variants:
            context.provenance["pairs_with"] = f"plans of {model.n_layers} layers"
        context.notes += masking_notes(model)

    def _sweep(self, batch: Batch) -> Rows:
        tokens, where, targets = scored_tokens(self.model, batch, self.context.seed)
        if not len(targets):
            return {}
        runner, plans, chunks = self.runner, list(self.cases["plan"]), spans(self.model, len(targets))
        embedded = runner.embed(tokens, batch.real)
        references: list[Reference] = []
        totals, early = {}, []
        for plan, residual in finals(runner, plans, *embedded):
            early.append((plan, residual[where]))
            if plan == plans[0]:
                references = [Reference(log_probs(runner, early[-1][1][at]), targets[at]) for at in chunks]
            while references and early:  # Plans that stop short of the unmodified one come before it, and wait.
                plan, read = early.pop()
                scores = [ref.scores(log_probs(runner, read[at])) for at, ref in zip(chunks, references, strict=True)]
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
        scores = {name: ratio(name, "count") for name in _SCORES}
        table = case_table(self.context, self.cases, sample.table("plans", ["case"], **scores), "loss")
        changes = sample.table("plans", ["change"], **scores)
        if exploded := [f"({change})" for change in changes["change"][changes["loss"] > _EXPLODED]]:
            self.context.notes.append(
                f"The loss passes {_EXPLODED} nats under {some(exploded, 5)}. That dominates any mean of losses or "
                "KLs, so read the top-1 agreement."
            )
        variants = table[table["variant"] != UNMODIFIED].reset_index(drop=True)
        return {"variants": variants} | self.sweep.figure_tables(self.cases, changes)
