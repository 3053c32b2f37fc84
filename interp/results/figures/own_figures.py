"""A user's own plotly Figure, made ready to be a part of a lettered figure: in our style, and at the part's width."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative, sequential

from interp.errors import NormscopeError
from interp.results.figures import style, text_fitting
from interp.results.figures.axes import Axis
from interp.results.figures.canvas import BAR, SURROUND, Shared
from interp.results.figures.grid import HEADING, TITLE
from interp.results.figures.sizes import FigureSize

_SCALED = ("heatmap", "contour", "histogram2d", "histogram2dcontour")  # Traces that have a colour scale of their own.
_BAR_ROOM, _LEAST_HEIGHT = 72, 110  # Pixels: for one colour bar, and for a row of panels.
_SCALE_KEYS = ("colorscale", "reversescale", "showscale", "colorbar", "zmin", "zmax", "zmid", "cmin", "cmax", "cmid")

Settings = dict[str, Any]


def _plain(text: str | None) -> str:
    return html.unescape((text or "").replace("<br>", " "))


def _colour_holder(trace: Settings) -> Settings:
    is_line = trace["type"].startswith("scatter") and "lines" in trace.get("mode", "lines")
    return trace.setdefault("line" if is_line else "marker", {})


def _recolour(data: Sequence[Settings], checkpoints: Sequence[str]) -> None:
    """plotly's default colours become ours, and a checkpoint's its own. Colours that the user chose stay."""
    theirs = [colour.lower() for colour in qualitative.Plotly]
    known = dict(zip(checkpoints, style.palette(len(checkpoints)), strict=True))
    for index, trace in enumerate(trace for trace in data if trace["type"] not in _SCALED):
        if "marker" not in go.Figure([{"type": trace["type"]}]).data[0]:
            continue
        holder = _colour_holder(trace)
        colour = holder.get("color", trace.get("marker", {}).get("color", theirs[index % len(theirs)]))
        if isinstance(colour, str) and colour.lower() in theirs:
            place = theirs.index(colour.lower()) % len(style.CATEGORY_COLOURS)
            holder["color"] = known.get(trace.get("name", ""), style.CATEGORY_COLOURS[place])
            trace.setdefault("marker", {}).setdefault("color", holder["color"])


def _legend(data: Sequence[Settings], layout: Settings, shared: Shared) -> None:
    """Move the entries that plotly would show to the shared legend."""
    shown = [trace for trace in data if trace.get("name") and trace.get("showlegend", trace["type"] not in _SCALED)]
    for trace in shown if layout.get("showlegend", True) else ():
        marker = {key: x for key, x in trace.get("marker", {}).items() if key in ("color", "symbol") and np.isscalar(x)}
        look = {"mode": "markers", "marker": marker | {"symbol": "square", "size": 12}}
        if trace["type"].startswith("scatter"):
            look = {"mode": trace.get("mode", "lines+markers").replace("+text", ""), "marker": marker}
            look["line"] = trace.get("line", {})
        shared.legend.append((_plain(trace["name"]), look))
        trace["legendgroup"] = _plain(trace["name"])
    for trace in data:
        trace["showlegend"] = False


def _colour_axes(data: Sequence[Settings], layout: Settings) -> list[Settings]:
    """Give every colour scale an axis in the layout, where it can be placed. Returns those that have a bar."""
    for trace in data:
        holder = trace if trace["type"] in _SCALED else trace.get("marker", {})
        if "coloraxis" not in holder and (holder is trace or holder.get("showscale") or "colorbar" in holder):
            holder["coloraxis"] = name = f"coloraxis{len([key for key in layout if key.startswith('coloraxis')]) + 2}"
            layout[name] = {key.replace("zm", "cm"): holder.pop(key) for key in _SCALE_KEYS if key in holder}
        elif "coloraxis" in holder:
            layout.setdefault(holder["coloraxis"], {})
    scales = [scale for key, scale in layout.items() if key.startswith("coloraxis")]
    for scale in scales:
        if [colour for _, colour in scale.get("colorscale", ())] in ([], sequential.Plasma):
            scale["colorscale"] = style.DIVERGING if "cmid" in scale else style.SEQUENTIAL
        scale.setdefault("colorbar", {}).update(x=1, y=0.5)
    return [scale for scale in scales if scale.get("showscale", True)]


def _axis(name: str, data: Sequence[Settings], settings: Settings) -> Axis:
    """One of the figure's axes as `Axis` measures it, from the values on it."""
    side = name[0]
    own = [trace for trace in data if trace.get(f"{side}axis", side) == side + name[5:] and side in trace]
    values = pd.Series([value for trace in own for value in np.ravel(trace[side])]).dropna()
    if "ticktext" in settings or (len(values) and pd.api.types.infer_dtype(values) == "string"):
        texts = settings["ticktext"] if "ticktext" in settings else values.unique()
        return Axis("", labels=dict(enumerate(map(str, texts))), longest=np.inf)
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    log = settings.get("type") == "log"
    numbers = numbers[np.isfinite(numbers) & ((numbers > 0) | (not log))]
    return Axis("", numbers.min(), numbers.max(), log=log) if len(numbers) else Axis("", 0, 1000)


