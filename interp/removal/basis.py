"""Which figures of a twin are findings, and which follow from algebra or from the way that it was made.

Each recipe declares one list, which is written into the manifest of every model that it makes. The first entry whose
patterns match an analysis and a metric gives that figure's basis.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Mark:
    analysis: str  # Both are patterns for `fnmatch`.
    metric: str
    basis: Literal["algebra", "built in", "measured"]
    why: str


MEASURED = (Mark("*", "*", "measured", ""),)

_NO_NORM = "No effect runs through a constant or frozen norm."
#: These hold in any model whose final norm is linear.
ALGEBRA = (
    Mark("direct_effect", "nmae*", "algebra", "With a constant or frozen final norm, DLA is the direct effect."),
    Mark("entropy_neurons", "norm_share", "algebra", _NO_NORM),
    Mark("self_repair", "repaired_by_norm", "algebra", _NO_NORM),
)
#: These need every other norm to be linear too.
ALGEBRA_THROUGHOUT = (
    Mark("patching", "share_norms", "algebra", _NO_NORM),
    Mark("attention_scores", "nmae", "algebra", "With constant norms, a sender's terms are its exact effect."),
)
#: For the figures that show apart what the neurons that a recipe added do.
ADDED_PART = Mark("*", "added_neurons*", "built in", "The recipe added these neurons to the MLPs.")

_COPIED = "The twin is trained to copy the original's predictions."
_FOLDED = "The recipe folds the norm's gain into the FF's weights."
REBUILT = (
    Mark("first_token_norms", "*", "built in", "The recipe takes the first token's huge vector out."),
    Mark("attention_sinks", "*", "built in", "The recipe rebuilds the original's attention sink."),
    Mark("sink_causes", "*", "built in", "The recipe takes out the huge vector and rebuilds the sink."),
    Mark("entropy_neurons", "loss", "measured", ""),
    Mark("entropy_neurons", "*", "built in", "The recipe adds neurons to the last MLP that set the temperature."),
    Mark("confidence", "entropy", "built in", _COPIED),
    Mark("confidence", "ece", "built in", _COPIED),
    Mark("norm_curves", "*", "built in", "The recipe chooses the curve that stands in each norm's place."),
    Mark("layer_similarity", "middle_flattened", "built in", "The first token's huge vector, which rules it, is gone."),
    Mark("ff_maps", "change_ff", "built in", _FOLDED),
    Mark("ff_maps", "change_ff_norm", "built in", _FOLDED),
    Mark("ff_maps", "mixing_ATBLN", "built in", _FOLDED),
)

NOISED = (Mark("confidence", "kl", "built in", "The control's noise is scaled to match the twin's KL."),)
