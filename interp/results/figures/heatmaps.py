"""Heat maps side by side on one colour scale, and the difference between two checkpoints' maps."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import NormscopeError
from interp.results.figures import head_labels, style, text_fitting
from interp.results.figures.axes import SMALL, axis, title
from interp.results.figures.canvas import NARROW, Canvas, PanelShape
from interp.results.figures.footnotes import is_zero_by_algebra
from interp.results.figures.grid import Grid, Panel, refs
from interp.results.figures.restyling import ColourScale
from interp.results.figures.style import literal
from interp.results.views import Heatmap, listed

_BESIDE = 115  # About the pixels that the y axis and the colour bar take.
_BARE = {"showgrid": False, "zeroline": False}


@dataclass(frozen=True)
class _Map:
    """The rows of one checkpoint and panel, or the difference between two checkpoints' rows."""

    checkpoint: str
    panel: tuple[Any, ...]
    rows: pd.DataFrame
    is_difference: bool = False


def _ends(cells: pd.Index) -> list[float]:
    """The outer edges of the first and the last cell."""
    first, last = (cells[1] - cells[0], cells[-1] - cells[-2]) if len(cells) > 1 else (1, 1)
    return [float(cells[0] - first / 2), float(cells[-1] + last / 2)]


def _places(rows: pd.DataFrame, column: str) -> pd.Index:
    """The cells along one axis. A layer or head that was left out keeps its place, or its neighbours would cover it."""
    places = pd.Index(rows[column]).unique().sort_values()
    is_counted = column in ("layer", "head") and pd.api.types.is_integer_dtype(places)
    return pd.RangeIndex(places[0], places[-1] + 1) if is_counted else places


def _differences(view: Heatmap, maps: list[_Map], canvas: Canvas) -> list[_Map]:
    """Each map minus the first checkpoint's, where the two are of one family and have the same cells and ticks."""
    values, asked = listed(view.value), canvas.styling.get("difference")
    cell = list(dict.fromkeys([view.y, view.x, *(view.ticks[key] for key in (view.y, view.x) if key in view.ticks)]))
    labels = list(dict.fromkeys(one.checkpoint for one in maps))
    entries = {label: canvas.provenance.get(label, {}) for label in labels}
    # Under `by=`, each level of a checkpoint is compared with the same level of the first.
    baselines = {x: next(y for y in labels if entries[y].get("level") == entries[x].get("level")) for x in labels}
    is_pair = len(labels) == 2 * len(set(baselines.values()))
    is_crowded = len(values) > 1 and canvas.size.width < NARROW
    is_redundant = any(is_zero_by_algebra(view, one.checkpoint, one.rows[values], canvas.provenance) for one in maps)
    if not (view.difference and is_pair and not is_crowded and not is_redundant if asked is None else asked):
        return []
    cells = {(one.checkpoint, one.panel): one.rows.set_index(cell)[values].sort_index() for one in maps}
    found = []
    for (label, panel), own in cells.items():
        baseline = baselines[label]
        first = cells.get((baseline, panel))
        related = asked or entries[label].get("family") == entries[baseline].get("family")
        if label != baseline and related and first is not None and own.index.equals(first.index):
            name = f"{canvas.marked(label)} − {canvas.marked(baseline)}"
            found.append(_Map(name, panel, (own - first).reset_index(), is_difference=True))
    if asked and not found:
        raise NormscopeError("difference=True needs two checkpoints whose maps have the same rows and columns.")
    return found


def _reach(view: Heatmap, maps: list[_Map], floor: float) -> tuple[float, float]:
    """The least value, and the largest size that the colour scale must show."""
    cells = np.concatenate([one.rows[listed(view.value)].to_numpy(float, na_value=np.nan) for one in maps])
    finite = cells[np.isfinite(cells)]
    # Without a floor, a map of rounding errors would be stretched over the whole colour scale.
    largest = max(float(np.abs(finite).max(initial=0)), floor) or 1.0
    if view.clip and finite.size and largest > 3 * (most := float(np.quantile(np.abs(finite), 0.985))) > 0:
        largest = most
    return float(finite.min(initial=0)), largest


def _head_labels(view: Heatmap, canvas: Canvas) -> head_labels.HeadLabels | None:
    if "head_labels" not in canvas.styling:
        return None
    words = [f"{column} {title(view, column)}".lower().split() for column in (view.x, view.y)]
    if "head" not in words[0] or "layer" not in words[1] or view.x in view.ticks:
        raise NormscopeError(f"head_labels is for a map of layers and heads, and the view {view.name!r} is not one.")
    return head_labels.labels_from(canvas.styling["head_labels"], canvas.provenance)


