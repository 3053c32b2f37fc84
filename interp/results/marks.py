"""Whether each figure of a summary is measured, holds by algebra, or is built in by a twin's recipe."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd

from interp.results.crossed import norms_of

NOT_RECORDED = "not recorded"
#: For each basis but "measured", the symbol that is printed beside a figure, and what it means.
MARKS = {
    "algebra": ("≡", "Holds by algebra, and so checks the method rather than the model."),
    "built in": ("†", "Built in by the recipe that made the checkpoint, wholly or in part, and so not a finding."),
}


#: Earlier recipes marked only the first of these FF-map metrics, though folding the norm's gain decides all three.
_FOLDED = ("change_ff", "change_ff_norm", "mixing_ATBLN")


def _marks(provenance: Mapping[str, Any]) -> Iterator[Mapping[str, str]]:
    for mark in [*provenance.get("marks", ()), *(provenance.get("twin") or {}).get("marks", ())]:
        is_folding = (mark["analysis"], mark["metric"]) == ("ff_maps", _FOLDED[0])
        yield from ({**mark, "metric": metric} for metric in (_FOLDED if is_folding else [mark["metric"]]))


def basis_of(provenance: Mapping[str, Any], analysis: str, metric: str) -> tuple[str, str]:
    """A figure's basis and the reason for it, from the first of the checkpoint's marks that matches."""
    for mark in _marks(provenance):
        is_void = mark["basis"] == "algebra" and norms_of(provenance) == "restored"  # Its norms are not constant.
        matches = fnmatchcase(analysis, mark["analysis"]) and fnmatchcase(metric.partition(" from ")[0], mark["metric"])
        if matches and not is_void:
            return mark["basis"], mark["why"]
    if provenance.get("twin") and "marks" not in provenance["twin"]:
        return NOT_RECORDED, "The twin was made before recipes listed what they build in."
    return "measured", ""


def basis_table(summary: pd.DataFrame, provenance: Mapping[str, Mapping[str, Any]], analysis: str) -> pd.DataFrame:
    figures = dict.fromkeys(zip(summary["checkpoint"], summary["metric"], strict=True))
    rows = [(label, metric, *basis_of(provenance[label], analysis, metric)) for label, metric in figures]
    return pd.DataFrame(rows, columns=["checkpoint", "metric", "basis", "why"])


def listed_with_and(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]


def mark_sentence(kind: str, why: str, checkpoints: Sequence[str], metrics: Sequence[str] = ()) -> str:
    """`metrics` names in words the figures that are meant, unless all are."""
    which = f": {'; '.join(metrics)}" if metrics else ""
    if kind == "algebra":
        return f"{MARKS[kind][0]} By algebra in {listed_with_and(checkpoints)}{which}. {why}"
    return f"{MARKS[kind][0]} Built into {listed_with_and(checkpoints)}, and so not a finding{which}. {why}"


def mark_notes(basis: pd.DataFrame, labels: Mapping[str, str]) -> list[str]:
    """One note for each reason. `labels` has each metric's name in words."""
    checkpoints: dict[tuple[str, str, tuple[str, ...]], list[str]] = {}
    marked = basis[basis["basis"].isin(list(MARKS))]
    for (label, kind, why), rows in marked.groupby(["checkpoint", "basis", "why"], sort=False):
        is_whole = len(rows) == (basis["checkpoint"] == label).sum()
        metrics = () if is_whole else tuple(labels.get(name, name) for name in rows["metric"])
        checkpoints.setdefault((kind, why, metrics), []).append(label)
    return [mark_sentence(kind, why, own, metrics) for (kind, why, metrics), own in checkpoints.items()]
