"""A result of `explore` as one interactive page. The page holds its data and its script, so it needs no server."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from interp.results.contents import ResultContents
from interp.results.marks import MARKS, basis_of, mark_sentence
from interp.results.text import report_text
from interp.results.text.html import TEMPLATES
from interp.results.text.prose import visible

_STEPS = 65_535  # Attention is stored in 16 bits, as the square root of its share of the head's largest value.
#: For each panel, the analyses and metrics whose basis holds for a part of it, and that part in words.
_BASES = {
    "predictions": [("confidence", "entropy", "how close these are to the original's")],
    "shares": [
        ("direct_effect", "nmae", "each share is exact"),
        ("entropy_neurons", "total_effect", "how the last MLP sets confidence"),
    ],
    "attention": [("attention_sinks", "sink_rate", "attention to the first token")],
    "terms": [("attention_scores", "nmae", "the split is exact")],
    "norms": [("first_token_norms", "first_norm_peak", "the first token's norm")],
}
_HELD = "The split holds each norm's σ fixed. analyses.attention_scores measures what that misses."
_FLAT = (
    "Its early rows are flat because it has no live final norm, which would scale a short early residual up. That says "
    "nothing of what those layers hold."
)


def serves(result: ResultContents) -> bool:
    return result.analysis == "explore" and "shares" in result.tables


def _packed(values: Any, kind: str) -> str:
    return base64.b64encode(np.asarray(values).astype(kind).tobytes()).decode()


def _floats(values: pd.Series) -> str:
    return _packed(values.to_numpy(float, na_value=np.nan), "<f4")


def _attention(rows: pd.DataFrame, heads: int, count: int) -> dict[str, Any]:
    """The cells in the table's order. `starts` gives where each of the `count` heads' cells begin."""
    head = rows["layer"].to_numpy(int) * heads + rows["head"].to_numpy(int)
    found = {"starts": np.searchsorted(head, np.arange(count + 1)).tolist()}
    found |= {name: _packed(rows[name], "<u2") for name in ("query", "key")}
    for name in ("weight", "weighted_norm"):
        values, largest = np.nan_to_num(rows[name].to_numpy(float), posinf=0), np.zeros(count)
        np.maximum.at(largest, head, values)
        shares = np.sqrt(np.maximum(values, 0) / np.where(largest > 0, largest, 1)[head])
        found[name] = {"largest": largest.tolist(), "steps": _packed(np.rint(_STEPS * shares), "<u2")}
    return found


def _coded(names: pd.Series) -> dict[str, Any]:
    """A column of texts, most of which repeat."""
    codes, distinct = pd.factorize(names)
    return {"names": [*map(visible, distinct)], "codes": _packed(codes, "<u4")}


def _inside(own: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    """What heads write, and their scores' terms. A result that an earlier version saved has neither."""
    found: dict[str, Any] = {}
    for name, places, texts, value in (
        ("writes", ["position"], ["component", "token"], "logit"),
        ("terms", ["layer", "head", "query", "key"], ["query_sender", "key_sender"], "value"),
    ):
        rows = own.get(name, pd.DataFrame(columns=[*places, *texts, value]))
        found[name] = {column: _packed(rows[column], "<u2") for column in places}
        found[name] |= {column: _coded(rows[column]) for column in texts} | {"value": _floats(rows[value])}
    return found


def _footnotes(label: str, entry: Mapping[str, Any], has_added: bool) -> dict[str, list[str]]:
    """For each panel, what in it is no finding about this checkpoint. A marked sentence starts with its mark."""
    found: dict[str, list[str]] = defaultdict(list)
    for panel, figures in _BASES.items():
        for analysis, metric, part in figures:
            kind, why = basis_of(entry, analysis, metric)
            if kind in MARKS:
                found[panel].append(mark_sentence(kind, why, [label], [part]))
    if basis_of(entry, "direct_effect", "nmae")[0] == "algebra" or entry["norm_state"] not in ("live", "mixed"):
        found["lens"].append(_FLAT)
    if entry["norm_state"] in ("live", "mixed"):
        found["terms"].append(_HELD)
    if has_added:
        added = f"{MARKS['built in'][0]} The recipe added neurons to each MLP to do the norms' work."
        found["shares"].append(f"{added} They have the column †.")
        found["terms"].append(f"{added} Here an MLP includes them.")
    return found


def _about(entry: dict[str, Any]) -> str:
    norms = "no" if entry["norm_state"] == "absent" else report_text.norms_in_words(entry)
    revision = f", revision {entry['revision'][:12]}" if entry.get("revision") else ""
    return f"{entry['family']}, {norms} norms{revision}"


def _call(result: ResultContents) -> str:
    prompts = result.tables["prompt"]["text"].tolist() if "prompt" in result.tables else []
    return "\n".join([*(f"prompt = {text}" for text in prompts[:1]), report_text.call(result)])


def _checkpoint(result: ResultContents, label: str, colour: str) -> dict[str, Any]:
    own = {name: table[table["checkpoint"] == label] for name, table in result.tables.items()}
    tokens, candidates, lens, parts = (own[name] for name in ("tokens", "predictions", "lens", "contributions"))
    layers, heads = int(parts["layer"].max()) + 1, int(parts["head"].max()) + 1
    components = own["shares"]["component"][: len(own["shares"]) // len(candidates)]
    for earlier, now in ((r"^L(\d+)H", r"a\1.h"), ("^MLP ", "m")):  # As results that were saved earlier spell them.
        components = components.str.replace(earlier, now, regex=True)
    return {
        "label": visible(label),
        "about": _about(result.provenance[label]),
        "footnotes": _footnotes(visible(label), result.provenance[label], "added neurons" in set(parts["kind"])),
        "colour": colour,
        "layers": layers,
        "heads": heads,
        "tokens": [*map(visible, tokens["token"])],
        "loss": _floats(tokens["loss"]),
        "candidates": {
            "position": candidates["position"].tolist(),
            "token": [*map(visible, candidates["token"])],
            "role": candidates["role"].tolist(),
            "probability": _floats(candidates["probability"]),
        },
        "components": components.tolist(),
        "shares": _floats(own["shares"]["value"]),
        "lens": {
            "depths": lens["depth"].unique().tolist(),
            "prediction": [*map(visible, lens["prediction"])],
            "probability": _floats(lens["probability"]),
            "next_loss": _floats(lens["next_loss"]),
        },
        "norms": _floats(own["norms"]["norm"]),
        "attention": _attention(own["attention"], heads, layers * heads),
        **_inside(own),
    }


def page(result: ResultContents, *, with_notes: bool = True) -> str:
    """The whole HTML page."""
    from interp.results.figures.style import palette  # Imports plotly.

    coloured = zip(result.provenance, palette(len(result.provenance)), strict=True)
    checkpoints = [_checkpoint(result, label, colour) for label, colour in coloured]
    notes = result.notes if with_notes else []
    template, origin = TEMPLATES.get_template("explorer.html"), report_text.origin(result)
    return template.render(checkpoints=checkpoints, notes=notes, origin=origin, call=_call(result))


def frame(result: ResultContents) -> str:
    """The page inside an iframe, which keeps its script and its styles apart from a notebook's or a report's."""
    markup = Markup('<iframe title="One prompt" style="width: 100%; height: 2000px; border: 0" srcdoc="{}"></iframe>')
    return str(markup.format(page(result, with_notes=False)))
