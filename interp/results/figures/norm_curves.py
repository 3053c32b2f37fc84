"""A norm's output against its input: a cloud of points, a few named groups of them, and the fitted tanh."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style, text_fitting
from interp.results.figures.axes import SMALL, Axis, axis, hover_text
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, note, refs
from interp.results.views import NormCloud

_GREY = "#b5b5b5"
_SQUEEZED = 3  # How many times wider than the later positions' an axis may be.
_BEYOND = "Triangles are inputs at position 0 that lie beyond the axis. The number beside one is the furthest input."
_REST = {"mode": "markers", "marker": {"color": _GREY, "size": 3}}
_FIT = {"mode": "lines", "line": {"color": style.INK, "width": 1.2, "simplify": False}}


def _points(view: NormCloud, rows: pd.DataFrame, look: dict[str, Any]) -> go.Scatter:
    x, y = ([float(f"{value:.4g}") for value in rows[column]] for column in (view.x, view.y))
    return go.Scatter(x=x, y=y, hovertext=hover_text(view.hover, rows), showlegend=False, name="", **look)


def _x_axis(view: NormCloud, rows: pd.DataFrame) -> Axis:
    """The axis fits the later positions if position 0 would squeeze them into a vertical line."""
    whole, later = axis(view, view.x, rows), rows[rows["position"] > 0] if "position" in rows else rows
    bulk = axis(view, view.x, later)
    if later.empty or not 0 < _SQUEEZED * (span := bulk.high - bulk.low) < whole.high - whole.low:
        return whole
    low, high = bulk.low - 0.15 * span, bulk.high + 0.15 * span
    return replace(whole, low=low, high=high, settings={"range": [low - 0.04 * span, high + 0.04 * span]})


def _beyond(view: NormCloud, rows: pd.DataFrame, across: Axis, colours: dict[str, str]) -> list[go.Scatter]:
    """Triangles at the axis's ends for the inputs beyond them. The furthest has its input printed."""
    traces = []
    for end, side, own in (
        (across.low, "left", rows[rows[view.x] < across.low]),
        (across.high, "right", rows[rows[view.x] > across.high]),
    ):
        if len(own):
            furthest = own[view.x].abs().idxmax()
            trace = go.Scatter(
                x=[end] * len(own),
                y=own[view.y].tolist(),
                text=[f"{x:,.0f}".replace("-", "−") if at == furthest else "" for at, x in own[view.x].items()],
                textposition="middle left" if side == "right" else "middle right",
                textfont_size=SMALL,
                mode="markers+text",
                marker={
                    "symbol": f"triangle-{side}",
                    "size": 7,
                    "color": [colours.get(x, _GREY) for x in own[view.series]],
                },
                hovertext=hover_text([view.x, view.y, *view.hover], own),
                hoverinfo="text",
            )
            traces.append(trace)
    return traces


def curves(view: NormCloud, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """A panel for each checkpoint and norm. Panels share no scale."""
    y, series = view.y, view.series
    panels: list[Panel] = []
    traces, keys = [], []
    for (checkpoint, norm), rows in table.groupby(["checkpoint", view.panel], sort=False):
        across = axis(view, view.x, rows) if "x_limits" in canvas.styling else _x_axis(view, rows)
        place = refs(len(panels))
        x, (height, alpha) = np.linspace(across.low, across.high, 120), rows[list(view.value)].iloc[0]
        own = [_points(view, rows[rows[series] == ""], _REST)]
        own.append(go.Scatter(x=x.tolist(), y=(height * np.tanh(alpha * x)).tolist(), hoverinfo="skip", **_FIT))
        reach = rows[rows[series] != ""].groupby(series, sort=False)[view.x].agg(lambda x: x.abs().max())
        names = list(reach.sort_values(ascending=False, kind="stable").index)
        names.sort(key=lambda name: name != "position 0")  # It keeps one colour in every panel.
        colours = style.CATEGORY_COLOURS[int("position 0" not in names) :]
        for name, colour in zip(names, colours, strict=False):
            look = {"mode": "markers", "marker": {"color": colour, "size": 4}}
            own.append(_points(view, rows[rows[series] == name], look))
        if beyond := _beyond(view, rows, across, dict(zip(names, colours, strict=False))):
            own, canvas = own + beyond, replace(canvas, footnote=_BEYOND)
        traces += [trace.update(place, showlegend=False) for trace in own]
        keys.append(list(zip(names, colours, strict=False)))
        panels.append(Panel(across, axis(view, y, rows), str(checkpoint), f": {norm}"))

    shape = PanelShape(4, 115, lambda width: min(1.05 * width, 240), most_width=330, groups=[p.name for p in panels])
    figure, grid = canvas.figure(panels, shape, traces, [("A·tanh(αx), fitted", _FIT), ("Other points", _REST)])
    notes = []
    for index, (panel, key) in enumerate(zip(panels, keys, strict=True)):
        # The curve rises through the origin, so the corner on the longer side of the x axis is empty.
        right, (xref, yref) = panel.x.high > -panel.x.low and "range" not in panel.x.settings, refs(index).values()
        side = "right" if right else "left"
        texts = [
            (style.literal(text_fitting.cut(name, 0.62 * grid.panel_width, SMALL)), colour) for name, colour in key
        ]
        lines = "<br>".join(f'<span style="color:{colour}">{text}</span>' for text, colour in texts)
        corner = {"x": int(right), "xanchor": side, "align": side, "y": int(not right), "xshift": 0 if right else 3}
        corner |= {"yanchor": "bottom" if right else "top", "xref": f"{xref} domain", "yref": f"{yref} domain"}
        notes += [note(lines, SMALL, **corner)] if key else []
    figure.layout.annotations = [*figure.layout.annotations, *notes]
    return figure.update_xaxes(zeroline=True)
