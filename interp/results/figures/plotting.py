"""From a result and the name of one of its views to a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.figures import series
from interp.results.figures.canvas import Shared
from interp.results.figures.drawing import draw
from interp.results.figures.footnotes import figure_basis
from interp.results.figures.narrowing import only_quantities, respelled
from interp.results.figures.sizes import FigureSize, size_of
from interp.results.figures.styling import Styling, checked_styling
from interp.results.intervals import filtered
from interp.results.renaming import for_printing, renamed
from interp.results.views import CircuitDiagram, Ranking, TokenMaps, View


def chosen_view(
    result: ResultContents, name: str | None, layer: int | None
) -> tuple[View, pd.DataFrame, dict[str, dict[str, Any]]]:
    """The view of that name, by default the main one, the rows that it draws, and their checkpoints."""
    views = result._views
    name = next(iter(views), series.NAME) if name is None else name
    if isinstance(name, str) and name not in views and name.partition(":")[0] == series.NAME:
        summary, provenance = result._drawable(result.summary)
        view, table = series.view(name, result._presentation, summary, list(provenance))
    else:
        if name not in views and name in [view.name for view in [*result._presentation.views, *result._derived.views]]:
            raise NormscopeError(f"The view {name!r} has nothing to draw for {', '.join(result.provenance)}.")
        check_choice("view", name, [*views, series.NAME])
        view = views[name]
        table, provenance = result._drawable(result.tables[view.table])
    if layer is not None:
        if not isinstance(view, TokenMaps | Ranking):
            raise NormscopeError(f"The view {name!r} has no menu of layers, so leave out layer.")
        check_choice("layer", layer, table["layer"].unique().tolist())
        table = table[table["layer"] == layer]
    return view, table, provenance


def colour_order(results: Sequence[ResultContents]) -> list[str]:
    """The checkpoints of results that stand together, in the order in which they take their colours."""
    return list(dict.fromkeys(label for result in results for label in result._drawable(result.summary)[1]))


def drawn(
    result: ResultContents,
    name: str | None,
    size: FigureSize,
    layer: int | None = None,
    styling: Styling | None = None,
    order: Sequence[str] = (),
    shared: Shared | None = None,
) -> tuple[View, go.Figure]:
    """A view of a result that has its printed names. `order` is the `colour_order` of all that stand together."""
    styling = styling or {}
    view, table, provenance = chosen_view(result, name, layer)
    if "quantities" in styling:
        view = only_quantities(view, table, styling["quantities"])
    table = respelled(view, filtered(table, view.where))
    if table.empty:
        raise NormscopeError(f"The view {view.name!r} has nothing to draw for those checkpoints and quantities.")
    present = {label for key in ("checkpoint", "baseline") if key in table for label in table[key].unique()}
    if not isinstance(view, CircuitDiagram):  # A checkpoint's circuit may be empty.
        provenance = {label: entry for label, entry in provenance.items() if label in present}
    basis = figure_basis(view, result, provenance)
    return view, draw(view, table, provenance, size, styling, colour_order=order, shared=shared, basis=basis)


def plot(
    result: ResultContents, view: str | None, size: str | float, layer: int | None, keywords: Mapping[str, Any]
) -> go.Figure:
    styling = checked_styling(keywords)
    names = styling.get("names", {})
    order = colour_order([renamed(result, names)])  # Leaving a checkpoint out changes no other's colour.
    result = for_printing(result, names, styling.get("checkpoints"))
    return drawn(result, view, size_of(size), layer, styling, order)[1]
