"""A result of `explore` as one interactive page. The page holds its data and its script, so it needs no server."""

import base64
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from interp.results.contents import ResultContents
from interp.results.text.html import TEMPLATES
from interp.results.text.prose import visible

_STEPS = 65_535  # Attention is stored in 16 bits, as the square root of its share of the head's largest value.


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


def _checkpoint(result: ResultContents, label: str, colour: str) -> dict[str, Any]:
    own = {name: table[table["checkpoint"] == label] for name, table in result.tables.items()}
    tokens, candidates, lens, parts = (own[name] for name in ("tokens", "predictions", "lens", "contributions"))
    layers, heads = int(parts["layer"].max()) + 1, int(parts["head"].max()) + 1
    return {
        "label": visible(label),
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
        "components": own["shares"]["component"][: len(own["shares"]) // len(candidates)].tolist(),
        "shares": _floats(own["shares"]["value"]),
        "lens": {
            "depths": lens["depth"].unique().tolist(),
            "prediction": [*map(visible, lens["prediction"])],
            "probability": _floats(lens["probability"]),
            "next_loss": _floats(lens["next_loss"]),
        },
        "norms": _floats(own["norms"]["norm"]),
        "attention": _attention(own["attention"], heads, layers * heads),
    }


def page(result: ResultContents, *, with_notes: bool = True) -> str:
    """The whole HTML page."""
    from interp.results.figures.style import palette  # Imports plotly.

    coloured = zip(result.provenance, palette(len(result.provenance)), strict=True)
    checkpoints = [_checkpoint(result, label, colour) for label, colour in coloured]
    notes = result.notes if with_notes else []
    return TEMPLATES.get_template("explorer.html").render(checkpoints=checkpoints, notes=notes)


def frame(result: ResultContents) -> str:
    """The page inside an iframe, which keeps its script and its styles apart from a notebook's or a report's."""
    markup = Markup('<iframe title="One prompt" style="width: 100%; height: 1500px; border: 0" srcdoc="{}"></iframe>')
    return str(markup.format(page(result, with_notes=False)))
