"""From a result and the name of one of its views to a figure."""

import plotly.graph_objects as go

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.figures import series
from interp.results.figures.drawing import draw
from interp.results.figures.sizes import size_of
from interp.results.figures.styling import Styling
from interp.results.views import Ranking, TokenMaps


def plot(result: ResultContents, view: str | None, size: str | float, layer: int | None, styling: Styling) -> go.Figure:
    views = result._views
    view = next(iter(views), series.NAME) if view is None else view
    if view not in views and str(view).partition(":")[0] == series.NAME:
        chosen, table = series.view(view, result._presentation, result.summary, list(result.provenance))
    else:
        check_choice("view", view, [*views, series.NAME])
        chosen, table = views[view], result.tables[views[view].table]
    if layer is not None:
        if not isinstance(chosen, TokenMaps | Ranking):
            raise NormscopeError(f"The view {view!r} has no menu of layers, so leave out layer.")
        check_choice("layer", layer, table["layer"].unique().tolist())
        table = table[table["layer"] == layer]
    return draw(chosen, table, result.provenance, size_of(size), styling)
