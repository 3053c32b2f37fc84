"""A circuit as a layered graph, from the input at the bottom to the logits at the top; or two circuits' difference."""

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
from interp.results.figures.circuit_layout import CircuitLayout, Point, lay_out
from interp.results.figures.grid import Panel, refs
from interp.results.figures.sizes import size_of
from interp.results.views import CircuitDiagram

MOST_DRAWN = 200
_TYPE, _BOX, _ROW = 11, 19, 52  # Pixels: a label's size, a box's height, and the distance between rows.
_GREY = "#8a8a8a"
_INTO = {"q": "Into a query", "k": "Into a key", "v": "Into a value", "": "Into an MLP or the logits"}
_INTO_COLOURS = dict(zip(_INTO.values(), ["#AA3377", "#228833", "#4477AA", _GREY], strict=True))
_AGAINST = "Replacing it raises the metric"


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


def _drawing(heading: str, edges: pd.DataFrame, room: float, borders: Mapping[str, str]) -> _Drawing:
    largest = edges["effect"].abs().sort_values(ascending=False, kind="stable").index[:MOST_DRAWN]
    heading += f" (only the first {MOST_DRAWN} by size are drawn)" * (len(edges) > MOST_DRAWN)
    ends = edges.loc[largest, "receiver"].str.extract(r"([^<]+)<?(\w?)")
    edges = edges.loc[largest].assign(node=ends[0], part=ends[1])
    links, names = list(zip(edges["sender"], edges["node"], strict=True)), {*_nodes(edges), "input", "logits"}
    for brief in (False, True):  # "9.6" for "a9.h6", if the full names do not fit.
        labels = {name: name.removeprefix("a").replace(".h", ".") if brief else name for name in sorted(names)}
        layout = lay_out(links, {name: text_fitting.width(text, _TYPE) + 7 for name, text in labels.items()}, room)
        if not layout.crowded:
            break
    return _Drawing(heading, edges, labels, layout, borders)


def _heads(heads: pd.DataFrame, room: float) -> _Drawing:
    """A circuit of heads has every edge between them, so it is drawn as a row of heads for each layer."""
    labels = dict(zip(heads["sender"], (heads["sender"] + " at " + heads["positions"]), strict=True))
    labels = {name: text_fitting.cut(text.removesuffix(" at "), 150, _TYPE) for name, text in labels.items()}
    nodes, row, x, last = {}, -1, 0.0, None
    for name, text in labels.items():
        layer, width = name.partition(".")[0], text_fitting.width(text, _TYPE) + 14
        if layer != last or x + width > room:
            row, x, last = row + 1, 0.0, layer
        nodes[name], x = (x + width / 2, float(row)), x + width
    heading = f"{len(heads)} heads, with the input and every MLP"
    return _Drawing(heading, heads[:0].assign(kind="", node="", part=""), labels, CircuitLayout(nodes, {}, False), {})


