"""What a figure says about its checkpoints. Each sentence must make sense to the reader of someone else's paper."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from interp.files import public_name
from interp.results.contents import ResultContents
from interp.results.crossed import norms_of, plain_label
from interp.results.marks import MARKS, NOT_RECORDED, basis_of, listed_with_and, mark_sentence
from interp.results.views import View, value_columns

_CHANGES = {"live": "with its norms kept and", "dyt": "with Dynamic Tanh in place of its norms and"}
_CHANGED_NORMS = {
    "frozen": "Frozen norms divide each token by the σ that it had before the intervention.",
    "restored": "Restored norms also divide each token by its σ after the intervention over its σ before.",
}


@dataclass(frozen=True)
class FigureBasis:
    """What in a figure is not measured."""

    symbols: Mapping[str, str] = field(default_factory=dict)  # For each checkpoint of which that holds throughout.
    sentences: tuple[str, ...] = ()


def _without_level(label: str, entry: Mapping[str, Any]) -> str:
    """Under `by=`, a checkpoint appears once for each level, as "gpt2, plural"."""
    return label.rpartition(", ")[0] if "level" in entry else label


def _metrics(view: View, result: ResultContents, entry: Mapping[str, Any]) -> list[str]:
    """The metrics whose basis a view has in one checkpoint. A mark's pattern can match a column that is no metric."""
    if view.metrics is not None:
        return list(view.metrics)
    in_summary, columns = list(result.basis["metric"].unique()), value_columns(view)
    if named := [column for column in columns if column in in_summary]:
        return named
    if columns and all(basis_of(entry, result.analysis, column)[0] != "measured" for column in columns):
        return columns
    return in_summary


def figure_basis(view: View, result: ResultContents, provenance: Mapping[str, Mapping[str, Any]]) -> FigureBasis:
    """The marks of a view's checkpoints. One that is marked in only some metrics has a sentence, but no symbol."""
    symbols, labels = {}, {**view.labels, **result._metric_labels}
    checkpoints: dict[tuple[str, str, tuple[str, ...]], dict[str, None]] = defaultdict(dict)
    for label, entry in provenance.items():
        found: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in _metrics(view, result, entry):
            analysis, _, metric = name.rpartition("/")
            found[basis_of(entry, analysis or result.analysis, metric)].append(labels.get(metric, metric))
        is_whole = len({kind for kind, _ in found}) == 1
        for (kind, why), metrics in found.items():
            checkpoints[kind, why, () if is_whole else tuple(metrics)][_without_level(label, entry)] = None
            if is_whole and kind in MARKS:
                symbols[label] = MARKS[kind][0]
    sentences = []
    for (kind, why, named), own in checkpoints.items():
        if kind == "algebra" and named:  # The figure shows more than the identity, so only the reason is given.
            sentences.append(f"By algebra in {listed_with_and(list(own))}: {why[:1].lower()}{why[1:]}")
        elif kind in MARKS:
            sentence = mark_sentence(kind, why, list(own), named)
            sentences.append(sentence.removeprefix(f"{MARKS[kind][0]} ") if named else sentence)
        elif kind == NOT_RECORDED:
            sentences += [f"The recipe of {x} may build this in, and did not record whether it does." for x in own]
    return FigureBasis(symbols, tuple(sentences))


def _twin(label: str, entry: Mapping[str, Any]) -> str:
    change = _CHANGES.get(entry.get("norm_state", ""), "with its norms removed and")
    source = public_name(entry["twin"]["source"]["name"])
    if entry["twin"].get("control"):
        return f"{label} is a control: {source} with its norms kept, and noise in its weights that raises its loss."
    refitted = "its weights widened and refitted" if entry["twin"].get("added_neurons") else "its weights refitted"
    return f"{label} is {source} {change} {refitted} (normscope recipe {entry['twin']['recipe']['name']})."


def checkpoint_footnotes(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    named = {plain_label(_without_level(label, entry), entry): entry for label, entry in provenance.items()}
    twins = [_twin(label, entry) for label, entry in named.items() if entry.get("twin")]
    used = set(map(norms_of, provenance.values()))
    return [*twins, *(sentence for norms, sentence in _CHANGED_NORMS.items() if norms in used)]


def is_zero_by_algebra(
    view: View, label: str, values: pd.DataFrame, provenance: Mapping[str, Mapping[str, Any]]
) -> bool:
    """Whether the view's reason for zeros applies to a checkpoint, and its values bear that out."""
    entry = provenance.get(label, {})
    responds = {"live": entry.get("norm_state", "live") == "live", "frozen": False, "restored": True}[norms_of(entry)]
    sizes = np.abs(values.to_numpy(float, na_value=np.nan))
    sizes = sizes[~np.isnan(sizes)]
    return bool(view.zero_by_algebra and not responds and sizes.size and sizes.max() <= view.rounding)
