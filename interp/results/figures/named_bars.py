"""Horizontal bars that each have a name, with a panel for each checkpoint and list."""

from dataclasses import replace
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style
from interp.results.figures.axes import Axis, axis
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, refs
from interp.results.intervals import filtered
from interp.results.views import NamedBars

_LONGEST = 150  # pixels of a name
_GREY, _CONTROL = "#555555", "#bbbbbb"
_FADE = 0.4  # The opacity of each series, relative to the one before.


def _bars(view: NamedBars, rows: pd.DataFrame, places: pd.Series, colour: str, **look: Any) -> go.Bar:
    controls = filtered(rows, view.controls).index if view.controls else []
    values, errors = rows[view.x], None
    if f"{view.x}_low" in rows:
        above, below = rows[f"{view.x}_high"] - values, values - rows[f"{view.x}_low"]
        errors = {"array": above.tolist(), "arrayminus": below.tolist(), "color": style.INK, "thickness": 1, "width": 0}
    return go.Bar(
        x=values.tolist(),
        y=places.tolist(),
        marker_color=[_CONTROL if row in controls else colour for row in rows.index],
        hovertext=[*map(style.literal, rows[view.y])],
        error_x=errors,
        orientation="h",
        showlegend=False,
        **look,
    )


def named_bars(view: NamedBars, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """Bars stand in the table's order. Panels of one name share their scale."""
    table = table.reset_index(drop=True)
    colours = dict(zip(canvas.checkpoints, style.palette(len(canvas.checkpoints)), strict=True))
    series = list(table[view.series].unique()) if view.series else []
    panels: list[Panel] = []
    traces = []
    for name, alike in table.groupby(view.panel, sort=False):
        lengths = axis(view, view.x, alike, showgrid=True)
        low, high = min(0, lengths.low), max(0, lengths.high)
        ends = [low - 0.04 * (high - low) * bool(low), high + 0.04 * (high - low)]
        lengths = replace(
            lengths, low=low, high=high, settings=lengths.settings | ({"range": ends} if high > low else {})
        )
        for checkpoint, rows in alike.groupby("checkpoint", sort=False):
            groups = [own for _, own in rows.groupby(view.series, sort=False)] if view.series else [rows]
            width = 0.8 / len(groups)
            for index, own in enumerate(groups):
                places = pd.Series(range(len(own))) + width * (index + 0.5) - 0.4
                opacity = _FADE ** series.index(own[view.series].iloc[0]) if view.series else 1
                look = {"width": width, "marker_opacity": opacity, **refs(len(panels))}
                traces.append(_bars(view, own, places, colours[str(checkpoint)], **look))
            names: dict[float, str] = dict(enumerate(groups[0][view.y]))
            settings = {"range": [len(names) - 0.4, -0.6], "showgrid": False, "zeroline": False, "ticklen": 2}
            remark = rows[view.remark].iloc[0] if view.remark else ""
            down = Axis("", labels=names, longest=_LONGEST, settings=settings)
            panels.append(Panel(lengths, down, str(checkpoint), f": {name}", remark))
    legend = [
        (name, {"mode": "markers", "marker": {"color": _GREY, "opacity": _FADE**index, "symbol": "square", "size": 12}})
        for index, name in enumerate(series)
    ]
    checkpoints, tallest = table["checkpoint"].nunique(), max(len(panel.y.labels) for panel in panels)
    shape = PanelShape(checkpoints if checkpoints > 1 else 3, 90, lambda _: max(90, 15 * tallest), most_width=420)
    figure, _ = canvas.figure(panels, shape, traces, legend)
    return figure.update_layout(barmode="overlay")
