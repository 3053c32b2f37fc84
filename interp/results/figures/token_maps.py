"""Token-by-token maps of shares, on one logarithmic colour scale, with a menu of layers."""

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from interp.results.figures import style
from interp.results.figures.axes import Axis, title
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, refs
from interp.results.figures.layer_menu import State, add_layer_menu, detail, longest_detail
from interp.results.figures.style import literal
from interp.results.intervals import filtered
from interp.results.views import TokenMaps

_DECADES = 3  # A token's own part is often a hundred times any other, so a linear scale would show only the diagonal.


def _cells(values: Float[np.ndarray, "row column"], digits: int) -> list[list[float | None]]:
    return [[float(f"{x:.{digits}g}") if math.isfinite(x) else None for x in row] for row in values.tolist()]


def _tokens(view: TokenMaps, column: str, rows: pd.DataFrame, direction: int) -> Axis:
    tokens = rows.drop_duplicates(column).sort_values(column)[view.ticks[column]]
    settings = {"range": [-0.5, len(tokens) - 0.5][::direction], "ticklen": 2, "showgrid": False, "zeroline": False}
    labels: dict[float, str] = {at: token.strip(" ") or "␣" for at, token in enumerate(tokens)}
    return Axis(title(view, column), labels=labels, longest=65, settings=settings)


def token_maps(view: TokenMaps, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """One map for each checkpoint and panel."""
    y, value, (exact,), panel = view.y, view.value, view.hover, view.panel
    groups = dict(list(table.groupby(["checkpoint", panel], sort=False)))
    widest = int(table.groupby("checkpoint")[panel].nunique().max())
    panels = [
        Panel(_tokens(view, view.x, rows, 1), _tokens(view, y, rows, -1), name, longest_detail(table), scope)
        for (name, scope), rows in groups.items()
    ]
    least = max(100, *(panel.x.least for panel in panels))
    rows_of = [checkpoint for checkpoint, _ in groups] if widest > 1 else ()
    shape = PanelShape(min(widest if widest > 1 else len(groups), 4), least, lambda width: width, 1, 480, rows_of)
    hover = f"%{{y}} ← %{{x}}<br>{literal(title(view, exact))} %{{customdata}}<extra></extra>"
    traces = [
        go.Heatmap(coloraxis="coloraxis", hovertemplate=hover, hoverongaps=False, **refs(index))
        for index in range(len(panels))
    ]
    powers = list(range(-_DECADES, 1))
    bar = {"tickvals": powers, "ticktext": [f"{'≤ ' * (power == -_DECADES)}{100 * 10**power:g}%" for power in powers]}
    scale = {"colorscale": style.SEQUENTIAL, "cmin": -_DECADES, "cmax": 0, "colorbar": bar}
    figure, grid = canvas.figure(panels, shape, traces, scale=(title(view, value), scale))

    def state(chosen: pd.DataFrame, name: str) -> State:
        data: dict[str, list[Any]] = {"z": [], "customdata": []}
        headings = {}
        for index, (checkpoint, scope) in enumerate(groups):
            rows = filtered(chosen, {"checkpoint": [checkpoint], panel: [scope]})
            shares, exacts = (rows.pivot(index=y, columns=view.x, values=c).to_numpy(float) for c in (value, exact))
            with np.errstate(divide="ignore"):
                data["z"].append(_cells(np.log10(shares), 3) or [[None]])
            data["customdata"].append(_cells(exacts, 4) or [[None]])
            headings[f"annotations[{index}].text"] = grid.heading(index, detail(name, not rows.empty))
        return data, headings

    return add_layer_menu(figure, table, state, canvas)
