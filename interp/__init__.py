"""Load checkpoints with and without LayerNorm, read text, and open saved results.

The names in `__all__` are the public interface. Submodules are internal, and may change.
"""

from typing import TYPE_CHECKING

from interp.lazy import lazy_exports

if TYPE_CHECKING:
    from interp.data.pairs import read_pairs
    from interp.data.tasks.ioi import ioi
    from interp.data.texts import read_texts
    from interp.errors import NormscopeError
    from interp.layer_plans.plan import Plan
    from interp.loading.checkpoints import load
    from interp.loading.converted import save_converted
    from interp.loading.describe import describe
    from interp.loading.remove import fold_norms, remove_norm
    from interp.models.architecture.dyt import DyT
    from interp.models.architecture.to_dyt import to_dyt
    from interp.results.result import Result, compare, load_result

__all__ = [
    "DyT",
    "NormscopeError",
    "Plan",
    "Result",
    "compare",
    "describe",
    "fold_norms",
    "ioi",
    "load",
    "load_result",
    "read_pairs",
    "read_texts",
    "remove_norm",
    "save_converted",
    "to_dyt",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "DyT": "models.architecture.dyt",
        "NormscopeError": "errors",
        "Plan": "layer_plans.plan",
        "Result": "results.result",
        "compare": "results.result",
        "describe": "loading.describe",
        "fold_norms": "loading.remove",
        "ioi": "data.tasks.ioi",
        "load": "loading.checkpoints",
        "load_result": "results.result",
        "read_pairs": "data.pairs",
        "read_texts": "data.texts",
        "remove_norm": "loading.remove",
        "save_converted": "loading.converted",
        "to_dyt": "models.architecture.to_dyt",
    },
)
