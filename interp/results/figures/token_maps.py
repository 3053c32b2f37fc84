"""Token-by-token maps of shares, and of their changes, with menus of layers and of scopes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from interp.errors import NormscopeError, check_choice
from interp.results.figures import style
from interp.results.figures.axes import Axis, title
from interp.results.figures.canvas import Canvas, PanelShape
from interp.results.figures.grid import Grid, Panel, note, refs
from interp.results.figures.layer_menu import (
    State,
    add_layer_menu,
    add_menu,
    detail,
    longest_detail,
    make_room_for_menus,
)
from interp.results.figures.restyling import ColourScale
from interp.results.figures.style import literal
from interp.results.intervals import filtered
from interp.results.views import TokenMaps

_DECADES = 3  # A token's own part is often a hundred times any other, so a linear scale would show only the diagonal.
_CHANGE = "Change in share (points)"


@dataclass(frozen=True)
class _Map:
    """One trace: a checkpoint's shares at a scope, or with `before` their change from that other scope."""

    panel: int
    checkpoint: str
    scope: str
    before: str | None = None

    def values(self, view: TokenMaps, rows: pd.DataFrame) -> Float[np.ndarray, "query key"]:
        """In percent. Where a target cannot see a source, there is no change to draw."""

        def shares(scope: str) -> Float[np.ndarray, "query key"]:
            own = filtered(rows, {"checkpoint": [self.checkpoint], view.panel: [scope]})
            return 100 * own.pivot(index=view.y, columns=view.x, values=view.value).to_numpy(float)

        if self.before is None:
            return shares(self.scope)
        before, after = shares(self.before), shares(self.scope)
        return np.where((before == 0) & (after == 0), np.nan, after - before)

    def heading(self, view: TokenMaps) -> str:
        return title(view, self.scope) if self.before is None else f"Change from “{title(view, self.before)}”"

    def trace(self, view: TokenMaps, visible: bool) -> go.Heatmap:
        shown = f"{_CHANGE}: %{{z:+}}" if self.before else f"{literal(title(view, view.value))}: %{{customdata}}%"
        look = {"coloraxis": "coloraxis2" if self.before else "coloraxis", "hoverongaps": False, "visible": visible}
        return go.Heatmap(hovertemplate=f"%{{y}} ← %{{x}}<br>{shown}<extra></extra>", **look, **refs(self.panel))


def _cells(values: Float[np.ndarray, "row column"]) -> list[list[float | None]]:
    return [[float(f"{x:.3g}") if math.isfinite(x) else None for x in row] for row in values.tolist()] or [[None]]


def _tokens(view: TokenMaps, column: str, rows: pd.DataFrame, panel: int) -> Axis:
    """`low` makes each panel's axis unlike its neighbours', so that it keeps its own labels."""
    tokens = rows.drop_duplicates(column).sort_values(column)[view.ticks[column]]
    ends = [-0.5, len(tokens) - 0.5][:: 1 if column == view.x else -1]
    settings = {"range": ends, "ticklen": 2, "showgrid": False, "zeroline": False}
    labels: dict[float, str] = {at: token.strip(" ") or "␣" for at, token in enumerate(tokens)}
    return Axis(title(view, column), low=panel, labels=labels, longest=65, settings=settings)


def _share_scale(view: TokenMaps) -> ColourScale:
    powers = list(range(-_DECADES, 1))
    bar = {"tickvals": powers, "ticktext": [f"{'≤ ' * (power == -_DECADES)}{100 * 10**power:g}%" for power in powers]}
    return title(view, view.value), {"colorscale": style.SEQUENTIAL, "cmin": -_DECADES, "cmax": 0, "colorbar": bar}


def _choices(view: TokenMaps, table: pd.DataFrame, canvas: Canvas) -> tuple[dict[str, list[_Map]], str]:
    """The maps of each scope in the menu, by its name in words, and the name of the one to open on.

    Each checkpoint has a row of two panels: its map, and that map's change. The last scope that all have opens.
    """
    scopes = {str(name): set(rows[view.panel]) for name, rows in table.groupby("checkpoint", sort=False)}
    choices: dict[str, list[_Map]] = {}
    for scope, before in view.changes_from.items():
        for row, checkpoint in enumerate(scopes):
            if scope in scopes[checkpoint]:
                pair = [_Map(2 * row, checkpoint, scope), _Map(2 * row + 1, checkpoint, scope, before)]
                choices.setdefault(title(view, scope), []).extend(pair)
    opening = max(reversed(choices), key=lambda name: len(choices[name]))
    if asked := canvas.styling.get("scope"):
        opening = view.labels.get(asked, asked)
        check_choice("scope", opening, choices)
    return (choices if canvas.size.on_screen else {opening: choices[opening]}), opening


