"""A circuit as a layered graph, from the input at the bottom to the logits at the top; or two circuits' difference."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style, text_fitting
from interp.results.figures.axes import Axis
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.circuit_layout import CircuitLayout, Point, lay_out, layer_of
from interp.results.figures.grid import Panel, refs
from interp.results.figures.sizes import size_of
from interp.results.views import CircuitDiagram

MOST_DRAWN = 200
_TYPE, _BOX, _ARROW = 11, 19, 6  # Pixels: a label's size, a box's height, and an arrowhead's length.
_PITCHES = 33, 52  # The least and the most distance between two rows.
_LAYER_NAMES = 22  # The width that they take, left of the nodes.
_GREY = "#8a8a8a"
_INTO = {"q": "Into a query", "k": "Into a key", "v": "Into a value", "": "Into an MLP or the logits"}
_INTO_COLOURS = dict(zip(_INTO.values(), ["#AA3377", "#228833", "#4477AA", _GREY], strict=True))
#: What a dashed edge means, by the quantity that is drawn. Any other quantity has no known sign, and no dashes.
_AGAINST = {
    "effect": "Replacing it raises the metric",
    "ranking score": "Positive score: replacing it tends to raise the metric",
}


@dataclass(frozen=True)
class _Drawing:
    """One panel. Each edge has a `sender`, a `receiver`, an `effect` and the legend entry that is its `kind`."""

    heading: str
    edges: pd.DataFrame
    labels: dict[str, str]
    layout: CircuitLayout
    borders: Mapping[str, str]  # The colours of the nodes that only one of two circuits has.


def _nodes(edges: pd.DataFrame) -> set[str]:
    return {*edges["sender"], *(receiver.partition("<")[0] for receiver in edges["receiver"])}


def _box_width(name: str) -> float:
    return text_fitting.width(name, _TYPE) + 7


def _drawing(heading: str, edges: pd.DataFrame, room: float, borders: Mapping[str, str]) -> _Drawing:
    largest = edges["effect"].abs().sort_values(ascending=False, kind="stable").index[:MOST_DRAWN]
    heading += f" (only the first {MOST_DRAWN} by size are drawn)" * (len(edges) > MOST_DRAWN)
    ends = edges.loc[largest, "receiver"].str.extract(r"([^<]+)<?(\w?)")
    edges = edges.loc[largest].assign(node=ends[0], part=ends[1])
    links, names = list(zip(edges["sender"], edges["node"], strict=True)), {*_nodes(edges), "input", "logits"}
    layout = lay_out(links, {name: _box_width(name) for name in sorted(names)}, room)
    return _Drawing(heading, edges, {name: name for name in names}, layout, borders)


def _heads(heads: pd.DataFrame, room: float) -> _Drawing:
    """A circuit of heads has every edge between them, so it is drawn as a row of heads for each layer."""
    labels = dict(zip(heads["sender"], (heads["sender"] + " at " + heads["positions"]), strict=True))
    labels = {name: text_fitting.cut(text.removesuffix(" at "), 150, _TYPE) for name, text in labels.items()}
    nodes, row, x, last = {}, -1, 0.0, None
    for name, text in sorted(labels.items(), key=lambda item: layer_of(item[0])):
        layer, width = name.partition(".")[0], text_fitting.width(text, _TYPE) + 14
        if layer != last or x + width > room:
            row, x, last = row + 1, 0.0, layer
        nodes[name], x = (x + width / 2, float(row)), x + width
    heading = f"{len(heads)} heads, with the input and every MLP"
    return _Drawing(heading, heads[:0].assign(kind="", node="", part=""), labels, CircuitLayout(nodes, {}), {})


def _difference(names: Sequence[str], first: pd.DataFrame, second: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    both = first.merge(second, "outer", ["sender", "receiver"], indicator="kind")
    kinds = {"both": "In both", "left_only": f"Only in {names[0]}", "right_only": f"Only in {names[1]}"}
    shared = (both["kind"] == "both").sum()
    heading = f"{names[0]} and {names[1]} share {shared} of {len(both)} edges"
    effect = both[["effect_x", "effect_y"]].mean(axis=1)
    return heading, both.assign(effect=effect, kind=both["kind"].astype(str).map(kinds))


def _curve(route: Sequence[Point], shifts: Sequence[float], pitch: float) -> tuple[list[float], list[float]]:
    """A smooth line that crosses each row upright, and so passes between the boxes. It stops at its arrowhead."""
    t, half_box = np.linspace(0, 1, 11), 0.45 * _BOX / pitch
    points = [(x + shift, y) for (x, y), shift in zip(route, shifts, strict=True)]
    xs, ys = [], []
    for index, ((x0, y0), (x1, y1)) in enumerate(pairwise(points), 2):
        bottom, top = y0 + half_box, y1 - half_box - (index == len(points)) * _ARROW / pitch
        xs.append(x0 + (x1 - x0) * t**2 * (3 - 2 * t))
        ys.append(bottom + (top - bottom) * t * (1.2 - 0.6 * t + 0.4 * t**2))
    return np.concatenate(xs).round(1).tolist(), np.concatenate(ys).round(3).tolist()


def _ports(nodes: pd.Series, towards: Sequence[float]) -> pd.Series:
    """Where each edge meets its node's box, in pixels from the middle: side by side, in the order of `towards`."""
    order = pd.Series(towards, nodes.index, float).groupby(nodes)
    count = order.transform("size")
    step = ((nodes.map(_box_width) - 8) / count).clip(upper=_ARROW + 2)
    return (order.rank(method="first") - (count + 1) / 2) * step


