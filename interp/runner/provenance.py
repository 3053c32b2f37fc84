"""Where a checkpoint's numbers came from, and what to know before quoting them."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from interp.data.batches import Tokenised
from interp.files import public_name
from interp.measures.written import added_neurons
from interp.models.architecture.changed_norms import NormMode, is_linear
from interp.models.lens.model import Model
from interp.removal import basis

_PACKAGES = ("normscope", "transformer-lens", "transformers", "torch", "numpy")
_version = cache(version)
_COUNTED_TWICE = (
    "The twin's last MLP already imitates the final norm's 1/σ, so restoring that norm counts a part of its response "
    "twice."
)
_HOOKS_ARE_UNTOUCHED = (
    "Your hooks are a part of the untouched run, so the norms respond to them in the same way in every column, and "
    "columns that agree do not show that the norms play no part. To measure that, make the change with "
    "analyses.intervene."
)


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
    dtype, hooks, twin = str(model.stored_dtype).removeprefix("torch."), model.hooked, model.origin.twin
    notes = list(tokenised.notes)
    if model.stored_dtype.itemsize < 4:
        notes.append(f"The weights are in {dtype}. Every number was computed from them in float32.")
    bos = model.encoder.tokenizer.bos_token_id
    if model.architecture.family.needs_bos and any(unit.tokens[0] != bos for unit in tokenised.units):
        notes.append(
            f"{model.architecture.name} is trained with a BOS token first, and this input has none. Its predictions "
            "are poor without one."
        )
    if hooks:
        notes.append(f"The model ran with your hooks on {some(hooks)}.")
    return {
        "name": public_name(model.origin.name),
        "revision": model.origin.revision,
        "weights_hash": model.weights_hash,
        "family": model.architecture.name,
        "shape": [model.n_layers, model.n_heads, model.d_model],
        "norm_state": model.norm_state,
        "epsilon": max(norm.epsilon for norm in model.norms.values()),
        "recipe": twin and twin["recipe"]["name"],
        "twin": twin and without_paths(twin),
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


def without_paths(value: Any) -> Any:
    """JSON values, with each absolute path cut to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [without_paths(entry) for entry in value]
    return public_name(value) if isinstance(value, str) else value


def of_run(record: dict[str, Any], model: Model, norms: NormMode) -> dict[str, Any]:
    """A checkpoint's record for one run, with the figures that hold by algebra because that run's norms are linear."""
    linear = {name: is_linear(norm, norms) for name, norm in model.norms.items()}
    final, throughout = linear.get("ln_final", False), all(linear.values())
    marks = [asdict(mark) for mark in (*basis.ALGEBRA * final, *basis.ALGEBRA_THROUGHOUT * throughout)]
    marks += [asdict(basis.ADDED_PART)] if added_neurons(record["twin"]) else []
    record = record | {"date": today(), "marks": marks} | ({} if norms == "live" else {f"{norms}_norms": True})
    if norms != "live" and record["hooks"]:
        record["notes"] = [*record["notes"], _HOOKS_ARE_UNTOUCHED]
    if norms == "restored" and (twin := record["twin"]):
        kept = [mark for mark in twin.get("marks", ()) if mark["basis"] != "algebra"]
        record["twin"] = twin | {"marks": kept}
        if any(mark["analysis"] == "entropy_neurons" and mark["basis"] == "built in" for mark in kept):
            record["notes"] = [*record["notes"], _COUNTED_TWICE]
    return record


def today() -> str:
    return datetime.now(UTC).date().isoformat()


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
