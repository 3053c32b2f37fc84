"""Heat maps side by side, on one colour scale."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style
from interp.results.figures.axes import SMALL, axis, title
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, refs
from interp.results.figures.style import literal
from interp.results.views import Heatmap, listed

_BESIDE = 115  # About the pixels that the y axis and the colour bar take.
_BARE = {"showgrid": False, "zeroline": False}


def _ends(cells: pd.Index) -> list[float]:
    """The outer edges of the first and the last cell."""
    first, last = (cells[1] - cells[0], cells[-1] - cells[-2]) if len(cells) > 1 else (1, 1)
    return [float(cells[0] - first / 2), float(cells[-1] + last / 2)]


def heatmaps(view: Heatmap, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """One map for each checkpoint, panel and value column."""
    y, values = view.y, listed(view.value)
    cells = table[values].to_numpy(float, na_value=np.nan)
    finite = cells[np.isfinite(cells)]
    # Without a floor, a map of rounding errors would be stretched over the whole colour scale.
    largest = max(float(np.abs(finite).max(initial=0)), view.floor) or 1.0
    if view.clip and finite.size and largest > 3 * (most := float(np.quantile(np.abs(finite), 0.985))) > 0:
        largest = most

    panels: list[Panel] = []
    traces = []
    hover = f"{literal(title(view, y))} %{{y}}, {literal(title(view, view.x))} %{{x}}: %{{z:.4g}}<extra></extra>"
    groups = list(table.groupby(["checkpoint", *listed(view.panel)], sort=False))
    least = max(80 if values[1:] else 110, *(axis(view, view.x, rows).least for _, rows in groups))
    # A checkpoint's maps make a row. Where only two fit side by side, two checkpoints' make two columns.
    turned = len(groups) == 2 < len(values) and 2 <= (canvas.size.width - _BESIDE) // (least + 22) < len(values)
    maps = [(group, value) for group in groups for value in values]
    for ((checkpoint, *names), rows), value in sorted(maps, key=lambda map: turned * values.index(map[1])):
        grid, place = rows.pivot(index=y, columns=view.x, values=value), refs(len(panels))
        z = grid.to_numpy(float, na_value=np.nan).tolist()
        look = {"coloraxis": "coloraxis", "hovertemplate": hover, "hoverongaps": False}
        traces.append(go.Heatmap(x=grid.columns.tolist(), y=grid.index.tolist(), z=z, **look, **place))
        if len(beyond := rows[rows[value].abs() > largest]):
            traces.append(_printed(beyond[view.x], beyond[y], beyond[value]).update(place))
        across = axis(view, view.x, rows, range=_ends(grid.columns))
        down = axis(view, y, rows, range=_ends(grid.index)[::-1], **_BARE)
        details = [*names, *([view.labels.get(value, value)] if len(values) > 1 else [])]
        panels.append(Panel(across, down, str(checkpoint), "".join(f": {name}" for name in details)))

    tall = max(min(4 * table[y].nunique(), 300), *(min(panel.y.least, 560) for panel in panels))
    step = 2 if turned else len(values)
    shape = PanelShape(
        step if values[1:] else 3, least, lambda width: max(tall, min(0.95 * width, 0.3 * width + 130)), step
    )
    scale = {
        "colorscale": style.DIVERGING if view.diverging else style.SEQUENTIAL,
        "cmin": -largest if view.diverging else float(finite.min(initial=0)),
        "cmax": largest,
    }
    figure, _ = canvas.figure(panels, shape, traces, scale=(title(view, "value" if values[1:] else values[0]), scale))
    return figure.update_layout(plot_bgcolor="#c4c4c4") if view.grey_gaps else figure


def _printed(x: pd.Series, y: pd.Series, values: pd.Series) -> go.Scatter:
    """The cells that are off the scale. A number can be wider than its dark cell, so it has a halo."""
    halo = ", ".join(f"{across}px {up}px 0 {style.INK}" for across in (-0.7, 0.7) for up in (-0.7, 0.7))
    font = {"color": "white", "size": SMALL, "shadow": halo}  # A blurred one would be a bitmap in a PDF.
    text = [f"{value:.2g}" for value in values]
    look = {"mode": "text", "textfont": font, "hoverinfo": "skip", "showlegend": False}
    return go.Scatter(x=x.tolist(), y=y.tolist(), text=text, **look)
