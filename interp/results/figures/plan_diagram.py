"""A layer plan as a path: steps across, layers up."""

from collections.abc import Sequence
from itertools import pairwise

import plotly.graph_objects as go

from interp.results.figures import style
from interp.results.figures.sizes import SCREEN


def draw_plan(steps: Sequence[Sequence[int]]) -> go.Figure:
    """A group's branches fan out from one residual, and meet again where their outputs are averaged."""
    across: list[float | None] = []
    up: list[float | None] = []
    for index, (before, after) in enumerate(pairwise(steps)):
        widest = max(before, after, key=len)
        meeting = (sum(before) / len(before) + sum(after) / len(after)) / 2
        for at, layers in ((index, before), (index + 1, after)):
            for layer in layers:
                across += [at, index + 0.5, None]
                up += [layer, meeting if len(widest) == 1 else sum(widest) / len(widest), None]
    nodes = [(index, layer, len(step) > 1) for index, step in enumerate(steps) for layer in step]
    top = max(layer for _, layer, _ in nodes)
    size = max(7, min(22, 600 // len(steps), 400 // (top + 1)))
    path = go.Scatter(x=across, y=up, mode="lines", line={"color": style.FAINT, "width": 1}, hoverinfo="skip")
    figure = go.Figure(path.update(showlegend=False))
    for parallel, name in enumerate(["alone", "in parallel, outputs averaged"]):
        if own := [node for node in nodes if node[2] == parallel]:
            figure.add_scatter(
                x=[index for index, _, _ in own],
                y=[layer for _, layer, _ in own],
                name=name,
                mode="markers+text" if size >= 16 else "markers",
                text=[str(layer) for _, layer, _ in own],
                textfont={"color": "white", "size": 11},
                marker={"color": style.CATEGORY_COLOURS[parallel], "size": size, "symbol": "square"},
                hovertemplate="Step %{x}: layer %{y}<extra></extra>",
            )
    return figure.update_layout(
        template=style.PLOTLY_TEMPLATE,
        title="Layer plan",
        width=SCREEN.width,
        meta=SCREEN.stamp,
        height=130 + min(480, max(150, 26 * (top + 1))),
        margin={"l": 65, "r": 20, "t": 70, "b": 50},
        showlegend=any(parallel for _, _, parallel in nodes),
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        xaxis={"title": "Step", "dtick": 1 + len(steps) // 25, "range": [-0.7, len(steps) - 0.3]},
        yaxis={"title": "Layer", "dtick": 1 + top // 20, "range": [-0.7, top + 0.7], "zeroline": False},
    )
