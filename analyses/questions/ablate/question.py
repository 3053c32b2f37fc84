"""How `ablate` is measured and presented."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import pandas as pd
import torch

from analyses.intervention import Intervention, InterventionProbe, InterventionQuestion
from interp.components import Head, head_name, require_heads
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.patching.metrics import Score
from interp.patching.passes import Passes
from interp.patching.replacement import ABLATIONS
from interp.patching.sites import SITES, Patches
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Points, Scatter
from interp.runner import Context, Probe, Rows


class AblateOptions(Intervention):
    heads: list[Head] | None
    keep: list[Head] | None
    reads_text_by_default = True

    def __post_init__(self) -> None:
        if self.keeps == bool(self.heads):
            raise NormscopeError("Give either heads=, the heads to ablate, or keep=, the only heads to leave alone.")
        super().__post_init__()

    @property
    def keeps(self) -> bool:
        return self.keep is not None

    @property
    def named(self) -> list[Head]:
        return sorted(set(self.keep or self.heads or ()))

    @property
    def runs(self) -> dict[str, str]:
        """Each run's name, and how figures describe it."""
        names = ", ".join(head_name(*head) for head in self.named)
        heads = names if 0 < len(self.named) <= 3 else f"{len(self.named)} heads"
        if self.keeps:
            return {"clean": "Whole model", "ablated": f"Only {heads}", "no_heads": "No heads"}
        return {"clean": "Whole model", "ablated": f"Without {heads}"}


class Ablate(InterventionQuestion):
    options: AblateOptions
    aligns_prompts = True

    @property
    def own(self) -> dict[str, Any]:
        return super().own | {"keep" if self.options.keeps else "heads": self.options.named}

    @property
    def presentation(self) -> Presentation:
        options = self.options
        measured, unit, kind = options.measured, options.unit, ABLATIONS[options.ablation]
        title = measured[0].upper() + measured[1:] + " (nats)" * (unit == "nats")
        labels = {name: f"{run}: {measured}" for name, run in options.runs.items()} | {
            "effect": f"Change in {measured}"
        }
        limits = dict.fromkeys(options.runs, ranges.of_score(options.metric)) | {"effect": ranges.ANY}
        metrics = [
            Metric(name, x, stats="runs", top=name, bottom="tokens", unit=unit, range=limits[name])
            for name, x in labels.items()
        ]
        if options.keeps:
            label = "Share of all heads' effect that these keep"
            metrics.append(Metric("faithfulness", label, stats="runs", top="kept", bottom="of_all_heads"))
        return Presentation(
            name="ablate",
            title="Ablation",
            measures=f"{kind} replaces some heads' outputs at every position, and the {measured} is measured again.",
            reading="The effect is a total one: it includes whatever later heads and MLPs do to make up for the loss.",
            metrics=metrics,
            headline=["faithfulness" if options.keeps else "effect"],
            labels=labels | {"score": title, "order": kind},
            views=[
                Points(name="runs", title=f"{kind} of attention heads", x="order", y="score", ticks={"order": "label"}),
                Scatter(
                    name="scatter",
                    table="documents" if options.on_text else "pairs",
                    title=f"Each {'document' if options.on_text else 'prompt'}, before and after {kind.lower()}",
                    x="clean",
                    y="ablated",
                    hover=["unit" if options.on_text else "pair"],
                    diagonal=True,
                ),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        super().check(architecture)
        require_heads(self.options.named, architecture.n_layers, architecture.n_heads)

    def probe(self, context: Context) -> Probe:
        return _Ablated(self.options, context, ["z"])


class _Ablated(InterventionProbe[AblateOptions]):
    @property
    def _replaced(self) -> dict[str, list[Head]]:
        """The heads that each changed run replaces."""
        named, every = self.options.named, list(product(range(self.model.n_layers), range(self.model.n_heads)))
        return {"ablated": sorted({*every} - {*named}), "no_heads": every} if self.options.keeps else {"ablated": named}

    def _sums(self, passes: Passes) -> Rows:
        """Each input's metric in each run, times the number of predictions that it is the mean of."""
        clean, pair = passes.run(passes.embedded["clean"], ["z"]), torch.arange(len(passes.pairs)).to(passes.first)
        source = passes.replacing(clean, ["z"])
        score = Score(self.options.metric, self.model.unembed, passes.pairs, clean.final)
        values = {"clean": score(clean.final, pair)}
        for name, heads in self._replaced.items():
            values[name] = values["clean"].clone()
            layer, head = pair.new_tensor(heads).view(1, len(heads), 2).expand(len(pair), -1, -1).unbind(2)
            patches = Patches(SITES["z"], pair, torch.full_like(pair, -1), layer, head)
            for rows, final in passes.patched(clean, source, patches) if heads else ():
                values[name][rows] = score(final, rows)
        tokens = score.counts.cpu().double()
        sums = pd.DataFrame({name: (x.cpu() * tokens).numpy() for name, x in values.items()})
        sums["effect"] = sums["ablated"] - sums["clean"]
        if self.options.keeps:
            sums = sums.assign(kept=sums["ablated"] - sums["no_heads"], of_all_heads=sums["clean"] - sums["no_heads"])
        return {"runs": sums.assign(unit=[unit.number for unit in passes.pairs], tokens=tokens.numpy())}

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.passes, self._sums))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        runs, sums = self.options.runs, sample.restrict(sample["runs"])
        each = sums[["unit"]].join(sums[[*runs, "effect"]].div(sums["tokens"], axis=0))
        scores = {run: ratio(run, "tokens", range=ranges.of_score(self.options.metric)) for run in runs}
        means = pd.concat([sample.table("runs", [], score=scores[run]).assign(run=run) for run in runs])
        means = means.assign(order=means["run"].map(list(runs).index), label=means["run"].map(runs))
        inputs = {"documents": each.assign(tokens=sums["tokens"].astype(int))}
        return {"runs": means.sort_values("order", ignore_index=True)} | (
            inputs if self.options.on_text else {"pairs": each.rename(columns={"unit": "pair"})}
        )