def _margins(data: Sequence[Settings], layout: Settings, width: float, height: float, bars: int) -> dict[str, float]:
    """The room that the ticks, the titles and the colour bars need. plotly would find that only in a browser."""
    is_headed = any(note.get("yref") == "paper" and note.get("y", 0) >= 1 for note in layout.get("annotations", ()))
    margin = {"l": 10.0, "r": 16.0, "t": 10.0 + 18 * is_headed, "b": 10.0}
    for name in sorted((key for key in layout if key.startswith(("xaxis", "yaxis"))), reverse=True):
        axis, share = layout[name], layout[name]["domain"][1] - layout[name]["domain"][0]
        length = share * (height if name[0] == "y" else width - margin["l"] - margin["r"] - bars * _BAR_ROOM)
        measured = _axis(name, data, axis)
        ticks, room = measured.up(length) if name[0] == "y" else measured.across(length)
        if ticks.get("tickangle") == 0 and any("<br>" in text for text in ticks.get("ticktext", ())):
            ticks, room = {"tickangle": -90}, 8 + max(map(text_fitting.width, measured.labels.values()))
        style_keys = {key: ticks[key] for key in ("tickangle", "tickfont", "nticks") if key in ticks}
        layout[name] = axis = style_keys | axis | {"automargin": False}
        if axis.get("title", {}).get("text"):
            axis["title"] = {"standoff": 5} | axis["title"]
            room += text_fitting.height(1 + axis["title"]["text"].count("<br>"), TITLE) + 8
        side = axis.get("side", "left" if name[0] == "y" else "bottom")[0]
        margin[side] = max(margin[side], room + 6)
    return margin


def _restyle(data: list[Settings], layout: Settings, size: FigureSize, checkpoints: Sequence[str]) -> None:
    for key in ("xaxis", "yaxis"):
        for trace in data:
            layout.setdefault(key + trace.get(key, "x")[1:], {})
    for axis in (axis for key, axis in layout.items() if key.startswith(("xaxis", "yaxis"))):
        axis.setdefault("domain", [0, 1])
        if all(trace["type"] == "heatmap" for trace in data):  # px.imshow's square cells would not fill the panel.
            axis.pop("scaleanchor", None)
    for note in layout.get("annotations", ()):
        note["font"] = note.get("font", {}) | {"size": min(HEADING, note.get("font", {}).get("size", HEADING))}
    _recolour(data, checkpoints)
    bars = _colour_axes(data, layout)
    rows = len({tuple(axis["domain"]) for key, axis in layout.items() if key.startswith("yaxis")})
    height = min(rows * (0.1 * size.width + _LEAST_HEIGHT), max(_LEAST_HEIGHT, size.most_height - 70))
    margin = _margins(data, layout, size.width, height, len(bars))
    span = size.width - margin["l"] - margin["r"] - _BAR_ROOM * len(bars)
    for index, scale in enumerate(bars):
        title = scale["colorbar"].get("title", {}) | {"side": "right"}
        place = {"x": 1 + (margin["r"] - 16 + index * _BAR_ROOM) / span, "lenmode": "pixels", "len": height, "ypad": 0}
        scale["colorbar"] = BAR | scale["colorbar"] | place | {"title": title}
    margin["r"] += _BAR_ROOM * len(bars)
    layout |= {"margin": margin, "height": height + margin["t"] + margin["b"]}


def _refit(layout: Settings, width: float, shared: Shared) -> None:
    """One of normscope's own figures, which the user may have changed, has its style. Its panels fill the new width."""
    (head, foot), old = layout["meta"][SURROUND], layout["margin"]
    filled = max(axis["domain"][1] for key, axis in layout.items() if key.startswith("xaxis"))
    left = old["l"] - (1 - filled) * (layout["width"] - old["l"] - old["r"])  # Narrow panels were centred.
    right = width - left - (width - left - old["r"]) / filled
    panels = layout["height"] - old["t"] - old["b"]
    panels = min(panels, max(_LEAST_HEIGHT, panels * width / layout["width"]))
    layout["margin"] = {"l": left, "r": right, "t": old["t"] - head, "b": old["b"] - foot}
    layout["height"] = panels + layout["margin"]["t"] + layout["margin"]["b"]
    notes = layout.get("annotations", ())
    shared.remarks += [_plain(note["text"]) for note in notes if note.get("name") == "footnote"]
    layout["annotations"] = [note for note in notes if note.get("name") != "footnote"]


def adopted(
    figure: go.Figure, size: FigureSize, checkpoints: Sequence[str], shared: Shared
) -> tuple[str, list[Settings], Settings]:
    """The figure's title, traces and layout. Its legend and any footnote go to `shared`."""
    if others := [trace.type for trace in figure.data if "xaxis" not in trace] or ["empty"] * (not figure.data):
        raise NormscopeError(f"compose takes figures that have x and y axes, and this one is {others[0]}.")
    data, layout = [trace.to_plotly_json() for trace in figure.data], figure.layout.to_plotly_json()
    if isinstance(layout.get("meta"), dict) and SURROUND in layout["meta"]:
        _refit(layout, size.width, shared)
    else:
        _restyle(data, layout, size, checkpoints)
    _legend(data, layout, shared)
    return _plain(figure.layout.title.text), data, layout | {"width": size.width}
