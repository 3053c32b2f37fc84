"""Where a checkpoint's numbers came from, and what to know before quoting them."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from interp.data.batches import Tokenised
from interp.models.lens.model import Model

_PACKAGES = ("normscope", "transformer-lens", "transformers", "torch", "numpy")
_version = cache(version)


def inputs_table(tokenised: Tokenised) -> pd.DataFrame:
    """A row for each unit, with its group if any unit has one, and the user's extra columns."""
    table = tokenised.table()[["unit", "hash", "tokens", "text"]]
    if any(unit.group is not None for unit in tokenised.units):
        table["group"] = [unit.group for unit in tokenised.units]
    if not any(unit.extras for unit in tokenised.units):
        return table
    taken = {*table, "group", "checkpoint"}
    return table.join(tokenised.extras().rename(columns=lambda x: f"input_{x}" if x in taken else x), on="unit")


def record(model: Model, tokenised: Tokenised, units: pd.DataFrame, seed: int) -> dict[str, Any]:
    dtype, hooks, twin = str(model.dtype).removeprefix("torch."), model.hooked, model.origin.twin
    notes = list(tokenised.notes)
    if model.dtype.itemsize < 4:
        notes.append(f"The model ran in {dtype}, whose rounding can be larger than a small effect. Prefer float32.")
    if hooks:
        notes.append(f"The model ran with your hooks on {some(hooks)}.")
    return {
        "name": model.origin.name,
        "revision": model.origin.revision,
        "weights_hash": model.weights_hash,
        "family": model.architecture.name,
        "norm_state": model.norm_state,
        "epsilon": max(norm.epsilon for norm in model.norms.values()),
        "recipe": twin and twin["recipe"]["name"],
        "twin": twin,
        "hooks": hooks,
        "hooked_run": uuid.uuid4().hex if hooks else None,
        "token_hash": hashlib.sha256(" ".join(sorted(units["hash"])).encode()).hexdigest(),
        "inputs": len(units),
        "tokens": int(units["tokens"].sum()),
        **tokenised.record,
        "seed": seed,
        "dtype": dtype,
        "device": str(model.device),
        "versions": versions(),
        "notes": notes,
    }


def versions() -> dict[str, str]:
    return {package: _version(package) for package in _PACKAGES}


def some(items: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def overflow_notes(stats: Mapping[str, pd.DataFrame], noun: str) -> list[str]:
    units: set[int] = set()
    for table in stats.values():
        units.update(table["unit"][~np.isfinite(table.select_dtypes(np.float64)).all(axis=1)])
    if not units:
        return []
    return [f"The model overflowed on {noun} {some(sorted(units))}. Means that include it are not finite."]
