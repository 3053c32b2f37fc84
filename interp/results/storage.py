"""A result on disk: `result.json` and Parquet tables. docs/contributors/formats.md describes the format."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import NormscopeError
from interp.files import UNFINISHED, check_writable, is_vacant, staged, sweep, updated
from interp.results.comparison import Comparison, Measurements
from interp.results.contents import ResultContents, stack
from interp.results.migrations import METRIC_LISTS, upgraded
from interp.results.parquet_files import read_table, write_pieces, write_table
from interp.results.presentation import AbsoluteSums, Depends, Leading, Metric, Presentation
from interp.results.ranges import Range
from interp.results.views import KINDS, View

FORMAT = 3
INDEX = "result.json"
_ROWS_AT_ONCE = 100_000


def _index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        sweep(folder)  # A save that was killed while it moved its files in can be finished.
    if not (folder / INDEX).is_file():
        inner = sorted(str(path.parent) for path in folder.glob(f"*/{INDEX}"))
        hint = f" Choose one of: {', '.join(inner)}." if inner else ""
        raise NormscopeError(f"{folder} is not a saved result: it has no {INDEX}.{hint}")
    try:
        index = json.loads((folder / INDEX).read_bytes())
        version = index["format"]
        if type(version) is int and version > FORMAT:
            raise NormscopeError(
                f"{folder / INDEX} has format {version}, and this normscope reads up to {FORMAT}. Upgrade it."
            )
        if version not in range(1, FORMAT + 1) or not isinstance(index["analysis"], str) or not _files(index):
            raise ValueError(f"format {version!r:.40}")
    except NormscopeError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise NormscopeError(f"{folder / INDEX} is damaged, or is not normscope's: {error!r:.200}.") from None
    return index


def _files(index: Mapping[str, Any]) -> set[str]:
    names = [name for entry in index["checkpoints"] for name in entry["files"]] + index["derived"]["files"]
    return {INDEX, *(Path(f"{name}.parquet").name for name in names)}


def check_destination(folder: Path, analysis: str) -> set[str]:
    """Refuse a folder unless it is vacant or holds an earlier result of this analysis. Returns that result's files."""
    sweep(folder)
    vacant = is_vacant(folder) or [*folder.glob("*")] == [folder / UNFINISHED]
    if not vacant and not (folder / INDEX).is_file():
        raise NormscopeError(f"{folder} already exists and is not a saved result. Choose a new or empty folder.")
    check_writable(folder)
    if vacant:
        return set()
    index = _index(folder)
    if index["analysis"] != analysis:
        raise NormscopeError(
            f"{folder} holds a result of {index['analysis']}, which one of {analysis} would replace. "
            "Choose another folder, or delete that one."
        )
    return _files(index)


def remove(folder: Path) -> None:
    """Delete a saved result's own files, and its folder if nothing else is in it."""
    for name in sorted(_files(_index(folder)), key=lambda name: name != INDEX):
        (folder / name).unlink(missing_ok=True)
    if is_vacant(folder):
        folder.rmdir()


def _saved_views(views: list[View]) -> list[dict[str, Any]]:
    kinds = {kind: name for name, kind in KINDS.items()}
    return [{"kind": kinds[type(view)], **asdict(view)} for view in views]


def _read_views(saved: list[dict[str, Any]]) -> list[View]:
    return [KINDS[view.pop("kind")](**view) for view in saved]


def _saved_metric(metric: Metric) -> dict[str, Any]:
    """JSON has no infinity, so a range leaves out an end that is open."""
    limits = {key: value for key, value in asdict(metric.range).items() if math.isfinite(value)}
    return asdict(metric) | {"range": limits}


def _read_metric(saved: dict[str, Any]) -> Metric:
    parts: dict[str, Any] = {"range": Range(**saved["range"]), "depends": Depends(**saved["depends"])}
    if isinstance(saved.get("across"), dict):
        parts["across"] = AbsoluteSums(**saved["across"])
    return Metric(**saved | parts)


