"""What an analysis says about its result, as data: its metrics, its figures and its prose.

This is saved with the result, so a saved result compares and plots with no analysis code.
Give every new field a default, so that results saved without it still open.
"""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from interp.results.ranges import ANY, Range
from interp.results.views import Columns, View


@dataclass(frozen=True)
class AbsoluteSums:
    """Σ |Σ top| / |ΣΣ bottom|, where the inner sums are taken in the cells of `within`."""

    within: list[str]
    at_least: float = 0  # With Σ bottom below this, the input is too small for the metric, which then has no value.


@dataclass(frozen=True, kw_only=True)
class Depends:
    """What a metric's value depends on, beside the checkpoint and the input."""

    baseline: bool = False  # It is a distance from the baseline, which means nothing beside another baseline.
    choice: str = ""  # The name of a `Context.choose`.
    sampled: str = ""  # A column whose values were drawn at random. The interval then covers that draw too.
    inputs: bool = True  # If False, it describes these very inputs, and its interval covers only the draw.


@dataclass(frozen=True)
class Metric:
    """scale · Σ top / Σ bottom, over the rows of one table of per-unit statistics.

    With no `bottom` the rows are counted. With `by`, there is one ratio for each cell. `range` holds the values that
    the ratio can take, before `scale`. `across` makes another figure of the same rows:

    - "mean", "max" and "cell_median" join the cells' ratios into one.
    - "median" is the median of `top` over all rows.
    - "geometric" is the ratio's exponential, which makes a mean loss a perplexity.
    - `AbsoluteSums` keeps errors of opposite signs from cancelling.
    """

    name: str
    label: str
    _: KW_ONLY
    stats: str
    top: Columns
    bottom: Columns | None = None
    by: list[str] = field(default_factory=list)
    where: dict[str, list[Any]] = field(default_factory=dict)
    scale: float = 1.0
    unit: str = ""
    range: Range = ANY
    across: Literal["mean", "max", "cell_median", "median", "geometric"] | AbsoluteSums | None = None
    depends: Depends = Depends()

    @property
    def at_least(self) -> float:
        return self.across.at_least if isinstance(self.across, AbsoluteSums) else 0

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


@dataclass(frozen=True, kw_only=True)
class Leading:
    """The largest rows of a table, which a result shows before its summary, with a column for each checkpoint."""

    title: str  # Says what the value and its sign mean.
    table: str
    #: The columns that tell one checkpoint's rows apart. "layer" with "head" or "neuron" is printed as one name, and
    #: "sender" with "receiver" as an edge.
    names: list[str]
    value: str  # Rows are ranked by its largest size in any checkpoint. Its interval is shown if the table has one.
    rows: int = 5
    where: dict[str, list[Any]] = field(default_factory=dict)  # Only the rows that have these values.
    in_order: bool = False  # The chosen rows keep the table's order, as a sweep's should.


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """An analysis's metrics, figures and prose."""

    name: str
    title: str
    measures: str  # One sentence: what is measured.
    reading: str  # One sentence: how to read it.
    metrics: list[Metric]  # A checkpoint's own score on the task comes first.
    views: list[View]  # The main figure comes first.
    headline: list[str] = field(default_factory=list)  # The metrics that open a report.
    leading: list[Leading] = field(default_factory=list)  # One whose table or values are missing is left out.
    components: list[Metric] = field(default_factory=list)  # Compared cell by cell between checkpoints.
    published: str = ""  # The paper's own figure, with how its protocol differs.
    #: Errors by layer, the last column of their `by`. Each is reported as the baseline's minus another checkpoint's.
    improvements: list[Metric] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)  # Axis titles, with units, that all the views share.

    def __post_init__(self) -> None:
        object.__setattr__(self, "views", [replace(view, labels=self.labels | view.labels) for view in self.views])
