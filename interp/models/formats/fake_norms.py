"""Training checkpoints of Baroni et al.'s code (github.com/submarat/removing-layer-norm), in pytorch_model.bin.

Their config.json is the original's. Beside each norm's weight they store whether it has been removed, and the constant
σ̄ that it then divides by. transformers ignores both, and would run live norms on weights that were trained without.
They are read as the authors' export reads them: ε becomes 1e12, and each gain is multiplied by √ε / σ̄.
"""

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp.errors import NormscopeError

LN_FREE_EPSILON = 1e12
_SCALE = ".average_std_buffer"


def _tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """Mapped, so that only what is used is read. A damaged file is left for the model's loader to report."""
    found: dict[str, Tensor] = {}
    for file in files:
        with suppress(pickle.UnpicklingError, RuntimeError, OSError, TypeError, ValueError):
            if file.suffix == ".bin" and zipfile.is_zipfile(file):
                found |= torch.load(file, "cpu", weights_only=True, mmap=True)
    return found


def stored_scales(files: Iterable[Path], name: str) -> dict[str, float | None]:
    """For each norm of such a checkpoint, by its path, σ̄ or None if it is live. Empty for any other checkpoint."""
    stored = _tensors(files)
    norms = [key.removesuffix(_SCALE) for key in stored if key.endswith(_SCALE)]
    if not all(f"{norm}.is_fake" in stored for norm in norms):
        return {}
    # GPT-2's first norm is removed in two steps: for queries and keys, and then for values.
    flags = [f"{norm}.is_fake" for norm in norms] + [f"{x}.attn_v_is_fake" for x in norms if x.endswith(".ln_1")]
    removed = [bool(stored[flag]) for flag in flags if flag in stored]
    if any(removed) and not all(removed):
        raise NormscopeError(
            f"{name} was saved while its norms were being removed, after {sum(removed)} of {len(removed)} steps of the "
            "schedule. Choose a checkpoint from before the first step, or from after the last."
        )
    return {norm: float(stored[norm + _SCALE].flatten()[-1]) if any(removed) else None for norm in norms}


@torch.no_grad()
def fold_scales(module: Any, scales: Mapping[str, float | None]) -> None:
    """Put each removed norm's σ̄ into its gain, in a model whose ε is already `LN_FREE_EPSILON`."""
    for path, scale in scales.items():
        if scale is not None:
            module.get_submodule(path).weight.mul_(LN_FREE_EPSILON**0.5 / scale)
