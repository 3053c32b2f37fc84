"""A whole figure at one size: the title, the legend or colour bar, a grid of panels and the footnote."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from interp.results.figures import style, text_fitting
from interp.results.figures.grid import Grid, Panel, note
from interp.results.figures.sizes import SCREEN, FigureSize

_HEADLINE, _FOOTNOTE, _SCALE = 15, 10.5, 11  # Type sizes.
_EDGE = 6
_RIGHT = 16  # For half of the last tick's label.
_KEY = 45  # A legend entry's mark, and the space round it.
_NARROW = 500  # Below this width the colour bar lies above the panels.
_LEAST_HEIGHT = 60


@dataclass(frozen=True)
class PanelShape:
    """What a kind of figure wants of its panels, in pixels."""

    across: int  # How many to a row, if they fit.
    least_width: float
    height: Callable[[float], float]  # From a panel's width.
    step: int = 1  # A row holds a multiple of this many, or a divisor.
    most_width: float = math.inf
    groups: Sequence[object] = ()  # Each panel's. A new one starts a new row.


@dataclass(frozen=True)
class Canvas:
    """Each kind of figure gives `figure` its panels and its traces, which `grid.refs` puts in a panel."""

    title: str
    footnote: str = ""
    size: FigureSize = SCREEN
    checkpoints: Sequence[str] = ()  # All of the result's, so that each has one colour in every figure.

    def figure(
        self,
        panels: Sequence[Panel],
        shape: PanelShape,
        traces: Sequence[Any],
        legend: Sequence[tuple[str, Mapping[str, Any]]] = (),
        scale: tuple[str, Mapping[str, Any]] | None = None,
    ) -> tuple[go.Figure, Grid]:
        """`legend` gives each entry's name and look. `scale` gives the colour bar's title, and the colour axis."""
        width, room = self.size.width, self.size.width - 2 * _EDGE
        title = text_fitting.wrap(self.title, room, _HEADLINE) if self.size.titled else []
        footnote = text_fitting.wrap(self.footnote, room, _FOOTNOTE) if self.footnote else []
        names, legend_height = _legend_lines([name for name, _ in legend], room - _RIGHT)
        lying = scale is not None and width < _NARROW
        scale_title = text_fitting.wrap(scale[0], room - 40 if lying else 190) if scale else []
        scale_room = text_fitting.height(len(scale_title)) + (38 if lying else 72) if scale else 0

        under_title = _EDGE + text_fitting.height(len(title), _HEADLINE) + 6 * bool(title)
        head = under_title + legend_height + scale_room * lying
        foot = text_fitting.height(len(footnote), _FOOTNOTE) + 6 * bool(footnote) + _EDGE
        beside = _RIGHT if lying or not scale else scale_room
        grid = _fit(panels, shape, width - beside, self.size.most_height - head - foot)
        margin = {"l": grid.left, "r": width - grid.left - grid.span, "t": head + grid.top, "b": grid.bottom + foot}
        margin = {side: max(0, round(pixels)) for side, pixels in margin.items()}
        height = round(grid.height) + margin["t"] + margin["b"]

        def at(left: float, top: float) -> dict[str, Any]:
            """A place in pixels from the figure's corner, as plotly's fractions of the panels' area."""
            x, y = (left - margin["l"]) / grid.span, 1 + (margin["t"] - top) / grid.height
            return {"x": x, "xanchor": "left", "y": y, "yanchor": "top"}

        layout = grid.layout()
        if footnote:
            place = at(_EDGE, height - foot + 6) | {"align": "left", "font": {"size": _FOOTNOTE, "color": "#555555"}}
            layout["annotations"].append(note(text_fitting.markup(footnote), _FOOTNOTE, **place))
        if title:
            top = 1 - (_EDGE + _HEADLINE - 1) / height  # Of the first line's baseline.
            layout["title"] = {"text": text_fitting.markup(title), "x": _EDGE / width, "y": top, "yanchor": "bottom"}
        if scale:
            bar = {"title": {"text": text_fitting.markup(scale_title), "side": "top" if lying else "right"}}
            bar |= _lying(grid, at(0, head - scale_room)["y"]) if lying else _upright(grid)
            layout["coloraxis"] = {**scale[1], "colorbar": {**_BAR, **bar, **scale[1].get("colorbar", {})}}
        layout |= {
            "template": style.TEMPLATE,
            "width": width,
            "height": height,
            "margin": margin | {"autoexpand": False},
            "showlegend": bool(legend),
            "legend": {"orientation": "h", "traceorder": "normal", "maxheight": height, **at(_EDGE, under_title - 4)},
        }
        entries = [
            {"type": "scatter", "x": [None], "y": [None], "name": text, "legendgroup": name, "showlegend": True, **look}
            for text, (name, look) in zip(names, legend, strict=True)
        ]
        return go.Figure([*traces, *entries], layout), grid


