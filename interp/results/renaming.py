"""A result under the names that the user wants printed for its checkpoints."""

import copy
import re
from collections.abc import Collection, Mapping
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