def _lines(
    drawing: _Drawing, colours: Mapping[str, str], largest: float, pitch: float, quantity: str
) -> list[dict[str, Any]]:
    """Each edge, and then the arrowheads of each kind of edge."""
    if drawing.edges.empty:
        return []
    edges, traces = drawing.edges.sort_values("part", key=lambda parts: parts.map("qkv".find)), []
    widths = (0.6 + 3.4 * (edges["effect"].abs() / largest) ** 0.6).fillna(1.4)
    alongside = widths.add(0.8).groupby([edges["sender"], edges["node"]])  # q, k and v from one sender share a route.
    routes = [drawing.layout.routes[link] for link in zip(edges["sender"], edges["node"], strict=True)]
    edges = edges.assign(
        width=widths,
        shift=alongside.cumsum() - (widths + 0.8) / 2 - alongside.transform("sum") / 2,
        leaves=_ports(edges["sender"], [route[1][0] for route in routes]),
        arrives=_ports(edges["node"], [route[-2][0] for route in routes]),
    )
    tips = defaultdict(list)
    for edge in edges.sort_values("width", kind="stable").itertuples():
        route = drawing.layout.routes[edge.sender, edge.node]
        x, y = _curve(route, [edge.leaves, *[edge.shift] * (len(route) - 2), edge.arrives], pitch)
        dash = "5px,3px" if edge.effect > 0 and quantity in _AGAINST else "solid"
        effect = "" if np.isnan(edge.effect) else f": {quantity} {edge.effect:.3g}"
        hover = {"hovertext": style.literal(f"{edge.sender}->{edge.receiver}{effect}"), "hoverinfo": "text"}
        look = {"mode": "lines", "line": {"color": colours[edge.kind], "width": edge.width, "dash": dash}}
        traces.append({"x": x, "y": y, "legendgroup": edge.kind, "opacity": 0.85, **look, **hover})
        tips[edge.kind].append((x[-1], y[-1] + 0.25 * _ARROW / pitch, _ARROW + edge.width))
    for kind, own in tips.items():
        x, y, sizes = map(list, zip(*own, strict=True))
        marker = {"symbol": "triangle-up", "size": sizes, "color": colours[kind], "opacity": 1, "line": {"width": 0}}
        traces.append({"x": x, "y": y, "legendgroup": kind, "mode": "markers", "marker": marker, "hoverinfo": "skip"})
    return [{"type": "scatter", "showlegend": False, **trace} for trace in traces]


