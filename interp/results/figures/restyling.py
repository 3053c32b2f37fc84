"""A user's own titles and limits, applied to a figure's panels and colour scale before they are laid out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.errors import NormscopeError
from interp.results.figures.axes import Axis
from interp.results.figures.grid import Panel
from interp.results.figures.styling import Styling

#: A colour bar's title, and plotly's settings for its colour axis.
ColourScale = tuple[str, dict[str, Any]]


def _limited(axis: Axis, keyword: str, limits: Sequence[float] | None) -> Axis:
    if limits is None:
        return axis
    low, high = limits
    if axis.log and low <= 0:
        raise NormscopeError(f"{keyword} must be above 0, because that axis is logarithmic.")
    ends = [math.log10(low), math.log10(high)] if axis.log else [low, high]
    first, last = axis.settings.get("range", (0, 1))
    labels = {at: text for at, text in axis.labels.items() if low <= at <= high}
    settings = axis.settings | {"range": ends if first < last else ends[::-1]}  # A map's rows run downwards.
    return replace(axis, low=low, high=high, labels=labels, settings=settings)


def restyled_panels(panels: Sequence[Panel], styling: Styling) -> list[Panel]:
    quantities = list(dict.fromkeys(panel.y.title for panel in panels))
    titles = styling.get("y_title", quantities)
    titles = [titles] * len(quantities) if isinstance(titles, str) else titles
    if len(titles) != len(quantities):
        raise NormscopeError(f"y_title has {len(titles)} titles, and the figure has {len(quantities)}: {quantities}.")
    restyled = []
    for panel in panels:
        x = replace(panel.x, title=styling.get("x_title", panel.x.title))
        y = replace(panel.y, title=titles[quantities.index(panel.y.title)])
        x, y = _limited(x, "x_limits", styling.get("x_limits")), _limited(y, "y_limits", styling.get("y_limits"))
        restyled.append(replace(panel, x=x, y=y))
    return restyled


def restyled_scale(scale: ColourScale | None, styling: Styling) -> ColourScale | None:
    if scale is None:
        if asked := sorted({"colour_title", "colour_limits"} & set(styling)):
            raise NormscopeError(f"This figure has no colour bar, so leave out {asked[0]}.")
        return None
    title, settings = scale
    if limits := styling.get("colour_limits"):
        if "tickvals" in settings.get("colorbar", {}):
            raise NormscopeError("This figure's colour scale is logarithmic and fixed, so leave out colour_limits.")
        settings = settings | {"cmin": limits[0], "cmax": limits[1]}
    return styling.get("colour_title", title), settings
