"""How `patching` is measured and presented."""

from collections.abc import Mapping
from typing import Any

from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.presentation import presentation_of
from analyses.questions.patching.probe import Patched
from interp.data.batches import Source
from interp.models.architecture.description import Architecture
from interp.patching.layout import tail_of
from interp.patching.metrics import check_text_metric, prompts_for, prompts_or_ioi, saved_name
from interp.results.presentation import Presentation
from interp.runner import Context, Options, Probe, Question


class Patching(Question):
    sharded = True

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.options: PatchingOptions = PatchingOptions(**vars(options))
        self.options.refuse_conflicts()

    @property
    def saved_options(self) -> dict[str, Any]:
        """An option that has no effect is saved as None, so that it cannot stop two results from being compared."""
        options = self.options
        return super().saved_options | {
            "metric": saved_name(options.setup.metric),
            "direction": options.direction if options.has_gap else None,
            "estimator": options.setup.estimators,
            "steps": options.steps if "integrated" in options.setup.estimators else None,
            "audit": options.audit if options.screen else None,
        }

    def source(self) -> Source:
        options, metric = self.options, self.options.setup.metric
        if options.setup.on_text:
            check_text_metric(metric)
            return options.corpus()
        prompts = prompts_or_ioi(options.pairs, options.prompts, options.seed)
        return prompts_for(prompts, metric, corrupt=options.has_gap)

    @property
    def presentation(self) -> Presentation:
        return presentation_of(self.options)

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("Patching")
        self.options.check(architecture)
        self.options.curved_metric |= bool(architecture.logit_cap)

    def probe(self, context: Context) -> Probe:
        self.options.curved_metric |= any(tail_of(unit, self.options.setup.metric) for unit in context.units)
        return Patched(self.options, context)
