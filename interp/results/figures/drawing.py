"""From a view and its table to a plotly Figure, by the view's type."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.results import views
from interp.results.figures.canvas import Canvas
from interp.results.figures.charts import charts
from interp.results.figures.heatmaps import heatmaps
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
    views.NormCloud: curves,
}


def draw(
    view: views.View,
    table: pd.DataFrame,
    provenance: Mapping[str, Mapping[str, Any]],
    size: FigureSize = SCREEN,
    styling: Styling | None = None,
) -> go.Figure:
    twins = [label for label, entry in provenance.items() if entry.get("twin")]
    footnote = f"{', '.join(twins)}: normscope's twin, not the paper's checkpoint. {view.twin_caveat}" if twins else ""
    canvas = Canvas(view.title, footnote, size, list(provenance))
    return _DRAWERS[type(view)](view, filtered(table, view.where), canvas)