def _arranged(maps: list[_Map], values: list[str], fitting: float) -> tuple[list[tuple[_Map, str]], int]:
    """Each panel's map and value column in reading order, and how many belong in one row. `fitting` fit side by side.

    A checkpoint's value columns make a row. Checkpoints make the row instead if a difference stands beside them, or if
    there are two and only two panels fit.
    """
    panels = list(dict.fromkeys(one.panel for one in maps))
    checkpoints = len({one.checkpoint for one in maps})
    has_differences = maps[-1].is_difference and len(maps) == checkpoints * len(panels) == 3 * len(panels)
    if has_differences or len(maps) == 2 <= fitting < len(values):
        rows = [(panel, value) for panel in panels for value in values]
        drawn = [(one, value) for panel, value in rows for one in maps if one.panel == panel]
        return drawn, checkpoints if has_differences else 2
    return [(one, value) for one in maps for value in values], len(values)


def heatmaps(view: Heatmap, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """One map for each checkpoint, panel and value column."""
    y, values = view.y, listed(view.value)
    groups = table.groupby(["checkpoint", *listed(view.panel)], sort=False)
    maps = [_Map(str(checkpoint), tuple(names), rows) for (checkpoint, *names), rows in groups]
    differences, labels = _differences(view, maps, canvas), _head_labels(view, canvas)
    if labels:
        canvas = replace(canvas, footnote=f"{canvas.footnote} {labels.key}".strip())

    least_value, largest = _reach(view, maps, view.floor)
    limits = canvas.styling.get("colour_limits", (-largest if view.diverging else least_value, largest))
    scale_title = canvas.styling.get("colour_title", title(view, "value" if values[1:] else values[0]))
    scale = {
        "colorscale": style.DIVERGING if view.diverging else style.SEQUENTIAL,
        "cmin": limits[0],
        "cmax": limits[1],
    }
    second_scale: ColourScale | None = None
    if differences and not view.diverging:  # A difference has a sign, so it cannot share a scale that has none.
        _, most = _reach(view, differences, 0.01 * largest)
        second_scale = ("Difference", {"colorscale": style.DIVERGING, "cmin": -most, "cmax": most})

    least = max(80 if values[1:] or differences else 110, *(axis(view, view.x, one.rows).least for one in maps))
    least = max(least, (34 if view.cell_text else 9 if labels else 0) * table[view.x].nunique())
    drawn, step = _arranged(maps + differences, values, (canvas.size.width - _BESIDE) // (least + 22))
    panels: list[Panel] = []
    traces, remarks, worded = [], {}, {}
    for one, value in drawn:
        rows, place, apart = one.rows, refs(len(panels)), second_scale if one.is_difference else None
        traces.append(_cells(view, rows, value, "Difference" if one.is_difference else scale_title).update(place))
        traces[-1].coloraxis = "coloraxis2" if apart else "coloraxis"
        low, high = (apart[1]["cmin"], apart[1]["cmax"]) if apart else limits
        beyond = rows[(rows[value] < low) | (rows[value] > high)]
        if len(beyond) and "colour_limits" not in canvas.styling and not labels:
            traces.append(_printed(beyond[view.x], beyond[y], beyond[value].map(_short)).update(place))
        shade = (rows[value] - low) / ((high - low) or 1)
        is_dark = (shade - 0.5).abs() > 0.3 if view.diverging or apart else shade > 0.55
        if labels and not one.is_difference:
            own = labels.table[labels.table["checkpoint"] == one.checkpoint].drop_duplicates(["layer", "head"])
            cells = pd.MultiIndex.from_frame(rows[[y, view.x]])
            texts = own.set_index(["layer", "head"])["initials"].reindex(cells).fillna("").tolist()
            worded[len(panels)] = rows.assign(text=texts, is_dark=is_dark)
        elif view.cell_text and not one.is_difference:
            worded[len(panels)] = rows.assign(text=rows[view.cell_text], is_dark=is_dark)
        if not one.is_difference and is_zero_by_algebra(view, one.checkpoint, rows[[value]], canvas.provenance):
            remarks[len(panels)] = f"Zero by algebra: {view.zero_by_algebra}"
        elif (known := rows[value].dropna()).empty:
            remarks[len(panels)] = "No values"
        elif not known.any():
            remarks[len(panels)] = "No difference" if one.is_difference else "Zero throughout"
        across = axis(view, view.x, rows, range=_ends(_places(rows, view.x)))
        down = axis(view, y, rows, range=_ends(_places(rows, y))[::-1], **_BARE)
        details = [*filter(None, map(str, one.panel)), *([title(view, value)] if len(values) > 1 else [])]
        panels.append(Panel(across, down, one.checkpoint, f": {', '.join(details)}" if details else ""))

    tall = max(min(4 * table[y].nunique(), 300), *(min(panel.y.least, 560) for panel in panels))
    tall = max(tall, (14 if view.cell_text else 10 if labels else 0) * table[y].nunique())
    shape = PanelShape(
        step if step > 1 else 3, least, lambda width: max(tall, min(0.95 * width, 0.3 * width + 130)), step
    )
    figure, grid = canvas.figure(panels, shape, traces, scale=(scale_title, scale), second_scale=second_scale)
    figure.add_traces([_words(view, rows, grid, index) for index, rows in worded.items()])
    figure.add_traces([_remark(text, grid, index) for index, text in remarks.items()])
    return figure.update_layout(plot_bgcolor="#c4c4c4") if view.grey_gaps else figure


def _cells(view: Heatmap, rows: pd.DataFrame, value: str, quantity: str) -> go.Heatmap:
    """A map of `value`. Where the view has several such columns, a cell's hover gives them all."""
    down, across = _places(rows, view.y), _places(rows, view.x)

    def grid(column: str) -> np.ndarray:
        cells = rows.pivot(index=view.y, columns=view.x, values=column).reindex(index=down, columns=across)
        return cells.to_numpy(float, na_value=np.nan)

    lines = [f"{literal(title(view, view.y))}: %{{y}}", f"{literal(title(view, view.x))}: %{{x}}"]
    trace = go.Heatmap(x=across.tolist(), y=down.tolist(), z=grid(value).tolist(), hoverongaps=False)
    if others := [column for column in listed(view.value) if column != value]:
        places = {value: "z:.4~g"} | {column: f"customdata[{index}]" for index, column in enumerate(others)}
        lines += [literal(quantity), *(f"{literal(title(view, x))}: %{{{places[x]}}}" for x in listed(view.value))]
        short = np.vectorize(lambda x: "–" if np.isnan(x) else f"{x:.4g}".replace("-", "−"))
        trace.customdata = short(np.stack([grid(column) for column in others], axis=-1)).tolist()
    else:
        lines.append(f"{literal(quantity)}: %{{z:.4~g}}")
    return trace.update(hovertemplate="<br>".join(lines) + "<extra></extra>")


def _short(value: float) -> str:
    return f"{value:.0f}" if 10 <= abs(value) < 1e4 else f"{value:.2g}"


def _printed(x: pd.Series, y: pd.Series, texts: pd.Series) -> go.Scatter:
    """The values of cells that are off the scale. A number can be wider than its dark cell, so it has a halo."""
    halo = ", ".join(f"{across}px {up}px 0 {style.INK}" for across in (-0.7, 0.7) for up in (-0.7, 0.7))
    font = {"color": "white", "size": SMALL, "shadow": halo}  # A blurred one would be a bitmap in a PDF.
    look = {"mode": "text", "textfont": font, "hoverinfo": "skip", "showlegend": False}
    return go.Scatter(x=x.tolist(), y=y.tolist(), text=texts.tolist(), **look)


def _words(view: Heatmap, rows: pd.DataFrame, grid: Grid, index: int) -> go.Scatter:
    """Each cell's `text`, cut to the cell's width. A word is left out where not even three letters would fit."""
    room = grid.panel_width / rows[view.x].nunique() - 1
    rows = rows[(rows["text"] != "") & ((rows["text"].str.len() <= 2) | (room >= 20))]
    texts = [literal(text_fitting.cut(text.strip(" ") or "␣", max(room, 20), SMALL)) for text in rows["text"]]
    font = {"size": SMALL, "color": np.where(rows["is_dark"], "white", style.INK).tolist()}
    look = {"mode": "text", "textfont": font, "hoverinfo": "skip", "showlegend": False}
    return go.Scatter(x=rows[view.x].tolist(), y=rows[view.y].tolist(), text=texts, **look, **refs(index))


def _remark(text: str, grid: Grid, index: int) -> go.Scatter:
    """Words in the middle of a map that would otherwise look like a failed drawing."""
    panel, lines = grid.panels[index], text_fitting.wrap(text, grid.panel_width - 8, 11)
    x, y = ([sum(line.settings["range"]) / 2] for line in (panel.x, panel.y))
    look = {"mode": "text", "textfont": {"size": 11, "color": style.INK}, "hoverinfo": "skip", "showlegend": False}
    return go.Scatter(x=x, y=y, text=[text_fitting.markup(lines)], **look, **refs(index))