_BAR = {"thickness": 10, "outlinewidth": 0, "exponentformat": "power", "tickfont": {"size": _SCALE}, "nticks": 6}


def _lying(grid: Grid, top: float) -> dict[str, Any]:
    length = {"lenmode": "pixels", "len": min(grid.width, 260), "xpad": 0, "ypad": 0}
    place = {"x": grid.width / grid.span / 2, "y": top, "yanchor": "top"}
    return {"orientation": "h", "tickangle": 0, "nticks": 5, **place, **length}


def _upright(grid: Grid) -> dict[str, Any]:
    return {"x": grid.width / grid.span, "y": 0.5, "ypad": 0, "lenmode": "pixels", "len": min(grid.height, 300)}


def _legend_lines(names: Sequence[str], room: float) -> tuple[list[str], float]:
    """Each entry's text, and the legend's height. Entries that need more than one row stand in equal columns."""
    if not names:
        return [], 0
    in_two = room > _NARROW and sum(_KEY + text_fitting.width(name) for name in names) > room
    longest = room / (1 + in_two) - _KEY - 10
    short = text_fitting.abridged(names, longest)
    wrapped = [text_fitting.wrap(short[name], longest) for name in names]
    widths = [_KEY + max(map(text_fitting.width, lines)) for lines in wrapped]
    across = len(names) if sum(widths) <= room else max(1, int(room // max(widths)))
    rows = [max(map(len, wrapped[start : start + across])) for start in range(0, len(names), across)]
    return [*map(text_fitting.markup, wrapped)], sum(text_fitting.height(lines) + 3.5 for lines in rows) + 8


def _fit(panels: Sequence[Panel], shape: PanelShape, room: float, most_height: float) -> Grid:
    """The wanted arrangement if it fits. Else a wider one, or flatter panels, or failing all that the least tall."""

    def grid(across: int, height: float) -> Grid:
        return Grid(panels, across, room, height, shape.most_width, shape.groups)

    def excess(grid: Grid) -> float:
        return grid.top + grid.height + grid.bottom + 1 - most_height

    counts = [n for n in range(1, len(panels) + 1) if n % shape.step == 0 or shape.step % n == 0]
    widths = {n: grid(n, 150).panel_width for n in counts if n == 1 or n * shape.least_width < room}
    counts = [n for n, width in widths.items() if n == 1 or width >= shape.least_width]
    first = max(n for n in counts if n <= max(1, shape.across))
    if shape.step == 1:  # Four panels stand two and two, not three and one.
        first = math.ceil(len(panels) / math.ceil(len(panels) / first))
    fitted = []
    for across in (n for n in counts if n >= first):
        wanted = shape.height(widths[across])
        least = min(wanted, max(_LEAST_HEIGHT, *(panel.y.least for panel in panels)))
        found = grid(across, wanted)
        for _ in range(3):  # Shorter panels can need more lines for their titles.
            if (over := excess(found)) > 0:
                found = grid(across, max(least, found.panel_height - over / found.down))
        if excess(found) < 1 and found.panel_height > 0.7 * wanted:
            return found
        fitted.append((max(0, round(excess(found))), -found.panel_height / wanted, across, found))
    return min(fitted)[-1]
