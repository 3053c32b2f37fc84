"""Metrics and their 95% percentile bootstrap intervals, from per-unit statistics.

One resampling of the units serves every sum, so a ratio's parts move together, and so do two checkpoints.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse

from interp.results.presentation import Metric
from interp.results.views import listed

ROUNDS = 1000
_AT_ONCE = 100


def filtered(table: pd.DataFrame, where: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    for column, values in where.items():
        table = table[table[column].isin(values)]
    return table


@dataclass(frozen=True)
class Draws:
    """A metric in each cell. Row 0 is the estimate itself and the other rows are bootstrap rounds."""

    cells: pd.DataFrame
    values: Float[np.ndarray, "draw cell"]
    defined: Bool[np.ndarray, "draw cell"]  # False where a denominator is zero.
    n: int

    def minus(self, other: "Draws") -> "Draws":
        with np.errstate(invalid="ignore"):
            return Draws(self.cells, self.values - other.values, self.defined & other.defined, self.n)

    def table(self, value: str = "value", low: str = "low", high: str = "high") -> pd.DataFrame:
        """One unit gives no interval. Nor does a cell that is not finite in some round."""
        bounds = np.full((2, len(self.cells)), np.nan)
        if self.n > 1:
            rounds, defined = self.values[1:], self.defined[1:]
            usable = (np.isfinite(rounds) | ~defined).all(0) & defined.any(0)
            always = defined.all(0)  # nanpercentile loops over the cells in Python.
            for cells, percentile in ((usable & always, np.percentile), (usable & ~always, np.nanpercentile)):
                if cells.any():
                    bounds[:, cells] = percentile(np.where(defined, rounds, np.nan)[:, cells], [2.5, 97.5], axis=0)
        estimate = np.where(self.defined[0], self.values[0], np.nan)
        return self.cells.assign(**{value: estimate, low: bounds[0], high: bounds[1]})


@dataclass(frozen=True)
class UnitStatistics:
    """One checkpoint's statistics. `hashes` maps each unit's number to its token hash, and `groups` to its group."""

    stats: Mapping[str, pd.DataFrame]
    hashes: pd.Series
    seed: int
    groups: pd.Series | None = None

    @classmethod
    def of(cls, stats: Mapping[str, pd.DataFrame], units: pd.DataFrame, seed: int) -> "UnitStatistics":
        """`units` is a checkpoint's table of inputs."""
        inputs = units.set_index("unit")
        return cls(stats, inputs["hash"], seed, inputs.get("group"))

    def with_stats(self, stats: Mapping[str, pd.DataFrame]) -> "UnitStatistics":
        """Other statistics of the same units, which are resampled in the same groups."""
        return replace(self, stats=stats)

    def restrict(self, table: pd.DataFrame, column: str = "unit") -> pd.DataFrame:
        """The rows of `table` that belong to this sample's units."""
        kept = table[column].isin(self.hashes.index)
        return table if kept.all() else table[kept].reset_index(drop=True)

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.stats[name]

    def only(self, hashes: Sequence[str] | set[str]) -> "UnitStatistics":
        if (kept := self.hashes.isin(hashes)).all():
            return self
        fewer = replace(self, hashes=self.hashes[kept])
        return fewer.with_stats({name: fewer.restrict(table) for name, table in self.stats.items()})

    def _weights(self, n: int) -> Iterator[Float[np.ndarray, "draw unit"]]:
        yield np.ones((1, n))
        random = np.random.default_rng(self.seed)
        for _ in range(ROUNDS // _AT_ONCE):
            yield random.multinomial(n, np.full(n, 1 / n), _AT_ONCE).astype(float)

    def draw(self, metric: Metric) -> Draws | None:
        """None if no unit has the statistics. Units are ordered by hash, so their order in the input is immaterial."""
        if metric.stats not in self.stats:
            return None
        rows = filtered(self.stats[metric.stats], {**metric.where, "unit": self.hashes.index})
        if rows.empty:
            return None
        unit, hashes = pd.factorize(rows["unit"].map(self.hashes), sort=True)
        n, whole = len(hashes), pd.DataFrame(index=[0])
        if metric.across == "median":
            medians = _medians(rows[metric.top].to_numpy(float), unit, self._weights(n))
            return Draws(whole, medians, np.ones_like(medians, bool), n)

        cells, cell = whole, np.zeros(len(rows), int)
        if metric.by:
            groups = rows.groupby(metric.by, dropna=False)
            cells, cell = groups.size().index.to_frame(index=False), groups.ngroup().to_numpy()

        def sums(values: np.ndarray, cell: np.ndarray = cell) -> Float[np.ndarray, "draw cell"]:
            by_unit = sparse.csr_array((values, (cell, unit)), shape=(cell.max() + 1, n))
            return np.concatenate([(by_unit @ weights.T).T for weights in self._weights(n)])

        top = np.prod([sums(rows[column].to_numpy(float)) for column in listed(metric.top)], axis=0)
        bottoms = [rows[column].to_numpy(float) for column in listed(metric.bottom)] or [np.ones(len(rows))]
        bottom = np.prod([sums(values) for values in bottoms], axis=0)
        if metric.within:
            fine = rows.groupby([*metric.by, *metric.within], dropna=False).ngroup().to_numpy()
            owner = sparse.csr_array((np.ones(len(rows)), (cell, fine))) > 0
            top, bottom = (owner @ np.abs(sums(rows[metric.top].to_numpy(float), fine)).T).T, np.abs(bottom)
        if metric.across == "abs":
            cells, top, bottom = whole, np.abs(top).sum(1, keepdims=True), bottom.sum(1, keepdims=True)
        defined = bottom != 0
        with np.errstate(divide="ignore", invalid="ignore"):
            values = metric.scale * top / bottom
            if metric.across == "mean":
                values = values.sum(1, where=defined, keepdims=True) / defined.sum(1, keepdims=True)
            elif metric.across == "max":
                values = values.max(1, where=defined, initial=-np.inf, keepdims=True)
            elif metric.across == "cell_median":
                values = np.ma.median(np.ma.array(values, mask=~defined), 1, keepdims=True).filled(np.nan)
                values[(np.isnan(top) & defined).any(1)] = np.nan
        if metric.exponentiate:
            with np.errstate(over="ignore"):
                values = np.exp(values)
        if metric.across in ("mean", "max", "cell_median"):
            cells, defined = whole, defined.any(1, keepdims=True)
        return Draws(cells, values, defined, n)

    def table(self, stats: str, by: list[str], **columns: str | Metric) -> pd.DataFrame:
        """A row for each cell of `by`, with `name`, `name_low` and `name_high` for each column asked for.

        A string asks for the mean of that statistic. `ratio` makes the other kind of request.
        """
        parts = []
        for name, wanted in columns.items():
            wanted = ratio(wanted) if isinstance(wanted, str) else wanted
            draws = self.draw(
                Metric(name, name, stats=stats, top=wanted.top, bottom=wanted.bottom, by=by, scale=wanted.scale)
            )
            names = [name, f"{name}_low", f"{name}_high"]
            parts.append((pd.DataFrame(columns=by + names) if draws is None else draws.table(*names)).set_index(by))
        return pd.concat(parts, axis=1).reset_index()


def ratio(top: str | list[str], bottom: str | list[str] | None = None, scale: float = 1.0) -> Metric:
    """scale · Σ top / Σ bottom, as a column of `UnitStatistics.table`."""
    return Metric("", "", stats="", top=top, bottom=bottom, scale=scale)


def _medians(
    values: Float[np.ndarray, " row"], unit: np.ndarray, weights: Iterator[Float[np.ndarray, "draw unit"]]
) -> Float[np.ndarray, "draw 1"]:
    """NaN sorts last, so a row that overflowed counts as a very large value and is not dropped."""
    order = np.argsort(values)
    values, unit = values[order], unit[order]
    medians = []
    for block in weights:
        for counts in block:
            below = np.cumsum(counts[unit])
            middle = [np.searchsorted(below, below[-1] / 2), np.searchsorted(below, below[-1] / 2, "right")]
            medians.append(values[middle].mean())
    return np.array(medians)[:, None]
