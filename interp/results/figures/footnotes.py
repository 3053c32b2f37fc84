"""What a figure says about its checkpoints. Each sentence must make sense to the reader of someone else's paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from interp.results.renaming import FROZEN
from interp.results.views import View

_CHANGES = {"live": "with its norms kept and", "dyt": "with Dynamic Tanh in place of its norms and"}


def _twin(label: str, entry: Mapping[str, Any]) -> str:
    change = _CHANGES.get(entry.get("norm_state", ""), "with its norms removed and")
    source = entry["twin"]["source"]["name"]
    if entry["twin"].get("control"):
        return f"{label} is a control: {source} with its norms kept, and noise in its weights that raises its loss."
    return f"{label} is {source} {change} its weights refitted (normscope recipe {entry['twin']['recipe']['name']})."


def checkpoint_footnotes(view: View, provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    # Under `by=`, a checkpoint appears once for each level, as "gpt2, plural".
    named = {label.rpartition(", ")[0] if "level" in entry else label: entry for label, entry in provenance.items()}
    twins = [_twin(label, entry) for label, entry in named.items() if entry.get("twin")]
    has_twin = any(entry.get("twin") and not entry["twin"].get("control") for entry in provenance.values())
    frozen = "Frozen norms divide each token by the σ that it had before the intervention."
    return [*twins, *[view.twin_caveat] * has_twin, *[frozen] * any(FROZEN in label for label in provenance)]


def is_zero_by_algebra(
    view: View, label: str, values: pd.DataFrame, provenance: Mapping[str, Mapping[str, Any]]
) -> bool:
    """Whether the view's reason for zeros applies to a checkpoint, and its values bear that out."""
    is_live = provenance.get(label, {}).get("norm_state", "live") == "live" and FROZEN not in label
    sizes = np.abs(values.to_numpy(float, na_value=np.nan))
    sizes = sizes[~np.isnan(sizes)]
    return bool(view.zero_by_algebra and not is_live and sizes.size and sizes.max() <= view.rounding)
