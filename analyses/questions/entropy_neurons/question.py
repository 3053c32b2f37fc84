"""Do some last-layer neurons set the model's confidence through the final norm?

An entropy neuron writes a long vector w that the unembedding barely reads, so it mostly moves the norm's scale.
Its score is |w| / (variance over tokens of cos(w, u_token)). Whether it works is tested by mean ablation:

    r' = r + (mean activation − activation) · w
    total effect: logits from r' / σ(r')        frozen effect: logits from r' / σ(r)

The score and the cumulative ablation follow Baroni et al. (arXiv 2507.02559). The frozen scale, the null space and
the random controls follow Stolfo et al., "Confidence Regulation Neurons in Language Models" (2024).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from analyses.questions.entropy_neurons.ablations import Ablations
from interp.data.texts import Texts
from interp.errors import NormscopeError, UnsupportedError, check_count
from interp.models.architecture.families import Family
from interp.models.lens.model import require_next_token
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Settings, answer, documented

_LABELS = {
    "order": "Neuron (* a random control)",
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


@documented
def entropy_neurons(
    models: Models,
    texts: Texts | None = None,
    *,
    neurons: Iterable[int] | None = None,
    controls: int = 5,
    **options: Unpack[Options],
) -> Result:
    """Score the last MLP's neurons, then mean-ablate the chosen ones with the final norm's scale live and frozen.

    Args:
        neurons: Which to ablate, in the order of the cumulative ablation. By default the baseline's seven top
            scorers; a checkpoint of another shape uses its own.
        controls: How many random neurons to ablate for comparison.

    Tables: `neurons`, `controls`, `cumulative`, `scores` (every neuron) and `spectrum` (the unembedding).
    """
    settings = Settings.of(options)
    if neurons is not None and not isinstance(neurons, Iterable):
        raise NormscopeError(f"neurons is a list of indices, such as [584, 2123], not {neurons!r}.")
    question = EntropyNeurons(None if neurons is None else list(neurons), controls)
    return answer(question, models, settings.text(texts), settings)


@dataclass(frozen=True)
class EntropyNeurons(Question):
    neurons: Sequence[int] | None = None
    controls: int = 5
    sharded = True

    def __post_init__(self) -> None:
        check_count("controls", self.controls, 0)
        object.__setattr__(self, "controls", int(self.controls))
        if self.neurons is not None:
            for neuron in self.neurons:
                check_count("A neuron's index", neuron, 0)
            if not self.neurons or len(set(self.neurons)) < len(self.neurons):
                raise NormscopeError(f"neurons must name at least one neuron, and each once: {self.neurons}.")
            object.__setattr__(self, "neurons", [int(neuron) for neuron in self.neurons])

    @property
    def presentation(self) -> Presentation:
        def effect(name: str, label: str, column: str, role: str = "chosen") -> Metric:
            return Metric(name, label, "ablations", column, "count", where={"role": [role]}, unit="nats")

        chosen = {"role": ["chosen"]}
        return Presentation(
            "entropy_neurons",
            "Entropy neurons",
            "The last MLP's neurons that write the most that the unembedding cannot read are set to their mean, once "
            "with the final norm's scale recomputed and once with it frozen.",
            "An effect on the loss that vanishes when the scale is frozen runs through the norm, and random neurons "
            "show what an ordinary one does.",
            metrics=[
                Metric("loss", "Loss, unablated", "totals", "loss", "count", unit="nats"),
                effect("total_effect", "Entropy neurons' effect on the loss", "total_effect"),
                effect("frozen_effect", "The same with the scale frozen", "frozen_effect"),
                effect("control_effect", "Random neurons' effect on the loss", "total_effect", "random"),
                Metric(
                    "norm_share",
                    "Share of their effect that runs through the norm",
                    "ablations",
                    "mediated",
                    "total_effect",
                    where=chosen,
                    scale=100,
                    unit="%",
                ),
                Metric(
                    "entropy_change",
                    "Change in entropy with all of them ablated",
                    "totals",
                    "entropy_change",
                    "entropy",
                    scale=100,
                    unit="%",
                ),
            ],
            headline=["total_effect", "norm_share"],
            components=[
                Metric(
                    "total_effect",
                    "Neurons' effect on the loss",
                    "ablations",
                    "total_effect",
                    "count",
                    ["neuron"],
                    unit="nats",
                )
            ],
            views=[
                View(
                    "effects",
                    "points",
                    "effects",
                    "Mean ablation of single neurons",
                    "order",
                    "effect",
                    _LABELS,
                    series="scale",
                    ticks={"order": "label"},
                ),
                View(
                    "cumulative",
                    "line",
                    "cumulative",
                    "Mean ablation of the entropy neurons together",
                    "ablated",
                    ["entropy_change_percent", "loss_change_percent"],
                    _LABELS,
                ),
                View(
                    "scores",
                    "scatter",
                    "scores",
                    "Output norm against spread over tokens, for every neuron",
                    "weight_norm",
                    "logit_variance",
                    _LABELS,
                    series="role",
                    panel="checkpoint",
                    hover=["neuron"],
                    log=["logit_variance"],
                ),
                View(
                    "spectrum",
                    "line",
                    "spectrum",
                    "The unembedding's weakest directions",
                    "direction",
                    ["singular_value", "top_neuron_cosine"],
                    _LABELS,
                    where={"weak": [True]},
                ),
            ],
            published="Baroni et al. find neurons 584, 2123 and 2870 in GPT-2 small. In their plots, 584 moves "
            "the loss by a median of about 0.014 nats with LayerNorm, 0.003 after fine-tuning, and 0 without it.",
        )

    def check(self, family: Family, config: Any) -> None:
        require_next_token(family, "The entropy-neuron analysis")

    def probe(self, context: Context) -> Probe:
        if context.model.final_norm.saturates:
            raise UnsupportedError("The entropy-neuron analysis needs a final norm with a scale to freeze, not a DyT.")
        return Ablations(context, self.neurons, self.controls)
