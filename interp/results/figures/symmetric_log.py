"""Axes that are linear near zero and logarithmic beyond, for signed values of which a few dwarf the rest."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from interp.results.figures.axes import Axis, title
from interp.results.figures.point_names import names_of
from interp.results.views import Chart, Scatter, listed

_SQUEEZED = 10  # The largest value is this many times the upper quartile, or linear axes do.
_MOST_DECADES = 3
_WITH_INTERVALS = 10  # Near zero, such axes would stretch an interval across the whole figure.


@dataclass(frozen=True)
class SymmetricLog:
    """asinh, scaled so that the ticks at 0, `unit`, 10 `unit`… are about evenly spaced."""

    unit: float

    @classmethod
    def wanted(cls, view: Chart, table: pd.DataFrame) -> "SymmetricLog | None":
        if not (isinstance(view, Scatter) and view.symmetric_log and view.diagonal):
            return None
        sizes = np.abs(table[[view.x, *listed(view.y)]].to_numpy(float, na_value=np.nan)).max(axis=1)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if len(sizes) <= 2 * _WITH_INTERVALS or sizes.max() < _SQUEEZED * np.quantile(sizes, 0.75):
            return None
        power = max(round(math.log10(np.quantile(sizes, 0.75))), math.ceil(math.log10(sizes.max())) - _MOST_DECADES)
        return cls(10.0**power)

    @property
    def footnote(self) -> str:
        axes = f"The axes are logarithmic beyond ±{self.unit:g}."
        return f"{axes} The {_WITH_INTERVALS} largest points have their 95% intervals."

    def _place(self, values: pd.Series | float) -> pd.Series:
        return np.arcsinh(4 * values / self.unit)

    def applied(self, view: Chart, table: pd.DataFrame) -> tuple[Chart, pd.DataFrame]:
        """The view and its rows with places for values. The values themselves go to the hover."""
        columns = [view.x, *listed(view.y)]
        is_large = table[columns].abs().max(axis=1).rank(ascending=False, method="first") <= _WITH_INTERVALS
        changed = {title(view, column): table[column] for column in columns}
        hover = list(changed)
        changed["name"] = names_of(view, table)
        view = replace(view, hover=hover, point_names="name")
        for column in columns:
            changed[column] = self._place(table[column].astype(float))
            for end in {f"{column}_low", f"{column}_high"} & set(table):
                changed[end] = self._place(table[end].astype(float)).where(is_large)
        return view, table.assign(**changed)

    def ticked(self, axis: Axis) -> Axis:
        low, high = axis.settings["range"]
        sizes = [self.unit * 10**power for power in range(_MOST_DECADES + 2)]
        ticks = {float(self._place(x)): f"{x:g}".replace("-", "−") for x in sorted([0, *sizes, *(-x for x in sizes)])}
        return replace(axis, labels={at: text for at, text in ticks.items() if low <= at <= high})
