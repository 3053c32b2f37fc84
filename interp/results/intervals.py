"""Metrics with their 95% intervals, from each input's statistics. `jackknife` and `bootstrap` have the method.

Inputs that are not independent form one group: those that the user or a task grouped, and identical ones. The same
groups are left out of every sum, so a ratio's parts move together, and so do two checkpoints.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from interp.results.bootstrap import student
from interp.results.jackknife import Cells, Draws, Replicates, standard_error
from interp.results.presentation import AbsoluteSums, Metric
from interp.results.ranges import ANY, Range
from interp.results.views import listed

__all__ = ["Draws", "UnitStatistics", "filtered", "independent_groups", "mean_intervals", "ratio"]

#: More groups than this are dealt into this many blocks, so that the cost stays linear in the input.
MOST_BLOCKS = 256
_CELLS_AT_ONCE = 2048
_MOST_ROWS_KEPT = 200_000  # In the layouts that are kept for the next metric.


def filtered(table: pd.DataFrame, where: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    for column, values in where.items():
        kept = table[column].isin(values)
        table = table if kept.all() else table[kept]
    return table


def independent_groups(units: pd.DataFrame) -> pd.Series:
    """Each unit's group, as a number that follows from the tokens and not from the order of the input."""
    # A hash ends in the number of the repeat. Where the units are seeds, it ends in the seed.
    digests = [
        full if text == f"seed {full.rpartition('-')[2]}" else full.rpartition("-")[0] or full
        for full, text in zip(units["hash"].tolist(), units["text"].tolist(), strict=True)
    ]
    group, distinct = pd.factorize(np.array(digests, object), sort=True)
    if "group" in units and (named := units["group"].notna().to_numpy()).any():
        name, names = pd.factorize(units["group"][named])
        size = len(distinct) + len(names)
        links = sparse.coo_array((np.ones(len(name)), (group[named], len(distinct) + name)), shape=(size, size))
        group = connected_components(links, directed=False)[1][group]
    return pd.Series(group, units["unit"].to_numpy())


def _leaving_out(blocks: Float[np.ndarray, "block cell"]) -> Replicates:
    total = blocks.sum(0, dtype=float)
    return np.vstack([total, total - blocks])


@dataclass(frozen=True)
class _Layout:
    """The rows of one table of statistics that a metric reads, each with its cell and its block of groups."""

    rows: pd.DataFrame
    cells: pd.DataFrame
    cell: Int[np.ndarray, " row"]
    group: Int[np.ndarray, " row"]
    n: int

    @property
    def blocks(self) -> int:
        return min(self.n, MOST_BLOCKS)

    def column(self, name: str) -> Float[np.ndarray, " row"]:
        return self.rows[name].to_numpy(float)

    def by_block(self, values: np.ndarray | None, cell: np.ndarray | None = None) -> Float[np.ndarray, "block cell"]:
        cell = self.cell if cell is None else cell
        width = int(cell.max()) + 1
        return np.bincount(self.group % self.blocks * width + cell, values, self.blocks * width).reshape(-1, width)

    def sums(self, values: np.ndarray | None, cell: np.ndarray | None = None) -> Replicates:
        """Each cell's sum, and then its sum without each block. With no `values`, the rows are counted."""
        return _leaving_out(self.by_block(values, cell))


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _quantiles(ordered: Float[np.ndarray, " row"], *shares: float) -> Float[np.ndarray, " share"]:
    """Interpolated between neighbours. A value that is not finite counts only where it is one of them."""
    places = np.array(shares) * (len(ordered) - 1)
    before, after = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return np.where(before == after, before, before + (places % 1) * (after - before))


def _median(layout: _Layout, values: Float[np.ndarray, " row"]) -> Replicates:
    """Woodruff's method: the share of rows below the median is left out, and the quantiles' slope scales it.

    NaN sorts last, so a row that overflowed counts as a very large value and is not dropped.
    """
    ordered = np.sort(values)
    first, median, third = _quantiles(ordered, 0.25, 0.5, 0.75)
    # A row passes from below to above over the usual gap between neighbours, so rounding cannot move a tie across.
    gap = (third - first) / len(values)
    distance = (median - values) / gap if 0 < gap < np.inf else np.sign(median - values)
    share = layout.sums(np.nan_to_num((0.5 + distance).clip(0, 1))) / layout.sums(None)
    influence = np.nan_to_num(share[0] - share)
    reach = min(0.5, float(student(layout.blocks) * standard_error(influence, layout.blocks)[0]))
    low, high = _quantiles(ordered, 0.5 - reach, 0.5 + reach)
    replicates = median + influence * ((high - low) / (2 * reach) if reach else 0.0)
    replicates[0] = median
    return replicates


