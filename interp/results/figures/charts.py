"""Lines, bars, points with error bars, and scatter plots."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.crossed import SUFFIXES, norms_of
from interp.results.figures import guide_lines, outliers, style
from interp.results.figures.axes import Axis, axis, hover_text
from interp.results.figures.canvas import Canvas, LegendEntry, PanelShape
from interp.results.figures.footnotes import is_zero_by_algebra
from interp.results.figures.grid import Panel, refs
from interp.results.figures.point_names import named_points
from interp.results.figures.style import literal
from interp.results.figures.symmetric_log import SymmetricLog
from interp.results.intervals import filtered
from interp.results.views import Bars, Chart, Lines, Points, Scatter, listed

_GREY, _BAND = "#555555", "#e9e9e9"
_MOST_BANDS, _MOST_BARS = 4, 30  # Lines in a panel that have bands, and places along a line that have error bars.


def _colours(view: Chart, table: pd.DataFrame, canvas: Canvas) -> dict[str, str]:
    present = list(table[view.colour].unique())
    if view.colour != "checkpoint":
        return dict(zip(present, style.category_palette(len(present)), strict=True))
    palette = zip(canvas.checkpoints, style.palette(len(canvas.checkpoints)), strict=True)
    return {label: colour for label, colour in palette if label in present}


def _own_dashes(view: Chart, canvas: Canvas) -> dict[str, int]:
    """A run with frozen or restored norms has a dash and a marker of its own, unless those tell series apart."""
    if view.series or view.colour != "checkpoint" or isinstance(view, Bars):
        return {}
    return {label: list(SUFFIXES).index(norms_of(entry)) for label, entry in canvas.provenance.items()}


def charts(view: Chart, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """Panels of one column share their scale. Panels of different columns cannot."""
    table, colours = table.reset_index(drop=True), _colours(view, table, canvas)
    if isinstance(view, Lines) and view.controls and not view.panel and 2 * len(colours) > _MOST_BANDS:
        view = replace(view, panel=view.colour)  # Each line has a second band, for its controls.
    spread = None if {"x_limits", "y_limits"} & set(canvas.styling) else SymmetricLog.wanted(view, table)
    if spread:
        view, table = spread.applied(view, table)
        canvas = replace(canvas, footnote=f"{canvas.footnote} {spread.footnote}".strip())
    groups = list(table.groupby(view.panel, sort=False)) if view.panel else [("", table)]
    series = list(table[view.series].unique()) if view.series else [None]
    dashes = _own_dashes(view, canvas)
    panels: list[Panel] = []
    traces, matches, bands, contents = [], {}, [], []
    for y in listed(view.y):
        leader, up = "y" if view.same_scale else refs(len(panels))["yaxis"], axis(view, y, table)
        if view.clip and "y_limits" not in canvas.styling:
            up = outliers.clipped(view, table, y, up)
        for name, rows in groups:
            place, own = refs(len(panels)), _panel_traces(view, rows, y, up, colours, series, dashes)
            traces += [trace.update(place) for trace in own]
            bands += _control_bands(view, rows, place)
            if panels and view.x not in view.ticks:
                matches[f"xaxis{len(panels) + 1}"] = {"matches": "x"}
            if place["yaxis"] != leader:
                matches[f"yaxis{len(panels) + 1}"] = {"matches": leader}
            across = axis(view, view.x, rows if view.x in view.ticks else table)
            if view.diagonal:
                across, up = _equal_ranges(across, up, table[[view.x, y]])
                ends = np.array(up.settings.get("range", rows[[view.x, y]]), float)
                traces.append(_diagonal(ends).update(place))
            sides = (spread.ticked(across), spread.ticked(up)) if spread else (across, up)
            panels.append(Panel(*sides, _in_words(view, view.panel, name)))
            contents.append((rows, y))

    for label, rows in table.groupby("checkpoint", sort=False) if view.zero_by_algebra else ():
        if label not in canvas.basis.symbols and is_zero_by_algebra(
            view, label, rows[listed(view.y)], canvas.provenance
        ):
            sentence = f"{label} is zero by algebra: {view.zero_by_algebra}."
            canvas = replace(canvas, footnote=f"{canvas.footnote} {sentence}".strip())
    least = max(110, *(panel.x.least for panel in panels))
    step = len(groups) if len(panels) > len(groups) else 1
    shape = PanelShape(max(3, step), least, lambda width: min(max(0.9 * width, 130), 0.25 * width + 125), step)
    if view.diagonal:  # Square, so that the diagonal looks like one.
        shape = replace(shape, height=lambda width: width, most_width=330)
    figure, grid = canvas.figure(panels, shape, traces, _legend(view, table, colours, series, dashes))
    figure.add_traces([x for index, (rows, y) in enumerate(contents) for x in named_points(view, rows, y, grid, index)])
    return figure.update_layout(matches, shapes=bands, **({"barmode": "overlay"} if isinstance(view, Bars) else {}))


def _equal_ranges(across: Axis, up: Axis, values: pd.DataFrame) -> tuple[Axis, Axis]:
    """Both axes over the values of both, so that y = x runs from corner to corner. Very wide intervals run off them."""
    if across.log or up.log:
        return across, up
    low, high = min(across.low, up.low), max(across.high, up.high)
    points = values.to_numpy(float, na_value=np.nan)
    if (points := points[np.isfinite(points)]).size and (span := np.ptp(points)):
        low, high = max(low, float(points.min() - 0.25 * span)), min(high, float(points.max() + 0.25 * span))
    margin = 0.06 * ((high - low) or abs(high) or 1)
    ends: dict[str, Any] = {"low": low, "high": high, "settings": {"range": [low - margin, high + margin]}}
    return replace(across, **ends), replace(up, **ends)


def _in_words(view: Chart, column: str | None, name: object) -> str:
    """A panel's or a series's name. A code, such as `by_mlps` or a scope, may have words among the view's labels."""
    is_code = column in ("scope", "method") or (column != "checkpoint" and "_" in str(name))
    return view.labels.get(str(name), str(name)) if is_code else str(name)