def _layers(layout: CircuitLayout, xref: str, yref: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A band behind the rows of every second layer, and each layer's name beside its rows."""
    rows = defaultdict(list)
    for name, (_, row) in layout.nodes.items():
        rows[layer_of(name)].append(row)
    bands, names = [], []
    for index, layer in enumerate(sorted(filter(math.isfinite, rows))):
        low, high = min(rows[layer]), max(rows[layer])
        band = {"type": "rect", "xref": f"{xref} domain", "yref": yref, "x0": 0, "x1": 1, "layer": "below"}
        bands += [band | {"y0": low - 0.5, "y1": high + 0.5, "fillcolor": "#f4f4f4", "line": {"width": 0}}] * (
            index % 2 == 0
        )
        place = {"xref": xref, "yref": yref, "x": -_LAYER_NAMES, "y": (low + high) / 2, "xanchor": "left"}
        names.append({"text": f"L{layer}", "font": {"size": 10, "color": "#666666"}, "showarrow": False, **place})
    return bands, names


def _boxes(drawing: _Drawing) -> list[dict[str, Any]]:
    fills = {"a": "white", "m": "#e2e2e2"}
    return [
        {
            "x": x,
            "y": row,
            "text": style.literal(drawing.labels[name]),
            "hovertext": name,
            "font": {"size": _TYPE, "color": style.INK if name[0] in fills else "white"},
            "bgcolor": fills.get(name[0], "#444444"),
            "bordercolor": drawing.borders.get(name, "#444444"),
            "borderwidth": 2 if name in drawing.borders else 1,
            "borderpad": 1 if name in drawing.borders else 2,
            "showarrow": False,
        }
        for name, (x, row) in drawing.layout.nodes.items()
    ]


def _drawings(circuits: Mapping[str, pd.DataFrame], colours: Mapping[str, str], room: float) -> list[_Drawing]:
    (baseline, first), *others = circuits.items()
    if "positions" in first:
        return [_heads(first, room)]
    if not others:
        kinds = [_INTO[receiver.partition("<")[2][:1]] for receiver in first["receiver"]]
        return [_drawing(f"{len(first)} edges", first.assign(kind=kinds), room, {})]
    drawings = []
    for label, edges in others:
        sides = ((baseline, first, edges), (label, edges, first))
        borders = {node: colours[f"Only in {name}"] for name, own, rest in sides for node in _nodes(own) - _nodes(rest)}
        drawings.append(_drawing(*_difference([baseline, label], first, edges), room, borders))
    return drawings


def circuit_figure(circuits: Mapping[str, pd.DataFrame], canvas: Canvas, quantity: str = "effect") -> go.Figure:
    """One circuit, or each later one's difference from the first. A table has `sender`, `receiver` and `effect`."""
    labels = list(canvas.checkpoints or circuits)
    colours = {"In both": "#b0b0b0"} | _INTO_COLOURS
    colours |= {f"Only in {label}": colour for label, colour in zip(labels, style.palette(len(labels)), strict=True)}
    room = canvas.size.width - 36 - _LAYER_NAMES
    drawings = _drawings(circuits, colours, room)
    edges, rows = pd.concat([drawing.edges for drawing in drawings]), max(d.layout.rows for d in drawings)
    legend = [(kind, {"mode": "lines", "line": {"color": colours[kind], "width": 3}}) for kind in colours]
    legend = [entry for entry in legend if (edges["kind"] == entry[0]).any()]
    if (edges["effect"] > 0).any() and quantity in _AGAINST:
        dashed = {"mode": "lines", "line": {"color": style.INK, "width": 2, "dash": "5px,3px"}}
        legend.append((_AGAINST[quantity], dashed))
    if (largest := edges["effect"].abs().max()) > 0:
        scale = f"An edge's width grows with the size of its {quantity}, up to {largest:.3g}. {canvas.footnote}"
        canvas = replace(canvas, footnote=scale.strip())

    def hidden(low: float, high: float, shortest: float = 0) -> Axis:
        settings = {"visible": False, "range": [low, high]}
        return Axis("", low, high, labels={0: ""}, settings=settings, shortest=shortest)

    least, most = _PITCHES if len(edges) else (1.5 * _BOX, 1.5 * _BOX)
    across = hidden(-_LAYER_NAMES, room)
    panels = [Panel(across, hidden(-0.5, d.layout.rows - 0.5, rows * least), detail=d.heading) for d in drawings]
    height = min(max(rows * least, 420), rows * most)
    figure, grid = canvas.figure(panels, PanelShape(1, room, lambda _: height), [], legend)
    notes, shapes = [], []
    for index, drawing in enumerate(drawings):
        lines = _lines(drawing, colours, largest, grid.panel_height / drawing.layout.rows, quantity)
        figure.add_traces([trace | refs(index) for trace in lines or [{"type": "scatter", "showlegend": False}]])
        xref, yref = refs(index).values()
        bands, names = _layers(drawing.layout, xref, yref)
        notes += [*(box | {"xref": xref, "yref": yref} for box in _boxes(drawing)), *names]
        shapes += bands
    return figure.update_layout(annotations=[*figure.layout.annotations, *notes], shapes=shapes)


def draw_circuits(circuits: Mapping[str, pd.DataFrame], size: str | float, quantity: str = "effect") -> go.Figure:
    canvas = Canvas("Circuit" if len(circuits) == 1 else "Two circuits", size=size_of(size))
    return circuit_figure(circuits, canvas, quantity)


def circuit_diagram(view: CircuitDiagram, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    columns = {view.x: "sender", view.y: "receiver", view.value: "effect"}
    edges = table[list(columns)].rename(columns=columns)
    circuits = {label: edges[table["checkpoint"] == label] for label in canvas.provenance}
    return circuit_figure(circuits, canvas, view.quantity)