def mean_intervals(
    sums: Float[np.ndarray, "group cell"],
    counts: Float[np.ndarray, "group cell"] | Float[np.ndarray, " group"],
    range: Range = ANY,
) -> tuple[Cells, Cells, Cells]:
    """Each cell's Σ sums / Σ counts and the ends of its interval, as `UnitStatistics.table` would give them.

    A row holds one independent group, or a fold of whole groups. One whose count is 0 is ignored.
    """
    counts = np.broadcast_to(counts.reshape(len(sums), -1), sums.shape)
    found = np.empty((3, sums.shape[1]))
    for start in np.arange(0, sums.shape[1], _CELLS_AT_ONCE):
        cells = slice(start, start + _CELLS_AT_ONCE)
        top, bottom = (_leaving_out(x[:, cells]) for x in (sums, counts))
        with np.errstate(all="ignore"):
            values, support = top / bottom, np.count_nonzero(counts[:, cells], axis=0)
            weights = counts[:, cells] / bottom[0]
        draws = Draws(pd.DataFrame(), values, bottom != 0, len(sums), support, range, weights=weights)
        found[:, cells] = draws.estimates()
    return found[0], found[1], found[2]


def _ratios(metric: Metric, layout: _Layout) -> Draws:
    top = np.prod([layout.sums(layout.column(name)) for name in listed(metric.top)], axis=0)
    bottoms = [layout.column(name) for name in listed(metric.bottom)]
    bottom = np.prod([layout.sums(values) for values in bottoms], axis=0) if bottoms else layout.sums(None)
    counted = np.any([x != 0 for x in (*bottoms, *map(layout.column, listed(metric.top)))], 0) if bottoms else None
    present, cells = layout.by_block(counted) > 0, layout.cells
    if isinstance(metric.across, AbsoluteSums):
        fine = layout.rows.groupby([*metric.by, *metric.across.within], dropna=False).ngroup().to_numpy()
        owner = sparse.csr_array((np.ones(len(fine)), (layout.cell, fine))) > 0
        top, bottom = (owner @ np.abs(layout.sums(layout.column(str(metric.top)), fine)).T).T, np.abs(bottom)
    defined, values = (bottom != 0) & ~(np.abs(bottom[0]) < metric.at_least), metric.scale * top / bottom
    if metric.across == "mean":
        values = values.sum(1, where=defined, keepdims=True) / defined.sum(1, keepdims=True)
    elif metric.across == "max":
        values = values.max(1, where=defined, initial=-np.inf, keepdims=True)
    elif metric.across == "cell_median":
        values = np.ma.median(np.ma.array(values, mask=~defined), 1, keepdims=True).filled(np.nan)
        values[(np.isnan(top) & defined).any(1)] = np.nan
    if metric.across in ("mean", "max", "cell_median"):
        cells = pd.DataFrame(index=[0])
        defined, present = (np.max(cellwise, axis=1, keepdims=True) for cellwise in (defined, present))
    support, within = present.sum(0), metric.range.times(metric.scale)
    support = np.where(support == layout.blocks, layout.n, support)
    binomial = (
        within.proportion
        and not (bottoms or metric.across)
        and _is_binary(layout.column(listed(metric.top)[0]))
        and pd.Index(layout.cell * layout.n + layout.group).is_unique
    )
    support = np.bincount(layout.cell) if binomial else support
    draws = Draws(cells, values, defined, layout.n, support, within, binomial)
    if metric.across in (None, "geometric") and len(listed(metric.top)) == 1 and len(bottoms) <= 1:
        draws = replace(draws, weights=layout.by_block(bottoms[0] if bottoms else None) / bottom[0])
    return replace(draws, values=np.exp(values), logarithmic=True) if metric.across == "geometric" else draws


