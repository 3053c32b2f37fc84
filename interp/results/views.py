"""A view is one figure as data: which table it draws, and what each column becomes. Each kind of figure has a type.

Views are saved with a result, so give every new field a default, and never rename one without a migration in `storage`.
A column `c` is drawn with an interval when the table has `c_low` and `c_high`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

#: A column's name, or several whose sums are multiplied.
Columns = str | list[str]


def listed(columns: Columns | None) -> list[str]:
    return [] if columns is None else [columns] if isinstance(columns, str) else list(columns)


@dataclass(frozen=True, kw_only=True)
class View:
    """What every kind of figure has."""

    name: str
    title: str
    x: str
    footnote: str = ""  # Printed under the figure, such as what its sign means.
    table: str = ""  # By default, the table that has the view's name.
    labels: dict[str, str] = field(default_factory=dict)  # Axis titles, with units, by column.
    ticks: dict[str, str] = field(default_factory=dict)  # For an axis's column, the column that labels its ticks.
    where: dict[str, list[Any]] = field(default_factory=dict)  # Draw only the rows that have these values.
    #: The summary's metrics whose basis the figure shares, for its marks and footnotes. Another analysis's is written
    #: "analysis/metric", and a column's name takes the marks whose patterns match it. By default those that it draws by
    #: name, or failing that any of the summary's.
    metrics: Sequence[str] | None = None
    #: Why the figure is zero for a checkpoint with no live norms, such as "DLA equals the direct effect". It is printed
    #: for such a checkpoint if none of its values is larger than `rounding`.
    zero_by_algebra: str = ""
    rounding: float = 0.0  # In the values' own unit.

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", self.table or self.name)


@dataclass(frozen=True, kw_only=True)
class Chart(View):
    """Values on two axes, with a colour for each checkpoint. Several `y` columns, or a `panel` column, make panels."""

    y: Columns
    panel: str | None = None
    series: str | None = None  # Tells one checkpoint's traces apart, by dash or marker.
    colour: str = "checkpoint"  # The column that picks the colours. With another, make checkpoints the panels.
    hover: Sequence[str] = ()
    log: Sequence[str] = ()  # The columns on a logarithmic axis.
    same_scale: bool = False  # For several `y` columns in one unit.
    diagonal: bool = False  # Draw the line y = x.
    guides: Sequence[str] = ()  # Columns to draw as thin lines, such as a theory's prediction.
    diverged: str | None = None  # The column that counts runs that diverged, which are marked above the rest.
    #: The column that names each point, such as "a9.h9". The `most_named` points of largest |y| in each panel have
    #: their names printed. With `hover=["layer", "head"]`, a scatter plot's points are named without this.
    point_names: str | None = None
    most_named: int = 5
    controls: dict[str, list[Any]] = field(default_factory=dict)  # Rows with these values are drawn apart, as controls.
    controls_label: str = "Random controls"
    clip: bool = False  # Fit the y axis to the bulk of the values, and draw outliers at its edge with their values.


class Lines(Chart):
    """Points joined in the order of `x`, with a band for the interval."""


class Points(Chart):
    """Estimates with error bars, at whole-numbered places along `x`."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Chart):
    """One measurement against another."""

    #: With `diagonal`: if a few points would squeeze the rest into a blob, both axes are logarithmic away from zero.
    symmetric_log: bool = False


class Bars(Chart):
    """Bars from zero to `y`, with error bars, at whole-numbered places along `x`."""


@dataclass(frozen=True, kw_only=True)
class Heatmap(View):
    """A map for each checkpoint, panel and `value` column, all on one colour scale."""

    y: str
    value: Columns
    panel: str | None = None
    diverging: bool = False  # Centre the colour scale on zero.
    floor: float = 0.0  # The colour scale reaches at least this far.
    clip: bool = False  # Print the few cells that would wash out the rest, and leave them off the colour scale.
    grey_gaps: bool = False  # For a map whose missing cells could be taken for zeros.
    cell_text: str | None = None  # A column of short texts to print in the cells, such as tokens or labels.
    difference: bool = True  # With two checkpoints, add a map of the second minus the first.


@dataclass(frozen=True, kw_only=True)
class TokenMaps(View):
    """Token-by-token maps of the share `value`, on a logarithmic colour scale, with a menu of layers.

    `labels` may name the values of `panel` in words. Without `changes_from`, every value of `panel` has a map.
    """

    y: str
    value: str
    panel: str
    hover: Sequence[str]
    #: For a menu that shows one value of `panel` at a time: each choice, and the value from which its change is drawn.
    changes_from: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Ranking(View):
    """Bars of length `x` in the order of the rank `y`, coloured by `series`, with a menu of layers."""

    y: str
    series: str
    hover: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class NamedBars(View):
    """Horizontal bars of length `x`, named by `y`, in the table's order, for each checkpoint and `panel`."""

    y: str
    panel: str
    series: str | None = None  # Gives each name several bars, each paler than the one before.
    remark: str | None = None  # The column of a few words to print under each panel's title.
    controls: dict[str, list[Any]] = field(default_factory=dict)  # Rows with these values are grey.


@dataclass(frozen=True, kw_only=True)
class NormCloud(View):
    """A norm's outputs `y` against its inputs `x`, under the fitted A·tanh(αx)."""

    y: str
    value: Sequence[str]  # The columns of A and α.
    series: str  # Names a point's group, or is empty.
    panel: str
    hover: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class CircuitDiagram(View):
    """Edges from the senders `x` to the receivers `y`, as a layered graph. Several checkpoints' are compared."""

    y: str
    value: str  # The column of effects, which sets the edges' widths.
    quantity: str = "effect"  # What `value` holds: "effect", "ranking score", or "score" if its sign is not known.


def value_columns(view: View) -> list[str]:
    """The columns of the quantities that a view measures, as against those that place or name them."""
    if isinstance(view, Ranking | NamedBars):
        return [view.x]
    return listed(view.y if isinstance(view, Chart | NormCloud) else getattr(view, "value", None))


def drawn_columns(view: View, *, hover: bool = True) -> list[str]:
    """Every column whose values a view places or prints."""
    roles = ("x", "y", "value", "panel", "series", "colour", "point_names", "cell_text", *["hover"] * hover)
    columns = [column for role in roles for column in listed(getattr(view, role, None))]
    return list(dict.fromkeys([*columns, *view.ticks.values()]))


#: Each type under the name that a saved result gives it.
KINDS: dict[str, type[View]] = {"line": Lines, "points": Points, "scatter": Scatter, "heatmap": Heatmap}
KINDS |= {"token_maps": TokenMaps, "ranking": Ranking, "curves": NormCloud, "bars": Bars}
KINDS |= {"circuit": CircuitDiagram, "named_bars": NamedBars}
