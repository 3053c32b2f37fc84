"""How `direct_effect` is measured and presented."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from analyses.neurons import ADDED_NEURONS, ranked_view
from analyses.questions.direct_effect.neurons import NeuronEffects
from analyses.questions.direct_effect.probe import BY_HEAD, DLA_ERROR, DirectEffects
from interp.components import Component, require_components
from interp.data.batches import Source
from interp.data.pairs import Pair, Prompts
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.patching.metrics import has_wrong
from interp.results import ranges
from interp.results.presentation import Leading, Metric, Presentation
from interp.results.views import Heatmap, Lines, Points, Scatter
from interp.runner import Context, Options, Probe, Question

#: For the figures of DLA's error, which are zero in a checkpoint whose final norm divides by a constant.
_NO_ERROR: dict[str, Any] = {"zero_by_algebra": "DLA equals the direct effect", "rounding": 0.01}
_LARGEST, _SIGN = "The neurons with the largest direct effect", "Above 0: the neuron raises the logit."


class DirectEffectOptions(Options):
    target: str
    positions: str
    neurons: list[int] | None


class DirectEffect(Question):
    options: DirectEffectOptions
    sharded = True

    def __init__(self, options: DirectEffectOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.on_pairs = options.pairs is not None
        self.target, self.positions = options.target, "last" if self.on_pairs else options.positions
        if self.on_pairs and self.target != "next":
            raise NormscopeError("pairs= brings its own targets, so leave out target.")

    @cached_property
    def _prompts(self) -> Prompts:
        assert self.options.pairs is not None
        prompts = self.options.prompts(self.options.pairs)
        return prompts.needing("direct logit attribution", answer=True, wrong=has_wrong(prompts), single_tokens=True)

    @property
    def saved_options(self) -> dict[str, Any]:
        if not self.on_pairs:
            return super().saved_options
        target = "answer − wrong" if self._prompts.needs.wrong else "answer"
        return super().saved_options | {"target": target, "positions": "last"}

    def source(self) -> Source:
        return self._prompts if self.on_pairs else self.options.corpus()

    @property
    def presentation(self) -> Presentation:
        def nmae(name: str, label: str, stats: str, **rest: Any) -> Metric:
            return replace(DLA_ERROR, name=name, label=label, stats=stats, unit="%", **rest)

        whose = "answer" if self.on_pairs else f"{self.target} token"
        score = [Metric("logit", f"Logit of the {whose}", stats="totals", top="logit", bottom="count")]
        if self.on_pairs and self._prompts.needs.wrong:
            score = [
                Metric("logit_difference", "Logit difference", stats="totals", top="logit", bottom="count"),
                Metric(
                    "accuracy",
                    "Answer above wrong",
                    stats="totals",
                    top="positive",
                    bottom="count",
                    range=ranges.PROPORTION,
                ),
            ]
        labels = {
            "nmae": "DLA error, NMAE (%)",
            "dla": "Mean DLA (logits)",
            "direct_effect": "Mean direct effect (logits)",
            "value": "Logits",
        }
        error = Heatmap(
            name="nmae",
            table="heads",
            title="Error of direct logit attribution, by head",
            x="head",
            y="layer",
            value="nmae",
            floor=1,
            **_NO_ERROR,
        )
        effects = Heatmap(
            name="effects",
            table="heads",
            title="What each head adds to the logit",
            x="head",
            y="layer",
            value=["dla", "direct_effect"],
            diverging=True,
            clip=not self.on_pairs,
        )
        ranked = {"name": "neurons", "table": "largest", "title": _LARGEST, "footnote": _SIGN}
        neurons = ranked_view("direct_effect", labels["direct_effect"], **ranked)
        return Presentation(
            name="direct_effect",
            title="Direct effect",
            measures="Direct logit attribution (DLA) credits each head with its projection onto the target's logit, "
            "while its direct effect is how far that logit falls when the head's output is taken out before the final "
            "norm.",
            reading="NMAE is their disagreement as a share of the true effect, so 0% means that DLA can be trusted "
            "exactly.",
            metrics=[
                *score,
                nmae("nmae", "DLA error over all heads, NMAE", "heads"),
                nmae("nmae_head_mean", "Mean of each head's NMAE", "heads", by=BY_HEAD, across="mean"),
                nmae("nmae_mlps", "DLA error over all MLPs, NMAE", "mlps"),
            ],
            headline=["nmae"],
            components=[
                Metric(
                    "direct_effect",
                    "Heads' direct effect",
                    stats="heads",
                    top="direct_effect",
                    bottom="count",
                    by=BY_HEAD,
                    unit="logits",
                ),
                Metric("dla", "Heads' DLA", stats="heads", top="dla", bottom="count", by=BY_HEAD, unit="logits"),
            ],
            labels=labels,
            leading=[
                Leading(title=f"{_LARGEST}. {_SIGN}", table="largest", names=["layer", "neuron"], value="direct_effect")
            ],
            views=[
                *([neurons] if self.options.neurons else []),
                *([effects, error] if self.on_pairs else [error, effects]),
                Lines(
                    name="layers",
                    title="Error of direct logit attribution, by layer",
                    x="layer",
                    y="nmae",
                    panel="component",
                    **_NO_ERROR,
                ),
                Scatter(
                    name="scatter",
                    table="heads",
                    title="Each head's DLA against its direct effect",
                    x="direct_effect",
                    y="dla",
                    hover=BY_HEAD,
                    diagonal=True,
                    symmetric_log=True,
                    metrics=["nmae"],
                ),
                Points(
                    name=ADDED_NEURONS,
                    title="What the neurons that the twin's recipe added to each MLP add to the logit",
                    x="layer",
                    y="direct_effect",
                    metrics=[ADDED_NEURONS],
                ),
            ],
            published="Baroni et al. report a pooled NMAE of 49.07% [29.92, 66.10] for GPT-2 small and 0.00% without "
            "LayerNorm. Their code scores the current token at the last position of 512-token Pile rows, and their "
            "interval resamples heads too.",
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Direct logit attribution")
        require_components([Component(layer, "mlp") for layer in self.options.neurons or ()], architecture)

    def probe(self, context: Context) -> Probe:
        if context.model.final_norm.saturates:
            context.notes.append(
                "The final norm is a DyT, so DLA holds each channel's tanh(αx)/x fixed in place of 1/σ."
            )
        if context.model.readout.cap:
            if any(isinstance(x, Pair) and max(len(x.answers), len(x.wrongs)) > 1 for x in context.units):
                raise UnsupportedError(
                    "Direct logit attribution needs one token for each answer here, because the logits are "
                    "soft-capped. For a set of answers, use analyses.patching."
                )
            context.notes.append(
                "The logits are soft-capped, so they are not centred, and DLA holds fixed the factor by which the cap "
                "shrinks each one."
            )
        split = NeuronEffects(context, self.options.neurons, self.options.by) if self.options.neurons else None
        return DirectEffects(context, "answer" if self.on_pairs else self.target, self.positions == "last", split)
