"""From a view and its table to a plotly Figure, by the view's type."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.errors import NormscopeError
from interp.results import views
from interp.results.figures.canvas import Canvas, Shared
from interp.results.figures.charts import charts
from interp.results.figures.circuit_diagram import circuit_diagram
from interp.results.figures.footnotes import FigureBasis, checkpoint_footnotes
from interp.results.figures.heatmaps import heatmaps
from interp.results.figures.named_bars import named_bars
from interp.results.figures.norm_curves import curves
from interp.results.figures.rankings import rankings
from interp.results.figures.sizes import SCREEN, FigureSize
from interp.results.figures.styling import Styling
from interp.results.figures.token_maps import token_maps
from interp.results.intervals import filtered

_DRAWERS: dict[type, Callable[[Any, pd.DataFrame, Canvas], go.Figure]] = {
    **dict.fromkeys([views.Lines, views.Points, views.Scatter, views.Bars], charts),
    views.Heatmap: heatmaps,
    views.TokenMaps: token_maps,
    views.Ranking: rankings,
    views.NamedBars: named_bars,
    views.NormCloud: curves,
    views.CircuitDiagram: circuit_diagram,
}


def draw(
    view: views.View,
    table: pd.DataFrame,
    provenance: Mapping[str, Mapping[str, Any]],
    size: FigureSize = SCREEN,
    styling: Styling | None = None,
    *,
    colour_order: Sequence[str] = (),
    shared: Shared | None = None,
    basis: FigureBasis | None = None,
) -> go.Figure:
    """`colour_order` lists the checkpoints of all the results that stand together, so that each has one colour."""
    styling = styling or {}
    if not isinstance(view, views.Heatmap) and (asked := sorted({"difference", "head_labels"} & set(styling))):
        raise NormscopeError(f"{asked[0]} is for heat maps, and the view {view.name!r} is not one.")
    if "scope" in styling and not isinstance(view, views.TokenMaps):
        raise NormscopeError(f"The view {view.name!r} has no menu of scopes, so leave out scope.")
    checkpoints = list(dict.fromkeys([*colour_order, *provenance]))
    notes = checkpoint_footnotes(provenance)
    canvas = Canvas(
        view.title, view.footnote, size, checkpoints, provenance, styling, shared, notes, basis or FigureBasis()
    )
    return _DRAWERS[type(view)](view, filtered(table, view.where), canvas)