@dataclass(frozen=True)
class UnitStatistics:
    """One checkpoint's statistics. `hashes` maps each unit's number to its token hash, and `groups` to its group.

    Without `groups`, every unit is independent.
    """

    stats: Mapping[str, pd.DataFrame]
    hashes: pd.Series
    seed: int
    groups: pd.Series | None = None
    _layouts: dict[str, _Layout | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, stats: Mapping[str, pd.DataFrame], units: pd.DataFrame, seed: int) -> "UnitStatistics":
        """`units` is a checkpoint's table of inputs."""
        return cls(stats, units.set_index("unit")["hash"], seed, independent_groups(units))

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.stats[name]

    def with_stats(self, stats: Mapping[str, pd.DataFrame]) -> "UnitStatistics":
        """Other statistics of the same units, in the same groups."""
        return replace(self, stats=stats)

    def restrict(self, table: pd.DataFrame, column: str = "unit") -> pd.DataFrame:
        """The rows of `table` that belong to this sample's units."""
        kept = table[column].isin(self.hashes.index)
        return table if kept.all() else table[kept].reset_index(drop=True)

    def only(self, hashes: Iterable[str]) -> "UnitStatistics":
        if (kept := self.hashes.isin(list(hashes))).all():
            return self
        fewer = replace(self, hashes=self.hashes[kept], groups=None if self.groups is None else self.groups[kept])
        return fewer.with_stats({name: fewer.restrict(table) for name, table in self.stats.items()})

    def _group_numbers(self, place: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """The groups of the units at these places in `hashes`, numbered without gaps."""
        groups = pd.factorize(self.hashes, sort=True)[0] if self.groups is None else self.groups.to_numpy()
        return (np.cumsum(np.bincount(groups[place]) > 0) - 1)[groups[place]]

    def _layout(self, metric: Metric) -> _Layout | None:
        rows = self.stats[metric.stats]  # A result that was saved before a column was added is not filtered by it.
        rows = filtered(rows, {column: values for column, values in metric.where.items() if column in rows})
        place = self.hashes.index.get_indexer(pd.Index(rows["unit"]))
        if (place < 0).any():
            rows, place = rows[place >= 0], place[place >= 0]
        if rows.empty:
            return None
        group = self._group_numbers(place)
        cells, cell = pd.DataFrame(index=[0]), np.zeros(len(rows), int)
        if metric.by and metric.across != "median":
            by_cell = rows.groupby(metric.by, dropna=False)
            cells, cell = by_cell.size().index.to_frame(index=False), by_cell.ngroup().to_numpy()
        return _Layout(rows, cells, cell, group, int(group.max()) + 1)

    def draw(self, metric: Metric) -> Draws | None:
        """None if no unit has the statistics."""
        if metric.stats not in self.stats:
            return None
        if (key := repr((metric.stats, metric.where, metric.by))) not in self._layouts:
            if sum(len(layout.cell) for layout in self._layouts.values() if layout) > _MOST_ROWS_KEPT:
                self._layouts.clear()
            self._layouts[key] = self._layout(metric)
        if (layout := self._layouts[key]) is None:
            return None
        with np.errstate(all="ignore"):
            if metric.depends.sampled:
                drawn, values = pd.factorize(layout.rows[metric.depends.sampled], sort=True)
                second = _ratios(metric, replace(layout, group=drawn, n=len(values)))
                return replace(_ratios(metric, layout), second=second) if metric.depends.inputs else second
            if metric.across != "median":
                return _ratios(metric, layout)
            medians = _median(layout, layout.column(str(metric.top)))
            return Draws(
                layout.cells, medians, np.ones_like(medians, bool), layout.n, range=metric.range.times(metric.scale)
            )

    def table(self, stats: str, by: list[str], **columns: str | Metric) -> pd.DataFrame:
        """A row for each cell of `by`, with `name`, `name_low` and `name_high` for each column asked for.

        A string asks for the mean of a statistic that can take any value. `ratio` makes any other request.
        """
        cells = pd.DataFrame(columns=by)
        found: dict[str, Any] = {}
        for name, wanted in columns.items():
            draws = self.draw(replace(ratio(wanted) if isinstance(wanted, str) else wanted, stats=stats, by=by))
            cells = cells if draws is None else draws.cells
            found |= zip(
                [name, f"{name}_low", f"{name}_high"], draws.estimates() if draws else [np.nan] * 3, strict=True
            )
        return pd.concat([cells, pd.DataFrame(found, cells.index, dtype=float)], axis=1)


def ratio(
    top: str | list[str], bottom: str | list[str] | None = None, scale: float = 1.0, *, range: Range = ANY
) -> Metric:
    """scale · Σ top / Σ bottom, as a column of `UnitStatistics.table`."""
    return Metric("", "", stats="", top=top, bottom=bottom, scale=scale, range=range)
