"""A menu that chooses which layer a figure shows. It needs no server, so it works in saved HTML."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results.figures.canvas import Canvas
from interp.results.figures.style import literal

#: For one choice: each changing attribute's value in each of the first traces, and changes to the layout.
State = tuple[dict[str, list[Any]], dict[str, Any]]
_LAYER_MENU, _MENU_OVERHANG = 96, 14  # In pixels: the menu's width, and how far it reaches below the title.


def detail(choice: str, present: bool) -> str:
    """What follows a checkpoint's name in a panel's heading."""
    return f", {'' if present else 'no '}{choice}"


def longest_detail(table: pd.DataFrame) -> str:
    """The longest `detail` that any choice can give, for which a heading must have room."""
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
    add_menu(figure, "Layer", list(buttons.values()), list(buttons).index(opening))
    return figure


def add_menu(figure: go.Figure, name: str, buttons: list[dict[str, Any]], active: int) -> None:
    """Put a menu at the top right of a figure, to the left of any that it has. One choice needs no menu."""
    if len(buttons) > 1:
        layout, margin = figure.layout, figure.layout.margin
        top = 1 + (margin.t - 2) / (layout.height - margin.t - margin.b)
        right = 1 - _LAYER_MENU * len(layout.updatemenus) / (layout.width - margin.l - margin.r)
        place = {"x": right, "xanchor": "right", "y": top, "yanchor": "top"}
        menu = {"name": name, "buttons": buttons, "active": active, "bgcolor": "white", **place}
        layout.updatemenus = [*layout.updatemenus, menu]


def make_room_for_menus(figure: go.Figure) -> None:
    """A menu is taller than the title beside it. Move down whatever lies under the title, for it would be covered."""
    layout = figure.layout
    if layout.title.y is not None:
        layout.title.y = 1 - (1 - layout.title.y) * layout.height / (layout.height + _MENU_OVERHANG)
    layout.height, layout.margin.t = layout.height + _MENU_OVERHANG, layout.margin.t + _MENU_OVERHANG