def _panel_traces(
    view: Chart,
    rows: pd.DataFrame,
    y: str,
    up: Axis,
    colours: dict[str, str],
    series: list[Any],
    dashes: dict[str, int],
) -> list[Any]:
    traces: list[Any] = guide_lines.guides(view, rows, colours)
    lines = len(rows.drop_duplicates([view.colour, *listed(view.series)]))
    places = np.unique(rows[view.x].dropna())
    # Many bands blend into one, and beside a diagonal they hide it. Error bars then take their place.
    is_tangled = lines > _MOST_BANDS and len(places) <= _MOST_BARS and f"{y}_low" in rows
    banded = isinstance(view, Lines) and len(places) > 1 and not (view.diagonal or is_tangled)
    slots, spread = len(colours) * len(series), 0.8 if isinstance(view, Bars) else 0.6
    if isinstance(view, Lines) and is_tangled and view.x not in view.log and len(places) > 1:
        spread = 0.35 * np.diff(places).min()
    elif not (isinstance(view, Points | Bars) and rows[view.x].duplicated().any()):
        slots = 1
    for c, (label, colour) in enumerate(colours.items()):
        for s, member in enumerate(series):
            line = filtered(rows, {view.colour: [label]} | ({view.series: [member]} if view.series else {}))
            slot = c * len(series) + s
            shift = spread * ((slot + 0.5) / slots - 0.5) if slots > 1 else 0
            controls = _controls(view, line)
            drawn = guide_lines.crosses(view, line, up, colour, slot)
            for is_control, part in ((True, controls), (False, line.drop(controls.index))):
                look = _mark(view, colour, dashes.get(label, s), len(part), is_control)
                drawn += _traces(view, part, y, look, shift, spread / slots, banded) if len(part) else []
            traces += [trace.update(name=literal(label), legendgroup=str(label), showlegend=False) for trace in drawn]
    return traces + (outliers.edge_marks(view, rows, y, up, colours) if view.clip else [])


def _legend(
    view: Chart, table: pd.DataFrame, colours: dict[str, str], series: list[Any], dashes: dict[str, int]
) -> list[LegendEntry]:
    """One entry for each colour and one for each dash, not one for every combination."""
    entries = [(str(x), _mark(view, colour, dashes.get(x, 0))) for x, colour in colours.items() if x != ""]
    for index, name in enumerate(series if view.series else ()):
        entries.append((_in_words(view, view.series, name), _mark(view, _GREY, index)))
    if isinstance(view, Bars):
        entries = [(name, _swatch(look["marker"]["color"], look["marker"]["opacity"])) for name, look in entries]
    if len(_controls(view, table)):
        look = _swatch(_BAND) if isinstance(view, Points | Bars) else _mark(view, _GREY, 0, is_control=True)
        entries.append((view.controls_label, look))
    return [*entries, *guide_lines.legend(view, table)]


