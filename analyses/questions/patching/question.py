"""How `patching` is measured and presented."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from analyses.intervention import InterventionQuestion
from analyses.questions.patching.alignment import example_of
from analyses.questions.patching.neurons import NeuronProbe
from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.presentation import presentation_of
from analyses.questions.patching.probe import PatchingProbe
from interp.data.batches import Unit
from interp.data.encoder import Encoder
from interp.models.architecture.description import Architecture
from interp.patching.layout import tail_of
from interp.results.presentation import Presentation
from interp.runner import Context, Probe


class PatchingQuestion(InterventionQuestion):
    options: PatchingOptions
    aligns_prompts = True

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
        return presentation_of(self.options)

    def check(self, architecture: Architecture) -> None:
        super().check(architecture)
        self.options.check(architecture)
        if architecture.logit_cap:
            self.options = replace(self.options, curved_metric=True)

    def check_input(self, units: Sequence[Unit], encoder: Encoder) -> None:
        options = self.options
        curved = options.curved_metric or any(tail_of(unit, options.metric) for unit in units)
        self.options = replace(options, curved_metric=curved, example=options.example or example_of(units, encoder))

    def probe(self, context: Context) -> Probe:
        return (NeuronProbe if self.options.on_neurons else PatchingProbe)(self.options, context)
