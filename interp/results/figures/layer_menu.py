"""A menu that chooses which layer a figure shows. It needs no server, so it works in saved HTML."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results.figures.canvas import Canvas
from interp.results.figures.style import literal

#: For one choice: each changing attribute's value in each of the first traces, and changes to the layout.
State = tuple[dict[str, list[Any]], dict[str, Any]]


def detail(choice: str, present: bool) -> str:
    """What follows a checkpoint's name in a panel's heading."""
    return f", {'' if present else 'no '}{choice}"


def longest_detail(table: pd.DataFrame) -> str:
    choices = table.groupby("layer")["checkpoint"].nunique()
    return detail(f"layer {choices.index[-1]}", choices.nunique() == 1)


def add_layer_menu(
    figure: go.Figure, table: pd.DataFrame, state: Callable[[pd.DataFrame, str], State], canvas: Canvas
) -> go.Figure:
    """`state` is given one choice's rows and its name. The figure opens on the middle choice that all panels have."""
    coverage = table.groupby("layer")["checkpoint"].nunique()
    common = coverage.index[coverage == coverage.max()]
    opening = common[(len(common) - 1) // 2]
    buttons = {}
    for choice, rows in table.groupby("layer"):
        if canvas.size.on_screen or choice == opening:
            label = f"Layer {choice}"
            data, layout = state(rows, label.lower())
            traces = list(range(len(next(iter(data.values())))))
            buttons[choice] = {"label": literal(label), "method": "update", "args": [data, layout, traces]}
    figure.plotly_update(*buttons[opening]["args"])
    if len(buttons) > 1:
        margin = figure.layout.margin
        top = 1 + (margin.t - 2) / (figure.layout.height - margin.t - margin.b)
        menu = {"buttons": list(buttons.values()), "active": list(buttons).index(opening), "bgcolor": "white"}
        figure.update_layout(updatemenus=[{"x": 1, "xanchor": "right", "y": top, "yanchor": "top", **menu}])
    return figure
