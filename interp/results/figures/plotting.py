"""From a result and the name of one of its views to a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.figures import series
from interp.results.figures.drawing import draw
from interp.results.figures.sizes import size_of
from interp.results.figures.styling import checked_styling
from interp.results.renaming import renamed
from interp.results.views import Ranking, TokenMaps, View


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


def plot(
    result: ResultContents,
    view: str | None,
    size: str | float,
    layer: int | None,
    keywords: Mapping[str, Any],
    checkpoints: Sequence[str] = (),
) -> go.Figure:
    styling = checked_styling(keywords)
    result = renamed(result, styling.get("names", {}))
    return draw(*chosen_view(result, view, layer), size_of(size), styling, colour_order=checkpoints)
