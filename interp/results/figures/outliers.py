"""A y axis that fits the bulk of a chart's values, with the few far above them printed at its edge."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style
from interp.results.figures.axes import SMALL, Axis
from interp.results.views import Chart

_GAP = 3  # An outlier is at least this many times the largest of the other values.


def clipped(view: Chart, table: pd.DataFrame, y: str, axis: Axis) -> Axis:
    """The axis without its outliers, of which there are at most one or a fifth of the places along x."""
    tops = table.groupby(view.x)[y].max()
    tops = np.sort(tops[np.isfinite(tops)].to_numpy(float))[::-1]
    counts = [n for n in range(1, min(len(tops) - 1, max(1, len(tops) // 5) + 1)) if tops[n - 1] > _GAP * tops[n] > 0]
    if axis.log or not len(tops) or tops[0] <= 0 or (not counts and axis.high <= _GAP * tops[0]):
        return axis
    bulk = table[table[y] <= _GAP * tops[counts[-1] if counts else 0]]
    low, high = min(0.0, axis.low), float(bulk[[name for name in (y, f"{y}_high") if name in bulk]].max(axis=None))
    high = min(high, 1.5 * float(bulk[y].max()))  # A very wide interval runs off the axis too.
    high += 0.35 * (high - low)
    return replace(axis, low=low, high=high, settings={"range": [low - 0.05 * (high - low), high]})


def edge_marks(view: Chart, rows: pd.DataFrame, y: str, axis: Axis, colours: Mapping[str, str]) -> list[go.Scatter]:
    """At each place that has values above the axis, a triangle with those values under it, in their colours."""
    if "range" not in axis.settings or (above := rows[rows[y] > axis.high]).empty:
        return []
    places, texts = [], []
    for x, own in above.sort_values(y, ascending=False).groupby(view.x):
        lines = []
        for row in own.to_dict("records"):
            series = f" {style.literal(row[view.series])}" if view.series else ""
            lines.append(f'<span style="color:{colours[row[view.colour]]}">{row[y]:.3g}{series}</span>')
        places.append(x)
        texts.append("<br>".join(lines))
    middle = (rows[view.x].min() + rows[view.x].max()) / 2
    sides = ["bottom center" if len(places) > 1 else "bottom right" if x < middle else "bottom left" for x in places]
    marker = {"symbol": "triangle-up", "size": 8, "color": style.INK}
    look = {"mode": "markers+text", "textfont": {"size": SMALL}, "hoverinfo": "skip", "showlegend": False}
    top = [axis.high] * len(places)
    return [go.Scatter(x=places, y=top, text=texts, textposition=sides, marker=marker, cliponaxis=False, **look)]
