"""Names printed beside a chart's largest points, since a figure on paper has no hover."""

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import text_fitting
from interp.results.figures.axes import Axis
from interp.results.figures.grid import Grid, refs
from interp.results.figures.style import literal
from interp.results.text.headers import row_names
from interp.results.views import Chart, Scatter

_SIZE, _GAP = 10.5, 4
#: Where a name can stand, in order of preference, with its direction from the point.
_PLACES = {"top left": (-1, 1), "bottom right": (1, -1), "middle left": (-1, 0), "middle right": (1, 0)}
_PLACES |= {"top center": (0, 1), "bottom center": (0, -1), "top right": (1, 1), "bottom left": (-1, -1)}

#: Left, bottom, right and top, in pixels from a panel's lower left corner.
Box = tuple[float, float, float, float]


def names_of(view: Chart, rows: pd.DataFrame) -> pd.Series | None:
    if view.point_names:
        return rows[view.point_names].dropna().astype(str)
    if not (isinstance(view, Scatter) and view.diagonal and view.hover):
        return None
    cells = rows[list(view.hover)].dropna().convert_dtypes()
    if list(cells) in (["layer", "head"], ["layer", "neuron"]):
        return row_names(cells, list(cells))[1]
    # A bare number would say nothing, so it follows its column's name.
    words = {column: f" {column} " if pd.api.types.is_numeric_dtype(cells[column]) else " " for column in cells}
    named = [words[column] + cells[column].astype(str) for column in cells]
    return sum(named[1:], named[0]).str.strip()


def _pixels(values: pd.Series, axis: Axis, length: float) -> pd.Series:
    """Places along an axis. plotly pads an axis that has no set range by about 6% at each end."""
    low, high = (math.log10(axis.low), math.log10(axis.high)) if axis.log else (axis.low, axis.high)
    low, high = axis.settings.get("range", (low - 0.06 * (high - low), high + 0.06 * (high - low)))
    values = values.astype(float)
    return length * ((np.log10(values.where(values > 0)) if axis.log else values) - low) / ((high - low) or 1)


def _meet(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def named_points(view: Chart, rows: pd.DataFrame, y: str, grid: Grid, index: int) -> list[go.Scatter]:
    """The names in one panel. A name is left out if it has no place that is clear of the other names."""
    rows, panel = rows.reset_index(drop=True), grid.panels[index]
    if (names := names_of(view, rows)) is None:
        return []
    across, up = _pixels(rows[view.x], panel.x, grid.panel_width), _pixels(rows[y], panel.y, grid.panel_height)
    inside = across.between(0, grid.panel_width) & up.between(0, grid.panel_height)
    points = rows.loc[inside[inside].index.intersection(names.index[names != ""])]
    sizes = points[[view.x, y] if view.diagonal else [y]].abs().max(axis=1).sort_values(ascending=False, kind="stable")
    wanted = list(names[sizes.index].drop_duplicates().index[: view.most_named])
    if view.diagonal:  # Also the two points on which the axes disagree most.
        distance = (across / grid.panel_width - up / grid.panel_height).abs()[points.index]
        wanted += list(distance[distance > 0.05].nlargest(2).index)

    taken: list[Box] = []
    chosen: dict[int, str] = {}
    for row in names[wanted].drop_duplicates().index:
        width = text_fitting.width(names[row], _SIZE)
        free: list[tuple[int, int, str, Box]] = []
        for place, (right, above) in _PLACES.items():
            middle = across[row] + right * (_GAP + width / 2), up[row] + above * (_GAP + _SIZE / 2)
            box = middle[0] - width / 2, middle[1] - _SIZE / 2, middle[0] + width / 2, middle[1] + _SIZE / 2
            fits = box[0] > 0 and box[1] > 0 and box[2] < grid.panel_width + 10 and box[3] < grid.panel_height + 2
            if fits and not any(_meet(box, other) for other in taken):
                covered = across.between(box[0] - 3, box[2] + 3) & up.between(box[1] - 3, box[3] + 3)
                free.append((int(covered.sum()), len(free), place, box))
        if free and min(free)[0] <= 3:
            chosen[row], box = min(free)[2:]
            taken.append(box)
    named = rows.loc[list(chosen)]
    trace = go.Scatter(
        x=named[view.x].tolist(),
        y=named[y].tolist(),
        text=[literal(names[row]) for row in chosen],
        textposition=list(chosen.values()),
        mode="markers+text",
        marker={"size": 6, "opacity": 0},  # Unseen, to lift the name off its point.
        textfont_size=_SIZE,
        hoverinfo="skip",
        showlegend=False,
        cliponaxis=False,
    )
    return [trace.update(refs(index))] if chosen else []