def _write_stacked(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """The checkpoints' tables of one name, under a `checkpoint` column. Large ones are not copied to be joined."""
    first = next(iter(tables.values()))
    numeric = all(table.dtypes.equals(first.dtypes) for table in tables.values()) and all(
        dtype.kind in "biuf" for dtype in first.dtypes
    )
    if len(first) < _ROWS_AT_ONCE or not numeric:
        write_table(path, stack({label: {"": table} for label, table in tables.items()})[""])
        return
    pieces = (
        stack({label: {"": table[start : start + _ROWS_AT_ONCE]}})[""]
        for label, table in tables.items()
        for start in range(0, len(table), _ROWS_AT_ONCE)
    )
    write_pieces(path, pieces)


def write(folder: Path, result: ResultContents) -> Path:
    presentation, parts, derived = result._presentation, result._parts, result._derived
    replaced = check_destination(folder, presentation.name)
    own = {
        label: {"inputs": part.units, **part.tables, **{f"stats.{name}": rows for name, rows in part.stats.items()}}
        for label, part in parts.items()
    }
    shared = {"summary": derived.summary, "differences": derived.differences, **derived.tables}
    metrics = {key: [_saved_metric(x) for x in getattr(presentation, key)] for key in METRIC_LISTS}
    index = {
        "format": FORMAT,
        "analysis": presentation.name,
        "options": result.options,
        "defaults": result._defaults,
        "checkpoints": [
            {"label": label, "provenance": part.provenance, "files": list(own[label])} for label, part in parts.items()
        ],
        "derived": {"files": list(shared), "views": _saved_views(derived.views), "notes": derived.notes},
        "presentation": asdict(presentation) | metrics | {"views": _saved_views(presentation.views)},
    }
    with updated(folder, INDEX, replaced) if folder.exists() else staged(folder) as scratch:
        scratch.mkdir(exist_ok=True)
        for name in dict.fromkeys(name for tables in own.values() for name in tables):
            _write_stacked(scratch / f"{name}.parquet", {label: x[name] for label, x in own.items() if name in x})
        for name, table in shared.items():
            write_table(scratch / f"{name}.parquet", table)
        (scratch / INDEX).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    return folder


def read(folder: Path) -> tuple[Presentation, dict[str, Any], dict[str, Measurements], Comparison, dict[str, Any]]:
    index = _index(folder)
    try:
        index = upgraded(index)
        frames = {Path(file).stem: read_table(folder / file) for file in _files(index) - {INDEX}}
        parts = {}
        for entry in index["checkpoints"]:
            own = {name: _unstack(frames[name], entry["label"]) for name in entry["files"]}
            stats = {name.removeprefix("stats."): own.pop(name) for name in list(own) if name.startswith("stats.")}
            parts[entry["label"]] = Measurements(entry["provenance"], own.pop("inputs"), stats, own)
        shared = {name: frames[name] for name in index["derived"]["files"]}
        views = _read_views(index["derived"]["views"])
        derived = Comparison(shared.pop("summary"), shared.pop("differences"), shared, views, index["derived"]["notes"])
        saved = index["presentation"]
        metrics = {key: [_read_metric(x) for x in saved.get(key, [])] for key in METRIC_LISTS}
        leading = [Leading(**x) for x in saved.get("leading", [])]
        presentation = Presentation(**saved | metrics | {"views": _read_views(saved["views"]), "leading": leading})
        return presentation, index["options"], parts, derived, index["defaults"]
    except (OSError, KeyError, TypeError, AttributeError) as error:
        raise NormscopeError(
            f"{folder / INDEX} or a table beside it is damaged, or was saved by a later normscope: {error}"
        ) from None


def _unstack(table: pd.DataFrame, label: str) -> pd.DataFrame:
    return table[table["checkpoint"] == label].drop(columns="checkpoint").reset_index(drop=True)