def _add_scope_menu(
    figure: go.Figure, grid: Grid, view: TokenMaps, choices: dict[str, list[_Map]], opening: str
) -> None:
    """The menu of layers changes every trace's data. This one only shows some traces, so the two are independent."""
    first, buttons = len(figure.layout.annotations), []
    for panel in range(len(grid.panels)):
        heading = figure.layout.annotations[panel]
        figure.add_annotation(note("", heading.font.size, x=heading.x, y=heading.y, yanchor="bottom", yshift=2))
    for name, maps in choices.items():
        headings = dict.fromkeys(range(len(grid.panels)), "No such scope") | {x.panel: x.heading(view) for x in maps}
        layout = {f"annotations[{first + at}].text": f"<b>{literal(text)}</b>" for at, text in headings.items()}
        visible = [other == name for other, own in choices.items() for _ in own]
        arguments = [{"visible": visible}, layout, list(range(len(visible)))]
        buttons.append({"label": literal(name), "method": "update", "args": arguments})
    figure.plotly_update(*buttons[list(choices).index(opening)]["args"])
    add_menu(figure, "Scope", buttons, list(choices).index(opening))


def token_maps(view: TokenMaps, table: pd.DataFrame, canvas: Canvas) -> go.Figure:
    """A row of maps for each checkpoint: one for each scope, or one scope at a time beside its change."""
    if view.changes_from:
        choices, opening = _choices(view, table, canvas)
        places = [(str(checkpoint), " ") for checkpoint in table["checkpoint"].unique() for _ in range(2)]
    elif "scope" in canvas.styling:
        raise NormscopeError(f"The view {view.name!r} shows all its scopes side by side, so leave out scope.")
    else:
        found = table[["checkpoint", view.panel]].drop_duplicates().itertuples(index=False)
        choices, opening = {"": [_Map(panel, *place) for panel, place in enumerate(found)]}, ""
        places = [(x.checkpoint, x.heading(view)) for x in choices[opening]]
    maps = [x for own in choices.values() for x in own]

    panels = []
    for index, (checkpoint, heading) in enumerate(places):
        across, down = (_tokens(view, c, table[table["checkpoint"] == checkpoint], index) for c in (view.x, view.y))
        panels.append(Panel(across, down, checkpoint, longest_detail(table), heading))
    groups, least = [checkpoint for checkpoint, _ in places], max(150, *(panel.x.least for panel in panels))
    widest = max(map(groups.count, groups))
    shape = PanelShape(min(widest if widest > 1 else len(groups), 4), least, lambda x: x, 1, 480, groups * (widest > 1))
    traces = [x.trace(view, name == opening) for name, own in choices.items() for x in own]
    change = (_CHANGE, {"colorscale": style.DIVERGING, "cmid": 0}) if view.changes_from else None
    figure, grid = canvas.figure(panels, shape, traces, scale=_share_scale(view), second_scale=change)
    if view.changes_from and canvas.size.on_screen:
        make_room_for_menus(figure)

    def state(chosen: pd.DataFrame, name: str) -> State:
        values = [(x.before, x.values(view, chosen)) for x in maps]
        with np.errstate(divide="ignore"):
            colours = [_cells(cells if is_change else np.log10(cells / 100)) for is_change, cells in values]
        hovered = [None if is_change else _cells(cells) for is_change, cells in values]
        data: dict[str, list[Any]] = {"z": colours, "customdata": hovered}
        present = [detail(name, (chosen["checkpoint"] == checkpoint).any()) for checkpoint in groups]
        return data, {f"annotations[{at}].text": grid.heading(at, text) for at, text in enumerate(present)}

    add_layer_menu(figure, table, state, canvas)
    if view.changes_from:
        _add_scope_menu(figure, grid, view, choices, opening)
    return figure
