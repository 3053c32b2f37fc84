"""How `patching` is measured and presented."""

from dataclasses import replace
from typing import Any

from analyses.intervention import InterventionQuestion
from analyses.questions.patching.neurons import NeuronProbe
from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.presentation import presentation_of
from analyses.questions.patching.probe import PatchingProbe
from interp.models.architecture.description import Architecture
from interp.patching.layout import tail_of
from interp.results.presentation import Presentation
from interp.runner import Context, Probe


class PatchingQuestion(InterventionQuestion):
    options: PatchingOptions
    aligns_prompts = True
    curved_metric = False  # See `PatchingOptions`. It is known only once the checkpoints are.

    @property
    def own(self) -> dict[str, Any]:
        options = self.options
        return super().own | {
            "direction": options.direction if options.has_gap else None,
            "estimator": options.setup.estimators,
            "steps": options.steps if "integrated" in options.setup.estimators else None,
            "audit": options.audit if options.screen else None,
        }

    @property
    def presentation(self) -> Presentation:
        return presentation_of(replace(self.options, curved_metric=self.curved_metric))

    def check(self, architecture: Architecture) -> None:
        super().check(architecture)
        self.options.check(architecture)
        self.curved_metric |= bool(architecture.logit_cap)

    def probe(self, context: Context) -> Probe:
        self.curved_metric |= any(tail_of(unit, self.options.metric) for unit in context.units)
        kind = NeuronProbe if self.options.on_neurons else PatchingProbe
        return kind(replace(self.options, curved_metric=self.curved_metric), context)
