"""How `intervene` is presented."""

from collections.abc import Sequence
from typing import Any

from analyses.intervention import InterventionQuestion
from analyses.questions.intervene.options import InterveneOptions
from analyses.questions.intervene.probe import SweepProbe
from interp.data.batches import Unit
from interp.data.encoder import Encoder
from interp.models.architecture.description import Architecture
from interp.results import ranges
from interp.results.presentation import Depends, Leading, Metric, Presentation
from interp.results.views import Lines
from interp.runner import Context, Probe


class Intervene(InterventionQuestion):
    options: InterveneOptions
    aligns_prompts = True

    @property
    def own(self) -> dict[str, Any]:
        options = self.options
        ablation = options.ablation if options.replaced_sites else None
        return super().own | {"edits": [repr(edit) for edit in options.edits], "ablation": ablation}

    @property
    def presentation(self) -> Presentation:
        options = self.options
        measured, last, scores = options.measured, options.strengths[-1], ranges.of_score(options.metric)
        sums: dict[str, Any] = {"bottom": "tokens", "unit": options.unit}
        at_last: dict[str, Any] = sums | {"where": {"strength": [last]}}
        change = f"Change in {measured}"
        metrics = [
            Metric("clean", f"Untouched {measured}", stats="strengths", top="clean", range=scores, **at_last),
            Metric("edited", f"At strength {last:g}", stats="strengths", top="edited", range=scores, **at_last),
            Metric("effect", change, stats="strengths", top="effect", **at_last),
            Metric(
                "random_effect",
                f"{change} from a random direction",
                stats="random",
                top="effect",
                depends=Depends(sampled="draw"),
                **at_last,
            ),
        ]
        edits = "; ".join(edit.description for edit in options.edits)
        edits = edits[0].upper() + edits[1:] if len(options.edits) < 3 else f"{len(options.edits)} edits together"
        curves: dict[str, Any] = {"table": "curves", "title": edits, "x": "strength"}
        curves |= {
            "controls": {"direction": ["random"]},
            "controls_label": f"Random directions (range of {options.random})",
        }
        title = f"{change}. {options.sign('the edit')}"
        leading = Leading(title=title, table="strengths", names=["strength"], value="effect", rows=8, in_order=True)
        return Presentation(
            name="intervene",
            title="Intervention",
            measures=f"{edits}. The {measured} is then measured again, at each strength.",
            reading=options.sign("the edit")
            + " A direction is special only if it does more than random ones of its length." * bool(options.random),
            metrics=metrics,
            headline=["effect"],
            leading=[leading] * (len(options.strengths) > 1),
            components=[Metric("effect", change, stats="strengths", top="effect", by=["strength"], **sums)],
            labels={"strength": "Strength", "edited": options.score_title, "effect": options.change_title},
            views=[
                Lines(
                    name="strengths", y="edited", footnote=options.sign("the edit", "A rise from strength 0"), **curves
                ),
                Lines(name="effects", y="effect", footnote=options.sign("the edit"), **curves),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        super().check(architecture)
        self.options.check(architecture)

    def check_input(self, units: Sequence[Unit], encoder: Encoder) -> None:
        self.options.check_input(units, encoder)

    def probe(self, context: Context) -> Probe:
        return SweepProbe(self.options, context)
