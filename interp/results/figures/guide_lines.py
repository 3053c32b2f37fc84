"""What a chart can show beside its measurements: guides, such as a theory's prediction, and runs that diverged."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results.figures import style
from interp.results.figures.axes import Axis, hover_text, title
from interp.results.views import Chart

_DASHES = ("dash", "dot", "dashdot")
_LEGEND = "#555555"


def _guide(index: int, colour: str) -> dict[str, Any]:
    return {"mode": "lines", "line": {"color": colour, "width": 1.1, "dash": _DASHES[index % len(_DASHES)]}}


def _cross(colour: str) -> dict[str, Any]:
    return {"mode": "markers", "marker": {"symbol": "x-thin", "size": 8, "line": {"color": colour, "width": 2}}}


def guides(view: Chart, rows: pd.DataFrame, colours: Mapping[str, str]) -> list[go.Scatter]:
    """The guide lines of one panel. A guide that is the same for every colour is drawn once, in grey."""
    traces = []
    for index, column in enumerate(view.guides):
        known = rows.dropna(subset=column).sort_values(view.x)
        shared = len(known) == len(rows) and (known.groupby(view.x)[column].nunique() == 1).all()
        for label, own in [("", known)] if shared else known.groupby(view.colour, sort=False):
            own, look = own.drop_duplicates(view.x), _guide(index, style.FAINT if shared else colours[label])
            traces.append(go.Scatter(x=own[view.x].tolist(), y=own[column].tolist(), hoverinfo="skip", **look))
    return [trace.update(showlegend=False) for trace in traces]


def crosses(view: Chart, rows: pd.DataFrame, up: Axis, colour: str, slot: int) -> list[go.Scatter]:
    """A run that diverged has no value, so it is marked above every run that has one. Each trace has its own `slot`."""
    if not view.diverged or (lost := rows[rows[view.diverged] > 0]).empty:
        return []
    lift = 0.1 + 0.07 * slot
    y = up.high * (up.high / up.low) ** lift if up.log else up.high + lift * ((up.high - up.low) or 1)
    place = {
        "x": lost[view.x].tolist(),
        "y": [y] * len(lost),
        "hovertemplate": "Diverged at %{x}" + "<br>%{hovertext}" * bool(view.hover) + "<extra></extra>",
    }
    return [go.Scatter(hovertext=hover_text(view.hover, lost), **place, **_cross(colour))]


def legend(view: Chart, table: pd.DataFrame) -> list[tuple[str, dict[str, Any]]]:
    drawn = [(index, column) for index, column in enumerate(view.guides) if table[column].notna().any()]
    entries = [(title(view, column), _guide(index, _LEGEND)) for index, column in drawn]
    lost = view.diverged and (table[view.diverged] > 0).any()
    return [*entries, ("Diverged", _cross(_LEGEND))] if lost else entries