def _swatch(colour: str, opacity: float = 1) -> dict[str, Any]:
    return {"mode": "markers", "marker": {"color": colour, "opacity": opacity, "symbol": "square", "size": 12}}


def _controls(view: Chart, rows: pd.DataFrame) -> pd.DataFrame:
    return filtered(rows, view.controls) if view.controls else rows[:0]


def _control_bands(view: Chart, rows: pd.DataFrame, place: dict[str, str]) -> list[dict[str, Any]]:
    """A grey ground behind each run of places that holds controls."""
    if not isinstance(view, Points | Bars):
        return []
    places = np.unique(_controls(view, rows)[view.x])
    runs = [run for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(run)]
    band = {"type": "rect", "xref": place["xaxis"], "yref": f"{place['yaxis']} domain", "y0": 0, "y1": 1}
    band |= {"fillcolor": _BAND, "line": {"width": 0}, "layer": "below", "opacity": 0.7}
    return [band | {"x0": run[0] - 0.5, "x1": run[-1] + 0.5} for run in runs]


def _mark(view: Chart, colour: str, series: int, points: int = 0, is_control: bool = False) -> dict[str, Any]:
    small = isinstance(view, Scatter) and points > 500
    opacity = 0.45 if small else 0.75 if isinstance(view, Scatter) else 0.55**series if isinstance(view, Bars) else 1
    size = 3 if small else 5 if isinstance(view, Lines) or points > 100 else 7
    marker: dict[str, Any] = {"color": colour, "size": size, "opacity": opacity}
    marker["symbol"] = style.SYMBOLS[series % len(style.SYMBOLS)]
    if is_control and isinstance(view, Scatter | Lines):
        marker |= {"symbol": "x-thin", "line": {"color": colour, "width": 1.2}}
    return {
        "mode": "markers" if not isinstance(view, Lines) else "lines" if points > 60 else "lines+markers",
        "line": {
            "color": colour,
            "width": 0.7 if is_control else 1.8,
            "dash": style.DASHES[series % len(style.DASHES)],
        },
        "marker": marker,
    }


def _error_bars(rows: pd.DataFrame, column: str, colour: str) -> dict[str, Any] | None:
    if f"{column}_low" not in rows:
        return None
    above, below = rows[f"{column}_high"] - rows[column], rows[column] - rows[f"{column}_low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "color": colour, "thickness": 1, "width": 0}


def _traces(
    view: Chart, rows: pd.DataFrame, y: str, look: dict[str, Any], shift: float, width: float, banded: bool
) -> list[Any]:
    """One colour's and one series's points, moved by `shift` along x to clear the others at the same places."""
    rows, colour = rows.sort_values(view.x), look["marker"]["color"]
    named = [view.point_names, view.series, *(view.hover or [view.ticks.get(view.x, "")])]
    hover = hover_text(list(dict.fromkeys(filter(None, named))), rows)
    points = {"x": (rows[view.x] + shift).tolist(), "y": rows[y].tolist(), "hovertext": hover}
    points |= {"customdata": rows[view.x].tolist()} if shift else {}
    if isinstance(view, Bars):
        marker = {"color": colour, "opacity": look["marker"]["opacity"]}
        # With its own offset and base, a bar stays in place whatever `barmode` a composed figure has.
        bars = go.Bar(
            **points, width=width, offset=-width / 2, base=0, marker=marker, error_y=_error_bars(rows, y, style.INK)
        )
        return [bars.update(hovertext=hover or [""] * len(rows))]
    trace = go.Scatter(**points, **look)
    if not banded:
        shade = style.translucent(colour, 1 if isinstance(view, Points) else 0.4)
        across = None if isinstance(view, Lines) else _error_bars(rows, view.x, shade)
        return [trace.update(error_x=across, error_y=_error_bars(rows, y, shade))]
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
