"""Labels for attention heads, such as "induction", printed as initials on a map of layers and heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.components import parse_head
from interp.errors import NormscopeError
from interp.results.contents import ResultContents

_COLUMNS = ["layer", "head", "behaviour"]


@dataclass(frozen=True)
class HeadLabels:
    table: pd.DataFrame  # checkpoint, layer, head, behaviour and initials.

    @property
    def key(self) -> str:
        """The footnote that spells the initials out."""
        meanings = self.table.drop_duplicates("behaviour").sort_values("initials")
        listed = ", ".join(f"{row.initials} {row.behaviour}" for row in meanings.itertuples())
        return f"Heads: {listed}." if listed else "No head has a label."


def _initials(names: list[str]) -> dict[str, str]:
    """The first letter of each name, or its words' first letters, or that and a number: whichever is still free."""
    chosen: dict[str, str] = {}
    for name in names:
        words = "".join(word[0] for word in name.upper().split())[:2]
        choices = [words[0], words, *(f"{words[0]}{number}" for number in range(2, len(names) + 2))]
        chosen[name] = next(choice for choice in choices if choice not in chosen.values())
    return chosen


def _from_result(given: ResultContents, provenance: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """A checkpoint takes the labels that were measured on its own weights, whatever it was called there."""
    if "behaviour" not in (heads := given.tables.get("heads", pd.DataFrame())):
        raise NormscopeError(f"head_labels takes a result of head_behaviour, and this is one of {given.analysis}.")
    measured = {entry["weights_hash"]: label for label, entry in given.provenance.items()}
    own = [
        heads[heads["checkpoint"] == measured[entry["weights_hash"]]].assign(checkpoint=label)
        for label, entry in provenance.items()
        if entry.get("weights_hash") in measured
    ]
    if not own:
        raise NormscopeError(
            f"head_labels was measured on {', '.join(given.provenance)}, and no checkpoint in this figure has those "
            "weights. Run analyses.head_behaviour on the checkpoints that the figure shows."
        )
    return pd.concat(own)


def labels_from(given: Any, provenance: Mapping[str, Mapping[str, Any]]) -> HeadLabels:
    """From a result of `analyses.head_behaviour`, a dict such as {"a9.h9": "name mover"}, or a DataFrame."""
    if isinstance(given, ResultContents):
        given = _from_result(given, provenance)
    elif isinstance(given, Mapping):
        given = pd.DataFrame([(*parse_head(head), name) for head, name in given.items()], columns=_COLUMNS)
    if not isinstance(given, pd.DataFrame) or not set(_COLUMNS) <= set(given):
        raise NormscopeError(
            'head_labels takes a result of analyses.head_behaviour, a dict such as {"a9.h9": "name mover"}, or a '
            "DataFrame with the columns layer, head and behaviour."
        )
    table = given.assign(behaviour=given["behaviour"].fillna("").astype(str).str.strip())
    table = table[table["behaviour"] != ""]
    if "checkpoint" not in table:
        table = table.merge(pd.DataFrame({"checkpoint": list(provenance)}), how="cross")
    initials = table["behaviour"].map(_initials(list(table["behaviour"].unique())))
    return HeadLabels(table[["checkpoint", *_COLUMNS]].assign(initials=initials))
