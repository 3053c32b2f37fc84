"""One question of several checkpoints, in one call. Each function returns an `interp.Result`.

The names in `__all__` are the public interface. Submodules are internal, and may change.
"""

from typing import TYPE_CHECKING

from interp.lazy import lazy_exports

if TYPE_CHECKING:
    from analyses.questions.attention_sinks import attention_sinks
    from analyses.questions.benchmarks import benchmarks
    from analyses.questions.confidence import confidence
    from analyses.questions.custom import custom
    from analyses.questions.direct_effect import direct_effect
    from analyses.questions.entropy_neurons import entropy_neurons
    from analyses.questions.ff_maps import ff_maps
    from analyses.questions.first_token_norms import first_token_norms
    from analyses.questions.layer_finetuning import layer_finetuning
    from analyses.questions.layer_order import layer_order
    from analyses.questions.layer_similarity import layer_similarity
    from analyses.questions.norm_curves import norm_curves
    from analyses.questions.norm_placement import norm_placement
    from analyses.questions.norm_training import norm_training
    from analyses.questions.patching import patching

__all__ = [
    "attention_sinks",
    "benchmarks",
    "confidence",
    "custom",
    "direct_effect",
    "entropy_neurons",
    "ff_maps",
    "first_token_norms",
    "layer_finetuning",
    "layer_order",
    "layer_similarity",
    "norm_curves",
    "norm_placement",
    "norm_training",
    "patching",
]

__getattr__, __dir__ = lazy_exports(__name__, {name: f"questions.{name}" for name in __all__})
