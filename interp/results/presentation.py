"""What an analysis says about its result, as data: its metrics, its figures and its prose.

The layout is saved with the result, so a saved result compares and plots with no analysis code.
Give every new field a default, so that results saved without it still open.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

#: A column's name, or several whose sums are multiplied.
Columns = str | list[str]


def listed(columns: Columns | None) -> list[str]:
    return [] if columns is None else [columns] if isinstance(columns, str) else list(columns)


@dataclass(frozen=True)
class Metric:
    """scale · Σ top / Σ bottom, over the rows of one table of per-unit statistics.

    With no `bottom` the rows are counted. With `by`, there is one ratio for each cell, and `across` joins them:
    "mean", "max", "cell_median", or "abs" for Σ |Σ top| / ΣΣ bottom. "median" is the median of `top` over all rows.
    With `within`, each sum is taken in these finer cells first: Σ |Σ top| / |ΣΣ bottom|.
    """

    name: str
    label: str
    stats: str
    top: Columns
    bottom: Columns | None = None
    by: list[str] = field(default_factory=list)
    across: Literal["mean", "max", "abs", "median", "cell_median"] | None = None
    where: dict[str, list[Any]] = field(default_factory=dict)
    scale: float = 1.0
    unit: str = ""
    from_baseline: bool = False  # A distance from the baseline, which means nothing beside another baseline.
    within: list[str] = field(default_factory=list)
    exponentiate: bool = False  # Makes a mean loss a perplexity.

    @property
    def title(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def number(self, value: float, *, signed: bool = False) -> str:
        sign = "+" if signed else ""
        if not math.isfinite(value):
            return str(value)
        if self.unit == "%":
            return f"{value:{sign}z.2f}"
        if 1e3 <= abs(value) < 1e7:
            return f"{value:{sign},.0f}"
        return f"{value:{sign}z#.{4 if abs(value) >= 0.9995 else 3}g}" if value else "0"

    def interval(self, value: float, low: float, high: float, *, signed: bool = False) -> tuple[str, str]:
        """A value and its interval, as they are printed."""
        percent = (" pt" if signed else "%") if self.unit == "%" and math.isfinite(value) else ""
        bounds = "" if math.isnan(low) or math.isnan(high) else f"[{self.number(low)}, {self.number(high)}]"
        return self.number(value, signed=signed) + percent, bounds


@dataclass(frozen=True)
class View:
    """One figure, drawn from one table. Each checkpoint has its colour, or its own heat map.

    Several `y` columns, or a `panel` column, make panels. A column `c` is drawn with an interval when
    the table has `c_low` and `c_high`.
    """

    name: str
    kind: Literal["line", "points", "scatter", "heatmap", "token_maps", "ranking", "curves"]
    table: str
    title: str
    x: str
    y: Columns
    labels: dict[str, str] = field(default_factory=dict)  # Axis titles, with units, by column.
    value: Columns | None = None  # A heat map's colour. Several columns make rows of maps on one scale.
    series: str | None = None  # Tells one checkpoint's traces apart, by dash or marker.
    panel: str | None = None
    where: dict[str, list[Any]] = field(default_factory=dict)
    ticks: dict[str, str] = field(default_factory=dict)  # For an axis's column, the column that labels its ticks.
    hover: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)  # The columns on a logarithmic axis.
    diverging: bool = False
    floor: float = 0.0  # The colour scale reaches at least this far.
    clip: bool = False  # Print the few cells that would wash out the rest, and leave them off the colour scale.
    same_scale: bool = False  # For several `y` columns in one unit.
    grey_gaps: bool = False  # For a heat map whose missing cells could be taken for zeros.
    diagonal: bool = False
    twin_caveat: str = ""  # Printed on the figure when it shows a twin.
    picker: str | None = None  # In token maps and rankings, the column whose value a menu chooses.
    colour: str = "checkpoint"  # The column that picks a chart's colours. With another, make checkpoints the panels.
    guides: list[str] = field(default_factory=list)  # Columns that a chart draws as thin lines, such as a theory's.
    diverged: str | None = None  # The column that counts runs that diverged. A chart marks them above the rest.


@dataclass(frozen=True)
class Presentation:
    name: str
    title: str
    measures: str  # One sentence: what is measured.
    reading: str  # One sentence: how to read it.
    metrics: list[Metric]  # A checkpoint's own score on the task comes first.
    views: list[View]  # The main figure comes first.
    headline: list[str] = field(default_factory=list)  # The metrics that open a report.
    components: list[Metric] = field(default_factory=list)  # Compared cell by cell between checkpoints.
    published: str = ""  # The paper's own figure, with how its protocol differs.
    #: Errors by layer, the last column of their `by`. Each is reported as the baseline's minus another checkpoint's.
    improvements: list[Metric] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Presentation":
        keys = ("metrics", "components", "improvements")
        parts = {key: [Metric(**metric) for metric in data.get(key, [])] for key in keys}
        return cls(**{**data, **parts, "views": [View(**view) for view in data["views"]]})
