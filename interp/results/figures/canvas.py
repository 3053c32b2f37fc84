"""A whole figure at one size: the title, the legend or colour bars, a grid of panels and the footnote."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import plotly.graph_objects as go

from interp.results.figures import style, text_fitting
from interp.results.figures.footnotes import FigureBasis
from interp.results.figures.grid import Grid, Panel, note
from interp.results.figures.restyling import ColourScale, restyled_panels, restyled_scale
from interp.results.figures.sizes import SCREEN, FigureSize
from interp.results.figures.styling import Styling

_HEADLINE, _FOOTNOTE, _SCALE = 15, 10.5, 11  # Type sizes.
#: A Linux server may have only DejaVu Sans, which is this much wider than Helvetica. A footnote must fit in it too.
_WIDEST_FONT = 1.16
EDGE = 6
_RIGHT = 16  # For half of the last tick's label.
_KEY = 45  # A legend entry's mark, and the space round it.
NARROW = 500  # Below this width the colour bar lies above the panels.
_LEAST_HEIGHT = 60
SURROUND = "normscope_surround"  # In `layout.meta`: the pixels that the title and legend take, and the footnote.

#: A legend entry's name, and plotly's settings for its mark.
LegendEntry = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class PanelShape:
    """What a kind of figure wants of its panels, in pixels."""

    across: int  # How many to a row, if they fit.
    least_width: float
    height: Callable[[float], float]  # From a panel's width.
    step: int = 1  # A row holds a multiple of this many, or a divisor.
    most_width: float = math.inf
    groups: Sequence[object] = ()  # The group of each panel. A new group starts a new row.


class Surround:
    """The title and the legend above a figure's panels, and the footnote below them."""

    def __init__(self, size: FigureSize, title: str, legend: Sequence[LegendEntry], footnote: str) -> None:
        room = size.width - 2 * EDGE
        self.size, self.legend = size, legend
        self.title = text_fitting.wrap(title, room, _HEADLINE) if title else []
        self.footnote = text_fitting.wrap(footnote, room / _WIDEST_FONT, _FOOTNOTE) if footnote else []
        self.names, legend_height = _legend_lines([name for name, _ in legend], room - _RIGHT)
        self.under_title = EDGE + text_fitting.height(len(self.title), _HEADLINE) + 6 * bool(self.title)
        self.head = self.under_title + legend_height
        self.foot = text_fitting.height(len(self.footnote), _FOOTNOTE) + 6 * bool(self.footnote) + EDGE

    def figure(self, traces: Sequence[Any], layout: dict[str, Any], margin: dict[str, int], height: int) -> go.Figure:
        """Add these parts to a layout whose panels lie within `margin`."""
        width = self.size.width

        def at(left: float, top: float) -> dict[str, Any]:
            """A place in pixels from the figure's corner, as plotly's fractions of the panels' area."""
            x = (left - margin["l"]) / (width - margin["l"] - margin["r"])
            y = 1 + (margin["t"] - top) / (height - margin["t"] - margin["b"])
            return {"x": x, "xanchor": "left", "y": y, "yanchor": "top"}

        if self.footnote:
            look = {"name": "footnote", "align": "left", "font": {"size": _FOOTNOTE, "color": "#555555"}}
            text = text_fitting.markup(self.footnote)
            layout["annotations"].append(note(text, _FOOTNOTE, **at(EDGE, height - self.foot + 6), **look))
        if self.title:
            top = 1 - (EDGE + _HEADLINE - 1) / height  # Of the first line's baseline.
            layout["title"] = {
                "text": text_fitting.markup(self.title),
                "x": EDGE / width,
                "y": top,
                "yanchor": "bottom",
            }
        place = at(EDGE, self.under_title - 4)
        if hasattr(go.layout.Legend, "maxheight"):  # From plotly 6.3, a tall legend would otherwise scroll.
            place["maxheight"] = height
        layout |= {
            "template": style.PLOTLY_TEMPLATE,
            "width": width,
            "height": height,
            "margin": margin | {"autoexpand": False},
            "showlegend": bool(self.legend),
            "legend": {"orientation": "h", "traceorder": "normal", **place},
            "meta": self.size.stamp | {SURROUND: [self.head - EDGE, self.foot - EDGE]},
        }
        entries = [
            {"type": "scatter", "x": [None], "y": [None], "name": text, "legendgroup": name, "showlegend": True, **look}
            for text, (name, look) in zip(self.names, self.legend, strict=True)
        ]
        return go.Figure([*traces, *entries], layout)


@dataclass
class Shared:
    """The legend entries and footnotes of one part of a lettered figure, which prints them once for all its parts."""

    legend: list[LegendEntry] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # About the part itself.
    checkpoint_notes: list[str] = field(default_factory=list)
    symbols: str = ""  # The marks that its legend would have had.


