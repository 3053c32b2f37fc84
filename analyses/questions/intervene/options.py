"""What follows from the options of `intervene`, and all that it can refuse before any weights are read."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from analyses.intervention import Intervention
from interp.components import require_components
from interp.data.batches import Unit
from interp.data.encoder import Encoder
from interp.data.pairs import Pair, Prompts
from interp.data.positions import positions_at
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.patching.edited_runs import COMPONENT_SITES
from interp.patching.edits import Edit, MeanDifference, Replace
from interp.patching.mean_difference import FittingPairs
from interp.patching.metrics import scorable
from interp.patching.sites import SITES


class InterveneOptions(Intervention):
    edits: list[Edit]
    strengths: list[float]
    random: int
    reads_text_by_default = True

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        if not any(isinstance(edit, Replace) for edit in given["edits"]):
            given = given | {"ablation": "zero"}  # Nothing is replaced, and this one asks nothing of the input.
        if all(edit.vector is None for edit in given["edits"]):
            given = given | {"random": 0}
        return super().of(given)

    def __post_init__(self) -> None:
        if not self.edits:
            raise NormscopeError("Give edits=, such as [interp.Add(vector, layer=6)] or [interp.Replace('m0.n1457')].")
        super().__post_init__()

    @property
    def replaced_sites(self) -> set[str]:
        replacing = [edit for edit in self.edits if isinstance(edit, Replace)]
        of_parts = {COMPONENT_SITES[component.kind].name for edit in replacing for component in edit.components}
        return of_parts | {SITES[edit.site].name for edit in replacing if edit.site}

    @property
    def differences(self) -> list[MeanDifference]:
        return list(dict.fromkeys(edit.vector for edit in self.edits if isinstance(edit.vector, MeanDifference)))

    def fitting_pairs(self, difference: MeanDifference, encoder: Encoder) -> FittingPairs:
        unanswered = [{k: v for k, v in pair.items() if k not in ("answer", "wrong")} for pair in difference.pairs]
        prompts = Prompts(unanswered, encoder.context, None, self.bos is not False)
        units = prompts.needing("MeanDifference", corrupt=True, any_length=True).tokenise(encoder).units
        return FittingPairs([unit for unit in units if isinstance(unit, Pair)], difference.at)

    def check(self, architecture: Architecture) -> None:
        for edit in self.edits:
            require_components(edit.components, architecture)
            if edit.vector is None:
                continue
            SITES[edit.site].require(architecture)
            if edit.layers[-1] >= architecture.n_layers:
                raise UnsupportedError(
                    f"There is no layer {edit.layers[-1]}: the model has {architecture.n_layers}, counted from 0."
                )
            width = SITES[edit.site].width(architecture)
            if isinstance(edit.vector, np.ndarray) and len(edit.vector) != width:
                raise UnsupportedError(f"The vector has {len(edit.vector)} entries, but {edit.site} is {width} wide.")

    def check_input(self, units: Sequence[Unit], encoder: Encoder) -> None:
        """Refuse an input in which an edit has no place, or for which a mean difference has no pairs left."""
        fittings = [self.fitting_pairs(difference, encoder) for difference in self.differences]
        for unit in scorable(units):
            for edit in self.edits:
                positions_at(unit, edit.at)
            for fitting in fittings:
                fitting.fold(unit)
