"""What `attention_scores` reads, and how its result is presented."""

from dataclasses import replace
from typing import Any

from analyses.questions.attention_scores.options import AttentionScoreOptions
from analyses.questions.attention_scores.probe import ScoreProbe
from analyses.questions.attention_scores.tables import HEADS, NMAE
from interp.components import require_heads
from interp.data.batches import Source
from interp.data.positions import Places
from interp.measures.written import added_neurons
from interp.models.architecture.description import Architecture
from interp.results.presentation import Leading, Metric, Presentation
from interp.results.ranges import ZERO_TO_ONE
from interp.results.views import Heatmap, Lines, NamedBars, View
from interp.runner import Context, Probe, Question

_NO_ERROR: dict[str, Any] = {"zero_by_algebra": "no σ depends on the token", "rounding": 0.01}


def _in_words(places: Places, every: str) -> str:
    if places is None:
        return every
    words = [{-1: "the last token"}.get(x, f"position {x}") if isinstance(x, int) else x for x in places]
    return " and ".join(words) if len(words) < 4 else f"{len(words)} positions"


class AttentionScores(Question):
    options: AttentionScoreOptions

    def source(self) -> Source:
        options = self.options
        return options.corpus() if options.pairs is None else options.prompts(options.pairs).needing("attention_scores")

    @property
    def _between(self) -> str:
        options = self.options
        between = f"from {_in_words(options.query, 'every token')} to {_in_words(options.key, 'every key')}"
        return between if options.against is None else f"{between}, minus that to {_in_words(options.against, '')}"

    def _views(self) -> list[View]:
        heads = self.options.heads or []
        whose = "a{}.h{}'s".format(*heads[0]) if len(heads) == 1 else "the heads'"
        largest = NamedBars(
            name="largest",
            title=f"The largest parts of {whose} attention score {self._between}",
            x="value",
            y="name",
            panel="panel",
            series="method",
            remark="remark",
            labels={"value": "Added to the score (above 0: more attention)"},
        )
        title = "Error of splitting attention scores with σ held"
        errors = [
            Heatmap(
                name="nmae",
                table="heads",
                title=f"{title}, by head",
                x="head",
                y="layer",
                value="nmae",
                floor=1,
                grey_gaps=bool(heads),
                **_NO_ERROR,
            ),
            Lines(name="layers", title=f"{title}, by layer", x="layer", y="nmae", **_NO_ERROR),
        ]
        # Over every head and every key, the error is the finding and no one pair is.
        return [largest, *errors] if self._is_specific else [*errors, largest]

    @property
    def _is_specific(self) -> bool:
        return self.options.heads is not None or self.options.key is not None

    @property
    def presentation(self) -> Presentation:
        score = Metric("score", "Attention score, before the softmax", stats="heads", top="score", bottom="count")
        label = "Attention weight on the key"
        attention = Metric("attention", label, stats="heads", top="attention", bottom="count", range=ZERO_TO_ONE)
        nmae = replace(NMAE, name="nmae", label="Error of splitting scores by sender, NMAE", stats="heads", unit="%")
        pairs = Leading(
            title="The largest terms, as query's sender × key's sender. Above 0: more attention",
            table="largest",
            names=["name"],
            value="value",
            where={"panel": ["Pairs of senders"]},
        )
        return Presentation(
            name="attention_scores",
            title="Attention scores",
            measures=f"A head's score {self._between} is split over the components that wrote its query and its key, "
            "with the norms' σ held fixed, while a component's exact effect is how far the score falls when its output "
            "is taken out of one side and σ is computed again.",
            reading="NMAE is their disagreement as a share of the exact effect, so 0% means that the split can be "
            "trusted exactly.",
            metrics=[score, attention, nmae],
            headline=["nmae"],
            leading=[pairs] if self._is_specific else [],
            components=[replace(score, label="Heads' attention score", by=HEADS)]
            * (len(self.options.heads or ()) != 1),
            labels={"nmae": "Error, NMAE (%)"},
            views=self._views(),
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Splitting an attention score")
        require_heads(self.options.heads or (), architecture.n_layers, architecture.n_heads)

    def probe(self, context: Context) -> Probe:
        model = context.model
        if model.architecture.score_cap:
            context.notes.append("This model soft-caps its attention scores. Scores and terms are from before the cap.")
        if any(norm.saturates for norm in model.norms.values()):
            context.notes.append(
                "A clamp or a Dynamic Tanh has no σ, so the split holds the factor by which it shrinks each channel."
            )
        if added_neurons(model.origin.twin):
            context.notes.append("An MLP's terms include the neurons that the recipe added to do the norms' work.")
        if model.hooked:
            context.notes.append("Whatever your hooks add to the stream outside heads and MLPs is counted as “bias”.")
        return ScoreProbe(self.options, context)