@dataclass(frozen=True)
class Canvas:
    """Each kind of figure gives `figure` its panels and its traces, which `grid.refs` puts in a panel."""

    title: str
    footnote: str = ""  # About this figure alone.
    size: FigureSize = SCREEN
    checkpoints: Sequence[str] = ()  # For colours alone: those of all the results that stand together.
    provenance: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    styling: Styling = field(default_factory=Styling)
    shared: Shared | None = None  # For a part of a lettered figure.
    checkpoint_notes: Sequence[str] = ()  # Printed after the footnote.
    basis: FigureBasis = field(default_factory=FigureBasis)

    def marked(self, label: str) -> str:
        """A checkpoint's name, with its mark if the figure does not measure it."""
        return f"{label}\u00a0{self.basis.symbols[label]}" if label in self.basis.symbols else label

    def _surround(self, legend: Sequence[LegendEntry]) -> Surround:
        remarks, notes = [self.footnote, *self.basis.sentences], self.checkpoint_notes
        if "footnote" in self.styling:
            remarks, notes = [self.styling["footnote"]], []
        if self.shared is not None:
            self.shared.legend += legend
            self.shared.remarks += filter(None, remarks)
            self.shared.checkpoint_notes += notes
            self.shared.symbols = "".join(dict.fromkeys(self.basis.symbols.get(name, "") for name, _ in legend))
            return Surround(self.size, "", (), "")
        title = self.styling.get("title", self.title * self.size.titled)
        legend = [(self.marked(name), {"legendgroup": name, **look}) for name, look in legend]
        return Surround(self.size, title, legend, " ".join(filter(None, [*remarks, *notes])))

    def figure(
        self,
        panels: Sequence[Panel],
        shape: PanelShape,
        traces: Sequence[Any],
        legend: Sequence[LegendEntry] = (),
        scale: ColourScale | None = None,
        second_scale: ColourScale | None = None,
    ) -> tuple[go.Figure, Grid]:
        """Lay the figure out. Traces that use `second_scale` name "coloraxis2"."""
        panels = [replace(panel, name=self.marked(panel.name)) for panel in panels]
        panels, scale = restyled_panels(panels, self.styling), restyled_scale(scale, self.styling)
        scales, surround, width = [x for x in (scale, second_scale) if x], self._surround(legend), self.size.width
        lying = bool(scales) and (width < NARROW or len(scales) > 1)
        title_room = (width - 2 * EDGE - 40) / len(scales) - 20 * (len(scales) - 1) if lying else 190
        titles = [text_fitting.wrap(title, title_room) for title, _ in scales]
        scale_room = text_fitting.height(max(map(len, titles))) + (38 if lying else 72) if scales else 0

        head, foot = surround.head + scale_room * lying, surround.foot
        beside = _RIGHT if lying or not scales else scale_room
        grid = _fit(panels, shape, width - beside, self.size.most_height - head - foot)
        margin = {"l": grid.left, "r": width - grid.left - grid.span, "t": head + grid.top, "b": grid.bottom + foot}
        pixels = {side: max(0, round(length)) for side, length in margin.items()}

        layout = grid.layout()
        for index, (lines, (_, settings)) in enumerate(zip(titles, scales, strict=True)):
            bar: dict[str, Any] = {"title": {"text": text_fitting.markup(lines), "side": "top" if lying else "right"}}
            spare = text_fitting.height(max(map(len, titles)) - len(lines))  # So that two bars are level.
            top = 1 + (pixels["t"] - surround.head - spare) / grid.height
            bar |= _lying(grid, top, index, len(scales)) if lying else _upright(grid)
            bar = {**BAR, **bar, **settings.get("colorbar", {})}
            layout["coloraxis2" if index else "coloraxis"] = {**settings, "colorbar": bar}
        figure = surround.figure(traces, layout, pixels, round(grid.height) + pixels["t"] + pixels["b"])
        for trace in figure.data[: len(traces)]:
            _describe_hover(trace, panels[int((trace.xaxis or "x")[1:] or 1) - 1])
        return figure, grid


def _describe_hover(trace: Any, panel: Panel) -> None:
    """Name the numbers in a trace's hover by the axes' titles, unless the trace has a hover of its own."""
    if trace.hovertemplate or trace.hoverinfo:
        return
    axes = [(axis.title, letter) for axis, letter in ((panel.x, "x"), (panel.y, "y")) if axis.title and not axis.labels]
    values = {"x": "x" if trace.customdata is None else "customdata", "y": "y"}  # Points may be moved aside along x.
    lines = [f"{style.literal(title)}: %{{{values[letter]}:.4~g}}" for title, letter in axes]
    heading = [f"<b>{trace.name}</b>"] if trace.name else []
    details = ["%{hovertext}"] if trace.hovertext or trace.type == "bar" else []  # A menu fills in the bars later.
    trace.hovertemplate = "<br>".join([*heading, *details, *lines]) + "<extra></extra>"


BAR = {"thickness": 10, "outlinewidth": 0, "exponentformat": "power", "tickfont": {"size": _SCALE}, "nticks": 6}


def _lying(grid: Grid, top: float, index: int, count: int) -> dict[str, Any]:
    """A horizontal colour bar, one of `count` side by side above the panels."""
    room = grid.width if count == 1 else grid.span + grid.left - EDGE
    length = min(room / count - 30 * (count > 1), 260)
    centre = room * (index + 0.5) / count - (grid.left - EDGE) * (count > 1)
    place = {"x": centre / grid.span, "y": top, "yanchor": "top", "xpad": 0, "ypad": 0}
    ticks = {"tickangle": 0, "nticks": 5 if length > 180 else 4}
    return {"orientation": "h", "lenmode": "pixels", "len": length, **ticks, **place}


def _upright(grid: Grid) -> dict[str, Any]:
    return {"x": grid.width / grid.span, "y": 0.5, "ypad": 0, "lenmode": "pixels", "len": min(grid.height, 300)}


def _legend_lines(names: Sequence[str], room: float) -> tuple[list[str], float]:
    """Each entry's text, and the legend's height. Entries that need more than one row stand in equal columns."""
    if not names:
        return [], 0
    in_two = room > NARROW and sum(_KEY + text_fitting.width(name) for name in names) > room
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
