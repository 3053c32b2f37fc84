"""A result with only the checkpoints that the user wants printed, under the names that the user wants."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.crossed import SUFFIXES

FROZEN = SUFFIXES["frozen"]


def new_labels(labels: Collection[str], names: Mapping[str, str]) -> dict[str, str]:
    """Each label's name. "gpt2 (frozen norms)" follows "gpt2" unless it has a name of its own."""
    for label in names:
        check_choice("checkpoint in names", label, labels)
    names = {label + end: name + end for label, name in names.items() for end in SUFFIXES.values()} | dict(names)
    chosen = {label: names.get(label, label) for label in labels}
    if len(set(chosen.values())) < len(chosen):
        raise NormscopeError(f"names gives two checkpoints the same name: {list(chosen.values())}.")
    return chosen


def renamed(result: ResultContents, names: Mapping[str, str]) -> ResultContents:
    """A copy that shares the result's numbers. It is for printing, and not for saving or comparing."""
    if not names:
        return result
    labels = new_labels(result.provenance, names)
    longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    whole_label = re.compile(rf"(?<![\w:/@.-])(?:{longest_first})(?![\w/@-]|[:.]\w)")

    def text(words: str) -> str:
        return whole_label.sub(lambda found: labels[found[0]], words)

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(**{key: rows[key].map(labels) for key in ("checkpoint", "baseline") if key in rows})

    named = copy.copy(result)
    named.summary, named.differences = table(result.summary), table(result.differences)
    named.basis = table(result.basis)
    named.tables = {name: table(rows) for name, rows in result.tables.items()}
    named.provenance = {labels[label]: entry for label, entry in result.provenance.items()}
    named.notes = [text(note) for note in result.notes]
    # Only the views that compare checkpoints have their labels in a title.
    views = [
        replace(view, title=text(view.title), labels={column: text(title) for column, title in view.labels.items()})
        for view in result._derived.views
    ]
    named._derived = replace(result._derived, views=views)
    return named


def narrowed(result: ResultContents, checkpoints: Collection[str]) -> ResultContents:
    """A copy for printing, with only these checkpoints. Without the baseline, the summary has no differences."""

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["checkpoint"].isin(checkpoints)].reset_index(drop=True) if "checkpoint" in rows else rows

    kept = copy.copy(result)
    kept.summary, kept.basis = table(result.summary), table(result.basis)
    kept.differences = table(result.differences[result.differences["baseline"].isin(checkpoints)])
    kept.tables = {name: table(rows) for name, rows in result.tables.items()}
    kept.provenance = {label: entry for label, entry in result.provenance.items() if label in checkpoints}
    return kept


def for_printing(result: ResultContents, names: Mapping[str, str], checkpoints: Sequence[str] | None) -> ResultContents:
    """Renamed and narrowed. A checkpoint may be asked for by its label or by its new name."""
    labels, named = new_labels(result.provenance, names), renamed(result, names)
    if checkpoints is None:
        return named
    known = {name: name for name in labels.values()} | labels
    for label in checkpoints:
        check_choice("checkpoint", label, known)
    return narrowed(named, [known[label] for label in checkpoints])
