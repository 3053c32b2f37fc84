"""How `entropy_neurons` is measured and presented."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from analyses.questions.entropy_neurons.ablations import Ablations
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.results import ranges
from interp.results.presentation import Depends, Metric, Presentation
from interp.results.views import Lines, Points, Scatter
from interp.runner import Context, Options, Probe, Question

_LABELS = {
    "order": "Neuron of the last MLP",
    "effect": "Mean |change in loss| (nats)",
    "weight_norm": "Output weight norm (L2)",
    "logit_variance": "Variance of cosine with token directions",
    "ablated": "Neurons ablated together",
    "entropy_change_percent": "Change in mean entropy (%)",
    "loss_change_percent": "Change in mean loss (%)",
    "direction": "Singular direction, strongest first",
    "singular_value": "Singular value ÷ largest",
    "top_neuron_cosine": "|Cosine| with the first neuron",
}


class EntropyOptions(Options):
    neurons: list[int] | None
    controls: int


class EntropyNeurons(Question):
    options: EntropyOptions
    sharded = reads_manifests = True

    def __init__(self, options: EntropyOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        if options.neurons and len(set(options.neurons)) < len(options.neurons):
            raise NormscopeError(f"neurons must name each neuron once: {options.neurons}.")

    @property
    def presentation(self) -> Presentation:
        def effect(name: str, label: str, column: str, role: str = "chosen", **rest: Any) -> Metric:
            mean = Metric(name, label, stats="ablations", top=column, bottom="count", unit="nats", **rest)
            return replace(mean, where={"role": [role]}, range=ranges.NON_NEGATIVE)

        chosen = {"role": ["chosen"]}
        return Presentation(
            name="entropy_neurons",
            title="Entropy neurons",
            measures="The last MLP's neurons that write the most that the unembedding cannot read are set to their "
            "mean, once with the final norm's scale recomputed and once with it frozen.",
            reading="An effect on the loss that vanishes when the scale is frozen runs through the norm, and random "
            "neurons show what an ordinary one does.",
            metrics=[
                Metric(
                    "loss",
                    "Loss, unablated",
                    stats="totals",
                    top="loss",
                    bottom="count",
                    unit="nats",
                    range=ranges.NON_NEGATIVE,
                ),
                effect("total_effect", "Entropy neurons' effect on the loss", "total_effect"),
                effect("frozen_effect", "The same with the scale frozen", "frozen_effect"),
                effect(
                    "control_effect",
                    "Random neurons' effect on the loss",
                    "total_effect",
                    "random",
                    depends=Depends(choice="controls", sampled="neuron"),
                ),
                Metric(
                    "norm_share",
                    "Share of their effect that runs through the norm",
                    stats="ablations",
                    top="mediated",
                    bottom="total_effect",
                    where=chosen,
                    scale=100,
                    unit="%",
                    range=ranges.AT_MOST_ONE,
                ),
                Metric(
                    "entropy_change",
                    "Change in entropy with all of them ablated",
                    stats="totals",
                    top="entropy_change",
                    bottom="entropy",
                    scale=100,
                    unit="%",
                ),
            ],
            headline=["total_effect", "norm_share"],
            components=[
                Metric(
                    "total_effect",
                    "Neurons' effect on the loss",
                    stats="ablations",
                    top="total_effect",
                    bottom="count",
                    by=["neuron"],
                    unit="nats",
                    range=ranges.NON_NEGATIVE,
                )
            ],
            labels=_LABELS,
            views=[
                Points(
                    name="effects",
                    title="Mean ablation of single neurons",
                    x="order",
                    y="effect",
                    series="scale",
                    ticks={"order": "label"},
                    controls={"role": ["random"]},
                    clip=True,
                ),
                Lines(
                    name="cumulative",
                    title="Mean ablation of the entropy neurons together",
                    x="ablated",
                    y=["entropy_change_percent", "loss_change_percent"],
                ),
                Scatter(
                    name="scores",
                    title="Output norm against spread over tokens, for every neuron",
                    metrics=["logit_variance"],
                    x="weight_norm",
                    y="logit_variance",
                    series="role",
                    panel="checkpoint",
                    hover=["neuron"],
                    log=["logit_variance"],
                    where={"role": ["chosen neurons", "other neurons"]},
                ),
                Lines(
                    name="spectrum",
                    title="The unembedding's weakest directions",
                    metrics=["singular_value"],
                    x="direction",
                    y=["singular_value", "top_neuron_cosine"],
                    where={"weak": [True]},
                ),
            ],
            published="Baroni et al. find neurons 584, 2123 and 2870 in GPT-2 small. In their plots, 584 moves "
            "the loss by a median of about 0.014 nats with LayerNorm, 0.003 after fine-tuning, and 0 without it.",
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("The entropy-neuron analysis")
        architecture.require_unnormed_outputs("The entropy-neuron analysis")

    def probe(self, context: Context) -> Probe:
        if context.model.final_norm.saturates:
            raise UnsupportedError("The entropy-neuron analysis needs a final norm with a scale to freeze, not a DyT.")
        return Ablations(context, self.options.neurons, self.options.controls)
