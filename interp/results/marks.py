"""Whether each figure of a summary is measured, holds by algebra, or is built in by a twin's recipe."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd

#: For each basis but "measured", the symbol that is printed beside a figure, and what it means.
MARKS = {
    "algebra": ("≡", "Holds by algebra, and so checks the method rather than the model."),
    "built in": ("†", "Built in by the recipe that made the checkpoint, wholly or in part, and so not a finding."),
}


def basis_of(provenance: Mapping[str, Any], analysis: str, metric: str) -> tuple[str, str]:
    """A figure's basis and the reason for it, from the first of the checkpoint's marks that matches."""
    twin = provenance.get("twin") or {}
    for mark in [*provenance.get("marks", ()), *twin.get("marks", ())]:
        if fnmatchcase(analysis, mark["analysis"]) and fnmatchcase(metric.partition(" from ")[0], mark["metric"]):
            return mark["basis"], mark["why"]
    return ("not recorded", "The twin was made before recipes listed what they build in.") if twin else ("measured", "")


def basis_table(summary: pd.DataFrame, provenance: Mapping[str, Mapping[str, Any]], analysis: str) -> pd.DataFrame:
    figures = dict.fromkeys(zip(summary["checkpoint"], summary["metric"], strict=True))
    rows = [(label, metric, *basis_of(provenance[label], analysis, metric)) for label, metric in figures]
    return pd.DataFrame(rows, columns=["checkpoint", "metric", "basis", "why"])


def mark_notes(basis: pd.DataFrame) -> list[str]:
    """One note for each checkpoint and reason."""
    metrics: dict[tuple[str, str, str], list[str]] = {}
    for label, metric, kind, why in basis.itertuples(index=False):
        if kind in MARKS:
            metrics.setdefault((label, kind, why), []).append(metric)
    return [
        f"{MARKS[kind][0]} {'By algebra in' if kind == 'algebra' else 'Built into'} {label}: {', '.join(names)}. {why}"
        for (label, kind, why), names in metrics.items()
    ]
