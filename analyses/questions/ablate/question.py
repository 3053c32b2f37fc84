"""How `ablate` is measured and presented."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import pandas as pd

from analyses.intervention import Intervention, InterventionProbe, InterventionQuestion, array
from analyses.neurons import ADDED_NEURONS, first_added
from interp.components import Component, require_components
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.patching.edited_runs import COMPONENT_SITES, EditedRuns, part_swaps
from interp.patching.passes import Passes
from interp.patching.replacement import ABLATIONS
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Points, Scatter
from interp.runner import Context, Probe, Rows

_NOUNS = {"head": "heads", "mlp": "MLPs", "neuron": "neurons"}
_ADDED = "Without only the added neurons †"


class AblateOptions(Intervention):
    heads: list[Component] | None
    keep: list[Component] | None
    reads_text_by_default = True

    def __post_init__(self) -> None:
        if self.keeps == bool(self.heads):
            raise NormscopeError(
                "Give either heads=, the components to ablate, or keep=, the only ones to leave alone."
            )
        super().__post_init__()

    @property
    def keeps(self) -> bool:
        return self.keep is not None

    @property
    def named(self) -> list[Component]:
        return sorted(set(self.keep or self.heads or ()))

    @property
    def kinds(self) -> list[str]:
        """The kinds of component that are named. `keep` ablates the others of these kinds."""
        return sorted({component.kind for component in self.named}) or ["head"]

    @property
    def noun(self) -> str:
        return " and ".join(_NOUNS[kind] for kind in self.kinds)

    @property
    def runs(self) -> dict[str, str]:
        """Each run's name, and how figures describe it."""
        names = ", ".join(component.name for component in self.named)
        names = names if 0 < len(self.named) <= 3 else f"{len(self.named)} {self.noun}"
        if self.keeps:
            return {"clean": "Whole model", "ablated": f"Only {names}", "no_heads": f"No {self.noun}"}
        return {"clean": "Whole model", "ablated": f"Without {names}"}


