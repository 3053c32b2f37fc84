"""What `explore` reads, and how its result is presented. The interactive view is `interp.results.explorer`."""

from collections.abc import Mapping
from typing import Any

from analyses.questions.explore.probe import PromptProbe
from interp.data.batches import Source
from interp.data.positions import Places
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.results import ranges
from interp.results.presentation import Metric, Presentation
from interp.results.views import Bars, Heatmap, Lines, View
from interp.runner import Context, Options, Probe, Question

_VIEWS: list[View] = [
    Heatmap(
        name="contributions",
        title="What each head adds to the logit at the last token",
        x="head",
        y="layer",
        value="value",
        panel="target",
        where={"kind": ["head"]},
        labels={"value": "Share of the logit"},
        diverging=True,
    ),
    Heatmap(
        name="lens",
        title="The logit lens: the top prediction after each token, at each depth",
        x="position",
        y="depth",
        value="probability",
        cell_text="prediction",
        ticks={"position": "token", "depth": "read"},
        labels={"position": "Token", "depth": "", "probability": "Probability of the top prediction"},
        floor=1,
        difference=False,
    ),
    Bars(
        name="loss",
        table="tokens",
        title="The loss at each token",
        x="position",
        y="loss",
        panel="checkpoint",
        ticks={"position": "token"},
        labels={"position": "Token", "loss": "Loss (nats)"},
    ),
    Lines(
        name="norms",
        title="The length of the residual at the first and the last token",
        x="depth",
        y="norm",
        panel="place",
        where={"place": ["First token", "Last token"]},
        labels={"norm": "Residual norm (L2)"},
        log=["norm"],
    ),
]


class ExploreOptions(Options):
    prompt: Any
    answer: str | None
    wrong: str | None
    lens: str
    at: Places


class Explore(Question):
    options: ExploreOptions
    unsaved = ("lens",)
    needs_twin_gap = False  # Measuring it would be a second pass.

    def __init__(self, options: ExploreOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        prompt = options.prompt
        if isinstance(prompt, list | tuple) and any(isinstance(item, str) for item in prompt):
            raise NormscopeError("explore takes one prompt. For many, use analyses.logit_lens or direct_effect.")
        if prompt is None or (isinstance(prompt, str | list) and not prompt):
            raise NormscopeError("The prompt is empty.")
        if options.wrong is not None and options.answer is None:
            raise NormscopeError("wrong is subtracted from answer, so give an answer too.")

    def source(self) -> Source:
        given = {name: text for name in ("answer", "wrong") if (text := getattr(self.options, name)) is not None}
        prompts = self.options.prompts([{"clean": self.options.prompt, **given}])
        return prompts.needing("explore", **dict.fromkeys(given, True), single_tokens=True, single_answers=True)

    @property
    def presentation(self) -> Presentation:
        metrics = [
            Metric(
                "loss",
                "Mean loss over the prompt",
                stats="prompt",
                top="loss",
                bottom="predicted",
                unit="nats",
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "entropy",
                "Entropy of the last prediction",
                stats="prompt",
                top="entropy",
                unit="nats",
                range=ranges.NON_NEGATIVE,
            ),
        ]
        if self.options.answer is not None:
            label = f"Probability of {self.options.answer!r}"
            metrics.append(
                Metric(
                    "probability",
                    label,
                    stats="prompt",
                    top="probability",
                    scale=100,
                    unit="%",
                    range=ranges.ZERO_TO_ONE,
                )
            )
        if self.options.wrong is not None:
            label = f"Logit of {self.options.answer!r} minus {self.options.wrong!r}"
            metrics.append(Metric("logit_difference", label, stats="prompt", top="logit_difference"))
        return Presentation(
            name="explore",
            title="One prompt",
            measures="One forward pass gives each token's loss, the logit lens, every head's attention and each "
            "component's share of a logit.",
            reading="One prompt has no interval, so test what you see here on many with the other analyses.",
            metrics=metrics,
            headline=[metrics[-1].name if self.options.answer is not None else "loss"],
            labels={"depth": "Depth (layers completed)"},
            views=_VIEWS,
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Exploring a prompt")

    def probe(self, context: Context) -> Probe:
        return PromptProbe(context, self.options.prompt, self.options.lens == "all", self.options.at)
