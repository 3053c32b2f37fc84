"""How `patching` is measured and presented."""

import hashlib
from collections.abc import Mapping
from typing import Any

from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.presentation import presentation_of
from analyses.questions.patching.probe import Patched
from interp.data.batches import Source
from interp.data.tasks.ioi import BuiltInPrompts, ioi
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.results.presentation import Presentation
from interp.runner import Context, Options, Probe, Question


def _fingerprint(function: Any) -> str:
    """Tells two functions of one name apart, so that `compare` does not take their results for one metric's."""
    parts = [function]
    if code := getattr(function, "__code__", None):
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = [code.co_code, code.co_consts, code.co_names, function.__defaults__, closure]
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name} ({hashlib.sha256(repr(parts).encode()).hexdigest()[:8]})"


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
            "metric": _fingerprint(options.metric) if callable(options.metric) else options.metric,
            "estimator": options.setup.estimators,
            "steps": options.steps if "integrated" in options.setup.estimators else None,
            "audit": options.audit if options.screen else None,
        }

    def source(self) -> Source:
        if self.options.pairs is None:
            given = self.options.prompts(ioi(1))  # For its checks and defaults.
            return BuiltInPrompts([], given.max_tokens, given.max_docs, given.bos, seed=self.options.seed)
        source = self.options.prompts(self.options.pairs)
        if missing := [number for number, pair in enumerate(source.pairs) if "corrupt" not in pair]:
            raise NormscopeError(
                f"Pair {missing[0]} has no 'corrupt' prompt, which patching needs. Pairs without one: {len(missing)}."
            )
        return source

    @property
    def presentation(self) -> Presentation:
        return presentation_of(self.options)

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("Patching")
        self.options.check(architecture)

    def probe(self, context: Context) -> Probe:
        return Patched(self.options, context)