class Ablate(InterventionQuestion):
    options: AblateOptions
    aligns_prompts = True

    @property
    def own(self) -> dict[str, Any]:
        named = [(x.layer, x.number) if x.kind == "head" else x.name for x in self.options.named]
        return super().own | {"keep" if self.options.keeps else "heads": named}

    @property
    def presentation(self) -> Presentation:
        options = self.options
        measured, unit, kind = options.measured, options.unit, ABLATIONS[options.ablation]
        labels = {name: f"{run}: {measured}" for name, run in options.runs.items()}
        sums: dict[str, Any] = {"stats": "runs", "bottom": "tokens", "unit": unit}
        metrics = [
            Metric(x, label, top=x, range=ranges.of_score(options.metric), **sums) for x, label in labels.items()
        ]
        metrics.append(Metric("effect", f"Change in {measured}", top="effect", **sums))
        if options.keeps:
            label = f"Share of all {options.noun}' effect that these keep"
            metrics.append(Metric("faithfulness", label, stats="runs", top="kept", bottom="of_all_heads"))
        label = "Change from ablating only the added neurons among them"
        metrics.append(
            Metric(f"{ADDED_NEURONS}_effect", label, stats="added", top="effect", bottom="tokens", unit=unit)
        )
        return Presentation(
            name="ablate",
            title="Ablation",
            measures=f"{kind} replaces some {options.noun}' outputs at every position, and the {measured} is measured "
            "again.",
            reading="The effect is a total one: it includes whatever later heads and MLPs do to make up for the loss. "
            + options.sign("the ablation"),
            metrics=metrics,
            headline=["faithfulness" if options.keeps else "effect"],
            labels=labels | {"score": options.score_title, "order": kind},
            views=[
                Points(
                    name="runs",
                    title=f"{kind} of {options.noun}",
                    x="order",
                    y="score",
                    ticks={"order": "label"},
                    footnote=options.sign("the ablation", "Above the whole model"),
                ),
                Scatter(
                    name="scatter",
                    table="documents" if options.on_text else "pairs",
                    title=f"Each {'document' if options.on_text else 'prompt'}, before and after {kind.lower()}",
                    x="clean",
                    y="ablated",
                    hover=["unit" if options.on_text else "pair"],
                    diagonal=True,
                    footnote=options.sign("the ablation", "Above the diagonal"),
                ),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        super().check(architecture)
        require_components(self.options.named, architecture)

    def probe(self, context: Context) -> Probe:
        return _Ablated(self.options, context)


def _others(options: AblateOptions, kept: set[Component], architecture: Architecture) -> list[Component]:
    """The components of the named kinds that are not kept. An MLP with a kept neuron loses its other neurons."""
    others = []
    for layer in range(architecture.n_layers):
        if "head" in options.kinds:
            others += [Component(layer, "head", head) for head in range(architecture.n_heads)]
        if "neuron" in options.kinds and Component(layer, "mlp") not in kept:
            others += [Component(layer, "neuron", neuron) for neuron in range(architecture.d_mlp)]
        elif "mlp" in options.kinds:
            others.append(Component(layer, "mlp"))
    return [component for component in others if component not in kept]


def _added_among(components: list[Component], context: Context) -> list[Component]:
    """The neurons of these components that a twin's recipe added."""
    width = context.model.architecture.d_mlp
    added, mlps = range(first_added(context) or width, width), [x.layer for x in components if x.kind == "mlp"]
    named = [x for x in components if x.kind == "neuron" and x.number in added]
    return named + [Component(layer, "neuron", neuron) for layer, neuron in product(mlps, added)]


class _Ablated(InterventionProbe[AblateOptions]):
    def __init__(self, options: AblateOptions, context: Context) -> None:
        architecture = context.model.architecture
        #: The components that each changed run replaces.
        self.replaced = {"ablated": options.named}
        if options.keeps:
            self.replaced["ablated"] = _others(options, {*options.named}, architecture)
            self.replaced["no_heads"] = _others(options, set(), architecture)
        if added := _added_among(self.replaced["ablated"], context):
            self.replaced["added"] = added
        self.sites = {COMPONENT_SITES[x.kind].name for components in self.replaced.values() for x in components}
        super().__init__(options, context, self.sites)

    def _sums(self, passes: Passes) -> Rows:
        """Each input's metric in each run, times the number of predictions that it is the mean of."""
        runs = EditedRuns(passes, self.options.metric, self.sites)
        values, tokens = {"clean": runs.untouched}, array(runs.score.counts)
        for name, components in self.replaced.items():
            values[name] = runs.edited(part_swaps(components, runs.everywhere, self.model.architecture)).flatten()
        sums = pd.DataFrame({name: array(x) * tokens for name, x in values.items()})
        sums = sums.assign(effect=sums["ablated"] - sums["clean"], unit=[x.number for x in passes.pairs], tokens=tokens)
        if self.options.keeps:
            sums = sums.assign(kept=sums["ablated"] - sums["no_heads"], of_all_heads=sums["clean"] - sums["no_heads"])
        if "added" not in sums:
            return {"runs": sums}
        return {"runs": sums, "added": sums[["unit", "tokens"]].assign(effect=sums["added"] - sums["clean"])}

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.passes, self._sums))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        runs = self.options.runs | ({"added": _ADDED} if "added" in self.replaced else {})
        sums = sample.restrict(sample["runs"])
        each = sums[["unit"]].join(sums[[*runs, "effect"]].div(sums["tokens"], axis=0))
        scores = {run: ratio(run, "tokens", range=ranges.of_score(self.options.metric)) for run in runs}
        means = pd.concat([sample.table("runs", [], score=scores[run]).assign(run=run) for run in runs])
        means = means.assign(order=means["run"].map(list(runs).index), label=means["run"].map(runs))
        inputs = {"documents": each.assign(tokens=sums["tokens"].astype(int))}
        return {"runs": means.sort_values("order", ignore_index=True)} | (
            inputs if self.options.on_text else {"pairs": each.rename(columns={"unit": "pair"})}
        )