def _difference(names: Sequence[str], first: pd.DataFrame, second: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    both = first.merge(second, "outer", ["sender", "receiver"], indicator="kind")
    kinds = {"both": "In both", "left_only": f"Only in {names[0]}", "right_only": f"Only in {names[1]}"}
    shared = (both["kind"] == "both").sum()
    heading = f"{names[0]} and {names[1]} share {shared} of {len(both)} edges"
    effect = both[["effect_x", "effect_y"]].mean(axis=1)
    return heading, both.assign(effect=effect, kind=both["kind"].astype(str).map(kinds))


def _curve(route: Sequence[Point], shift: float, half_box: float) -> tuple[list[float], list[float]]:
    """A smooth line that crosses each row upright, and so passes between the boxes."""
    t = np.linspace(0, 1, 17)
    xs, ys = [], []
    for (x0, y0), (x1, y1) in pairwise(route):
        xs.append(x0 + (x1 - x0) * t**2 * (3 - 2 * t) + shift)
        ys.append(y0 + half_box + (y1 - y0 - 2 * half_box) * t * (1.2 - 0.6 * t + 0.4 * t**2))
    return np.concatenate(xs).round(1).tolist(), np.concatenate(ys).round(3).tolist()


def _lines(drawing: _Drawing, colours: Mapping[str, str], largest: float, pitch: float) -> list[dict[str, Any]]:
    edges, traces = drawing.edges.sort_values("part", key=lambda parts: parts.map("qkv".find)), []
    widths = (0.6 + 3.9 * (edges["effect"].abs() / largest) ** 0.6).fillna(1.4)
    alongside = widths.add(0.8).groupby([edges["sender"], edges["node"]])  # q, k and v from one sender share a route.
    shifts = alongside.cumsum() - (widths + 0.8) / 2 - alongside.transform("sum") / 2
    for edge in edges.assign(width=widths, shift=shifts).sort_values("width", kind="stable").itertuples():
        x, y = _curve(drawing.layout.routes[edge.sender, edge.node], edge.shift, 0.42 * _BOX / pitch)
        line = {"color": colours[edge.kind], "width": edge.width, "dash": "5px,3px" if edge.effect > 0 else "solid"}
        effect = "" if np.isnan(edge.effect) else f": effect {edge.effect:.3g}"
        hover = {"hovertext": style.literal(f"{edge.sender}->{edge.receiver}{effect}"), "hoverinfo": "text"}
        look = {"mode": "lines", "line": line, "opacity": 0.85, "legendgroup": edge.kind, "showlegend": False}
        traces.append({"type": "scatter", "x": x, "y": y, **look, **hover})
    return traces


def _boxes(drawing: _Drawing) -> list[dict[str, Any]]:
    fills = {"a": "white", "m": "#eeeeee"}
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


def _figure(circuits: Mapping[str, pd.DataFrame], canvas: Canvas) -> go.Figure:
    labels = list(canvas.checkpoints or circuits)
    colours = {"In both": "#b0b0b0"} | _INTO_COLOURS
    colours |= {f"Only in {label}": colour for label, colour in zip(labels, style.palette(len(labels)), strict=True)}
    room = canvas.size.width - 36
    drawings = _drawings(circuits, colours, room)
    edges, rows = pd.concat([drawing.edges for drawing in drawings]), max(d.layout.rows for d in drawings)
    legend = [(kind, {"mode": "lines", "line": {"color": colours[kind], "width": 3}}) for kind in colours]
    legend = [entry for entry in legend if (edges["kind"] == entry[0]).any()]
    if (edges["effect"] > 0).any():
        legend.append((_AGAINST, {"mode": "lines", "line": {"color": style.INK, "width": 2, "dash": "5px,3px"}}))
    if (largest := edges["effect"].abs().max()) > 0:
        scale = f"An edge's width grows with the size of its effect, up to {largest:.3g}. {canvas.footnote}"
        canvas = replace(canvas, footnote=scale.strip())

    def hidden(low: float, high: float) -> Axis:
        return Axis("", low, high, labels={0: ""}, settings={"visible": False, "range": [low, high]})

    panels = [Panel(hidden(0, room), hidden(-0.4, d.layout.rows - 0.6), detail=d.heading) for d in drawings]
    height = (rows - 0.2) * (_ROW if len(edges) else 1.5 * _BOX)
    figure, grid = canvas.figure(panels, PanelShape(1, room, lambda _: height), [], legend)
    boxes = []
    for index, drawing in enumerate(drawings):
        lines = _lines(drawing, colours, largest, grid.panel_height / drawing.layout.rows)
        figure.add_traces([trace | refs(index) for trace in lines or [{"type": "scatter", "showlegend": False}]])
        on_axes = dict(zip(("xref", "yref"), refs(index).values(), strict=True))
        boxes += [box | on_axes for box in _boxes(drawing)]
    return figure.update_layout(annotations=[*figure.layout.annotations, *boxes])


def draw_circuits(circuits: Mapping[str, pd.DataFrame], size: str | float) -> go.Figure:
    """One circuit, or each later one's difference from the first. A table has `sender`, `receiver` and `effect`."""
    return _figure(circuits, Canvas("Circuit" if len(circuits) == 1 else "Two circuits", size=size_of(size)))


def circuit_diagram(view: CircuitDiagram, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    columns = {view.x: "sender", view.y: "receiver", view.value: "effect"}
    edges = table[list(columns)].rename(columns=columns)
    return _figure({label: edges[table["checkpoint"] == label] for label in canvas.checkpoints}, canvas)
