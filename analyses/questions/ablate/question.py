"""How `ablate` is measured and presented."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.data.batches import Source
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.patching.groups import Patchers
from interp.patching.metrics import Score, check_text_metric, label_of, prompts_for, saved_name, scorable
from interp.patching.patcher import Patcher, Patches
from interp.patching.replacement import Replacement
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Points, Scatter
from interp.runner import Context, Options, Probe, Question, Rows


class Ablate(Question):
    sharded = True

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.on_text, self.keeps = options.pairs is None, options.keep is not None
        self.metric = options.metric or ("loss" if self.on_text else "logit_difference")
        if self.keeps == bool(options.heads):
            raise NormscopeError("Give either heads=, the heads to ablate, or keep=, the only heads to leave alone.")
        if not self.on_text and options.texts is not None:
            raise NormscopeError("Give pairs or texts, not both.")
        if self.on_text and options.ablation == "corrupt":
            raise NormscopeError("Plain text has no corrupt prompt. Pass pairs=, or use another ablation.")
        self.heads: list[tuple[int, int]] = sorted(set(options.keep or options.heads or ()))

    @property
    def runs(self) -> dict[str, str]:
        """Each run's name, and how figures describe it."""
        names = ", ".join(f"L{layer}H{head}" for layer, head in self.heads)
        heads = names if 0 < len(self.heads) <= 3 else f"{len(self.heads)} heads"
        if self.keeps:
            return {"clean": "Whole model", "ablated": f"Only {heads}", "no_heads": "No heads"}
        return {"clean": "Whole model", "ablated": f"Without {heads}"}

    @property
    def saved_options(self) -> dict[str, Any]:
        heads = {"keep" if self.keeps else "heads": [list(head) for head in self.heads]}
        return super().saved_options | heads | {"metric": saved_name(self.metric)}

    def source(self) -> Source:
        if self.on_text:
            check_text_metric(self.metric)
            return self.options.corpus()
        prompts = self.options.prompts(self.options.pairs)
        return prompts_for(prompts, self.metric, corrupt=self.options.ablation == "corrupt")

    @property
    def presentation(self) -> Presentation:
        (measured, unit), kind = label_of(self.metric), f"{self.options.ablation.capitalize()} ablation"
        title = measured[0].upper() + measured[1:] + " (nats)" * (unit == "nats")
        labels = {name: f"{run}: {measured}" for name, run in self.runs.items()} | {"effect": f"Change in {measured}"}
        metrics = [Metric(name, x, stats="runs", top=name, bottom="tokens", unit=unit) for name, x in labels.items()]
        if self.keeps:
            label = "Share of all heads' effect that these keep"
            metrics.append(Metric("faithfulness", label, stats="runs", top="kept", bottom="of_all_heads"))
        return Presentation(
            name="ablate",
            title="Ablation",
            measures=f"{kind} replaces some heads' outputs at every position, and the {measured} is measured again.",
            reading="The effect is a total one: it includes whatever later heads and MLPs do to make up for the loss.",
            metrics=metrics,
            headline=["faithfulness" if self.keeps else "effect"],
            labels=labels | {"score": title, "order": kind},
            views=[
                Points(name="runs", title=f"{kind} of attention heads", x="order", y="score", ticks={"order": "label"}),
                Scatter(
                    name="scatter",
                    table="documents" if self.on_text else "pairs",
                    title=f"Each {'document' if self.on_text else 'prompt'}, before and after {kind.lower()}",
                    x="clean",
                    y="ablated",
                    hover=["unit" if self.on_text else "pair"],
                    diagonal=True,
                ),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("Ablation")
        layers, heads = architecture.n_layers, architecture.n_heads
        for layer, head in self.heads:
            if layer >= layers or head >= heads:
                raise UnsupportedError(
                    f"There is no head {layer}.{head}: the model has {layers} layers of {heads} heads, counted from 0."
                )

    def probe(self, context: Context) -> Probe:
        return _Ablated(self, context)


class _Ablated(Probe):
    def __init__(self, question: Ablate, context: Context) -> None:
        self.question, self.context, self.model = question, context, context.model
        self.replacement = Replacement(question.options.ablation, context.units, context.seed)

    @property
    def _replaced(self) -> dict[str, Bool[Tensor, "layer head"]]:
        """The heads that each changed run replaces."""
        named = torch.zeros(self.model.n_layers, self.model.n_heads, dtype=torch.bool, device=self.model.device)
        for head in self.question.heads:
            named[head] = True
        return {"ablated": ~named, "no_heads": named | True} if self.question.keeps else {"ablated": named}

    def _sums(self, patcher: Patcher) -> pd.DataFrame:
        """Each input's metric in each run, times the number of predictions that it is the mean of."""
        clean, pair = patcher.run(patcher.embedded["clean"], ["z"]), torch.arange(len(patcher.pairs)).to(patcher.first)
        source = patcher.replacing(clean, ["z"])
        score = Score(self.question.metric, self.model.unembed, patcher.pairs, clean.final)
        values = {"clean": score(clean.final, pair)}
        for name, parts in self._replaced.items():
            values[name] = values["clean"].clone()
            patches = Patches("z", pair, torch.full_like(pair, -1), parts.expand(len(pair), -1, -1))
            for rows, final in patcher.patched(clean, source, patches) if parts.any() else ():
                values[name][rows] = score(final, rows)
        tokens = score.counts.cpu().double()
        sums = pd.DataFrame({name: (x.cpu() * tokens).numpy() for name, x in values.items()})
        sums["effect"] = sums["ablated"] - sums["clean"]
        if self.question.keeps:
            sums = sums.assign(kept=sums["ablated"] - sums["no_heads"], of_all_heads=sums["clean"] - sums["no_heads"])
        return sums.assign(unit=[unit.number for unit in patcher.pairs], tokens=tokens.numpy())

    def revisit(self) -> Iterator[Rows]:
        context = self.context
        if units := scorable(context.units):
            patchers = Patchers(self.model, units, self.question.metric, self.replacement, context.frozen_norms)
            self.replacement.measure(self.model, ["z"], context.batches("means"))
            yield from ({"runs": self._sums(patcher)} for patcher in patchers.over(context.batches()))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        runs, sums = self.question.runs, sample.restrict(sample["runs"])
        each = sums[["unit"]].join(sums[[*runs, "effect"]].div(sums["tokens"], axis=0))
        means = pd.concat([sample.table("runs", [], score=ratio(run, "tokens")).assign(run=run) for run in runs])
        means = means.assign(order=means["run"].map(list(runs).index), label=means["run"].map(runs))
        inputs = {"documents": each.assign(tokens=sums["tokens"].astype(int))}
        return {"runs": means.sort_values("order", ignore_index=True)} | (
            inputs if self.question.on_text else {"pairs": each.rename(columns={"unit": "pair"})}
        )
