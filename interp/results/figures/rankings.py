"""Ranked lists as bars, one for each checkpoint, with a menu of layers."""

from dataclasses import replace
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style, text_fitting
from interp.results.figures.axes import SMALL, Axis, axis, hover_text
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Panel, refs
from interp.results.figures.layer_menu import State, add_layer_menu, detail, longest_detail
from interp.results.figures.style import literal
from interp.results.views import Ranking

MOST_RANKED = 20
_LONGEST = 130  # pixels of a label
_REST = "other"  # Drawn in grey, so that the named series stand out.


def rankings(view: Ranking, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    rank, series = view.y, view.series
    table = table[table[rank] <= MOST_RANKED]
    checkpoints, shown = list(table["checkpoint"].unique()), int(table[rank].max())
    named = sorted(set(table[series]) - {_REST})
    colours = dict(zip(named, style.category_palette(len(named)), strict=True))
    colours |= {_REST: "#bbbbbb"} if (table[series] == _REST).any() else {}

    lengths = axis(view, view.x, table, showgrid=True)
    lengths = replace(lengths, low=min(0, lengths.low))
    settings = {"range": [shown + 0.6, 0.4], "showgrid": False, "zeroline": False, "ticklen": 2}
    panels = []
    for index, (checkpoint, rows) in enumerate(table.groupby("checkpoint", sort=False)):
        # The room is set by the longest label of any choice. `low` keeps a list from sharing its neighbour's labels.
        labels = dict.fromkeys(range(1, shown + 1), max(rows[view.ticks[rank]].unique(), key=text_fitting.width))
        ranks = Axis("", low=index, labels={**labels}, longest=_LONGEST, settings=settings)
        across = replace(lengths, settings=lengths.settings | ({"matches": "x"} if index else {}))
        panels.append(Panel(across, ranks, str(checkpoint), longest_detail(table)))
    bars = [go.Bar(orientation="h", showlegend=False, **refs(index)) for index in range(len(panels))]
    legend = [
        (name, {"mode": "markers", "marker": {"color": colour, "symbol": "square", "size": 11}})
        for name, colour in colours.items()
    ]
    figure, grid = canvas.figure(panels, PanelShape(2, 90, lambda _: max(90, 15 * shown)), bars, legend)

    def state(chosen: pd.DataFrame, name: str) -> State:
        lists = [chosen[chosen["checkpoint"] == checkpoint] for checkpoint in checkpoints]
        layout: dict[str, Any] = {}
        for index, rows in enumerate(lists):
            ticks = f"yaxis{index + 1 if index else ''}"
            layout[f"annotations[{index}].text"] = grid.heading(index, detail(name, not rows.empty))
            layout[f"{ticks}.tickvals"] = rows[rank].tolist()
            layout[f"{ticks}.ticktext"] = [
                literal(text_fitting.cut(x, _LONGEST, SMALL)) for x in rows[view.ticks[rank]]
            ]
        data = {
            "x": [rows[view.x].tolist() for rows in lists],
            "y": [rows[rank].tolist() for rows in lists],
            "marker.color": [rows[series].map(colours).tolist() for rows in lists],
            "hovertext": [hover_text(view.hover, rows) for rows in lists],
        }
        return data, layout

    return add_layer_menu(figure, table, state, canvas)
