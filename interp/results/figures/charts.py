"""Lines, points with error bars, and scatter plots."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import guide_lines, style
from interp.results.figures.axes import axis, hover_text
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, refs
from interp.results.figures.style import literal
from interp.results.intervals import filtered
from interp.results.views import Chart, Lines, Points, Scatter, listed


def charts(view: Chart, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """Panels of one column share their scale. Panels of different columns cannot."""
    coloured = list(canvas.checkpoints if view.colour == "checkpoint" else table[view.colour].unique())
    palette = zip(coloured, style.palette(len(coloured)), strict=True)
    colours = {label: colour for label, colour in palette if (table[view.colour] == label).any()}
    groups = list(table.groupby(view.panel, sort=False)) if view.panel else [("", table)]
    series = list(table[view.series].unique()) if view.series else [None]
    slots = len(colours) * len(series)
    panels: list[Panel] = []
    traces, matches = [], {}
    for y in listed(view.y):
        leader, up = "y" if view.same_scale else refs(len(panels))["yaxis"], axis(view, y, table)
        for name, rows in groups:
            place, own = refs(len(panels)), guide_lines.guides(view, rows, colours)
            crowded = isinstance(view, Points) and rows[view.x].duplicated().any()
            for c, (label, colour) in enumerate(colours.items()):
                for s, member in enumerate(series):
                    line = filtered(rows, {view.colour: [label]} | ({view.series: [member]} if view.series else {}))
                    shift = 0.6 * ((c * len(series) + s + 0.5) / slots - 0.5) if crowded else 0
                    drawn = _traces(view, line, y, colour, s, shift) if len(line) else []
                    for trace in drawn + guide_lines.crosses(view, line, up, colour, c * len(series) + s):
                        own.append(trace.update(name=literal(label), legendgroup=label, showlegend=False))
            if view.diagonal:
                own.append(_diagonal(rows[[view.x, y]].to_numpy(float)))
                own += [_outliers(view, rows, y)] if isinstance(view, Scatter) and view.hover else []
            traces += [trace.update(place) for trace in own]
            if panels and view.x not in view.ticks:
                matches[f"xaxis{len(panels) + 1}"] = {"matches": "x"}
            if place["yaxis"] != leader:
                matches[f"yaxis{len(panels) + 1}"] = {"matches": leader}
            across = axis(view, view.x, rows if view.x in view.ticks else table)
            if view.diagonal:  # It stretches each axis over the other's values.
                low, high = min(across.low, up.low), max(across.high, up.high)
                across, up = (line if line.log else replace(line, low=low, high=high) for line in (across, up))
            panels.append(Panel(across, up, str(name)))

    # One entry for each colour and one for each dash, not one for every combination.
    legend = [(str(label), _mark(view, colour, 0)) for label, colour in colours.items() if label != ""]
    legend += [(str(name), _mark(view, "#555555", index)) for index, name in enumerate(series) if view.series]
    legend += guide_lines.legend(view, table)
    least = max(110, *(panel.x.least for panel in panels))
    step = len(groups) if len(panels) > len(groups) else 1
    shape = PanelShape(max(3, step), least, lambda width: min(max(0.9 * width, 130), 0.25 * width + 125), step)
    if view.diagonal:  # Square, so that the diagonal looks like one.
        shape = replace(shape, height=lambda width: width, most_width=330)
    return canvas.figure(panels, shape, traces, legend)[0].update_layout(matches)


def _mark(view: Chart, colour: str, series: int, points: int = 0) -> dict[str, Any]:
    small = isinstance(view, Scatter) and points > 500
    return {
        "mode": "markers" if not isinstance(view, Lines) else "lines" if points > 60 else "lines+markers",
        "line": {"color": colour, "width": 1.8, "dash": style.DASHES[series % len(style.DASHES)]},
        "marker": {
            "color": colour,
            "size": 3 if small else 5 if isinstance(view, Lines) else 7,
            "opacity": 0.45 if small else 0.75 if isinstance(view, Scatter) else 1,
            "symbol": style.SYMBOLS[series % len(style.SYMBOLS)],
        },
    }


def _bars(rows: pd.DataFrame, column: str, colour: str) -> dict[str, Any] | None:
    if f"{column}_low" not in rows:
        return None
    above, below = rows[f"{column}_high"] - rows[column], rows[column] - rows[f"{column}_low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "color": colour, "thickness": 1, "width": 0}


def _traces(view: Chart, rows: pd.DataFrame, y: str, colour: str, series: int, shift: float) -> list[go.Scatter]:
    rows = rows.sort_values(view.x)
    trace = go.Scatter(
        x=(rows[view.x] + shift).tolist(),
        y=rows[y].tolist(),
        hovertext=hover_text(view.hover, rows),
        **_mark(view, colour, series, len(rows)),
    )
    if not isinstance(view, Lines):
        bars = style.translucent(colour, 0.35 if isinstance(view, Scatter) else 1)
        return [trace.update(error_x=_bars(rows, view.x, bars), error_y=_bars(rows, y, bars))]
    if f"{y}_low" not in rows:
        return [trace]
    known = rows.dropna(subset=[f"{y}_low", f"{y}_high"])
    band = go.Scatter(
        x=[*known[view.x], *known[view.x][::-1]],
        y=[*known[f"{y}_high"], *known[f"{y}_low"][::-1]],
        mode="none",
        fill="toself",
        fillcolor=style.translucent(colour, 0.18),
        hoverinfo="skip",
    )
    return [band, trace]


def _diagonal(values: np.ndarray) -> go.Scatter:
    finite = values[np.isfinite(values)]
    ends = [float(finite.min()), float(finite.max())] if finite.size else []
    line = {"color": style.FAINT, "width": 1, "dash": "dash"}
    return go.Scatter(x=ends, y=ends, mode="lines", line=line, hoverinfo="skip", showlegend=False)


def _outliers(view: Chart, rows: pd.DataFrame, y: str) -> go.Scatter:
    """Name the points furthest from the diagonal, since a printed figure has no hover. Close names would collide."""
    drawn = rows[[view.x, y]]
    drawn = drawn.where(drawn > 0).apply(np.log) if y in view.log else drawn
    span, distance = drawn.max(axis=None) - drawn.min(axis=None), (drawn[y] - drawn[view.x]).abs()
    named: list[Any] = []
    for index in distance[distance > 0.05 * span].nlargest(4).index:
        if all((drawn.loc[index] - drawn.loc[other]).abs().max() > 0.08 * span for other in named):
            named.append(index)
    far = rows.loc[named]
    names = [literal(".".join(map(str, row))) for row in far[list(view.hover)].convert_dtypes().itertuples(index=False)]
    return go.Scatter(
        x=far[view.x].tolist(),
        y=far[y].tolist(),
        text=names,
        mode="markers+text",
        marker={"size": 10, "opacity": 0},  # Unseen, to lift the name off its point.
        textposition="top center",
        textfont_size=11,
        hoverinfo="skip",
        showlegend=False,
        cliponaxis=False,
    )
