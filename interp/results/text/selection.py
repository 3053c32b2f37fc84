"""Choosing and ordering a table's rows and columns before it is printed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd

from interp.errors import NormscopeError, check_choice
from interp.results.text.headers import readable
from interp.validation import Count, checked


def bounds_of(table: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """For each column that has an interval, the columns of its two ends."""
    ends = {name: (f"{name}_low", f"{name}_high") for name in table}
    ends |= {"value": ("low", "high")} if {"value", "low", "high"} <= set(table) else {}
    return {name: pair for name, pair in ends.items() if set(pair) <= set(table)}


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """Any DataFrame with one row of text headers. Its index becomes columns, unless it only counts the rows."""
    headers = [", ".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in table]
    table = table.set_axis(headers, axis=1)
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        levels = [" " * place if name is None else str(name) for place, name in enumerate(table.index.names)]
        repeated = [name for name in levels if name in headers]  # As after set_index(drop=False).
        table = table.drop(columns=repeated).reset_index(names=levels)
    if table.columns.has_duplicates:
        raise NormscopeError(f"The table has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
    return table.reset_index(drop=True)


def key_columns(table: pd.DataFrame) -> list[str]:
    """The first columns that together tell the rows apart. Columns of floats are used only if the rest do not."""
    ends = {end for pair in bounds_of(table).values() for end in pair}
    plain = [name for name in table if name not in ends and table[name].map(pd.api.types.is_scalar).all()]
    keys = [name for name in plain if name == "checkpoint"]
    for name in sorted(plain, key=lambda name: pd.api.types.is_float_dtype(table[name])):
        if set(keys) - {"checkpoint"} and not table.duplicated(keys).any():
            break
        keys += [name] * (name not in keys)
    return keys


def _numeric_key(text: str) -> list[tuple[str, int]]:
    return [(word, int(number or -1)) for word, number in re.findall(r"(\D*)(\d{0,18})", text)]


def in_numeric_order(table: pd.DataFrame) -> pd.DataFrame:
    """Put L2H0 before L10H0, in a table that is in alphabetical order. Any other order was meant, and stays."""
    table = table.reset_index(drop=True)
    outer: list[str] = []
    for name in table:
        column = table[name]
        if pd.api.types.is_float_dtype(column) or column.isna().any() or not pd.api.types.is_scalar(column.get(0)):
            break
        run = table[outer].ne(table[outer].shift()).any(axis=1).cumsum()  # Rows that agree in the earlier columns.
        is_text = pd.api.types.is_string_dtype(column) and name != "checkpoint"
        if is_text and column.groupby(run).is_monotonic_increasing.all():
            order = sorted(table.index, key=lambda row: (run[row], _numeric_key(column[row])))
            table = table.loc[order].reset_index(drop=True)
        outer.append(name)
    return table


@dataclass(frozen=True)
class Selection:
    """The rows and columns of a table that the user asked for."""

    top: int | None = None
    by: str | None = None
    columns: Sequence[str] | Mapping[str, str] | None = None
    wide: bool = False  # A column for each checkpoint.

    @property
    def titles(self) -> dict[str, str]:
        return {name: str(title) for name, title in self.columns.items()} if isinstance(self.columns, Mapping) else {}

    def _ranked(self, table: pd.DataFrame) -> tuple[pd.DataFrame, int | None]:
        """The rows, largest first, and how many are wanted."""
        top, numbers = checked("top", Count | None, self.top), list(table.select_dtypes("number"))
        measured = [*bounds_of(table), *table.select_dtypes(float), *numbers]
        if not measured:
            raise NormscopeError("top and by need a column of numbers, and the table has none.")
        if self.wide:
            measured.sort(key=lambda name: name not in self._wanted(table))
        check_choice("column of numbers", by := measured[0] if self.by is None else self.by, numbers)
        return table.sort_values(by, key=abs, ascending=False, kind="stable"), top

    def _largest(self, table: pd.DataFrame) -> pd.DataFrame:
        table, top = self._ranked(table)
        if "checkpoint" not in table:
            return table[:top]
        groups = dict(list(table.groupby("checkpoint", dropna=False)))
        return pd.concat([table[:0], *(rows[:top] for rows in sorted(groups.values(), key=lambda x: x.index.min()))])

    def _wanted(self, table: pd.DataFrame) -> list[str]:
        if self.columns is None:
            return list(table)
        wanted = [self.columns] if isinstance(self.columns, str) else list(self.columns)
        if not wanted:
            raise NormscopeError("columns is empty. Give at least one.")
        for name in wanted:
            check_choice("column", name, list(table))
        return wanted

    def _widened(self, table: pd.DataFrame, titles: Mapping[str, str]) -> tuple[pd.DataFrame, dict[str, str]]:
        """A row for each head or other thing, and a column for each quantity and checkpoint."""
        if "checkpoint" not in table:
            raise NormscopeError("wide=True makes a column for each checkpoint, and the table has no such column.")
        wanted, bounds, labels = self._wanted(table), bounds_of(table), table["checkpoint"].unique()
        named = key_columns(table)
        keys = [name for name in named[1:] if name in wanted or table[name].nunique(dropna=False) > 1] or named[1:]
        ends = {end for pair in bounds.values() for end in pair}
        values = [name for name in wanted if name not in {*named, *ends}]
        if not values or not keys or table.duplicated(named).any():
            raise NormscopeError(
                "wide=True needs columns that name the rows, such as layer and head, and one of values."
            )
        ranked, top = (table, None) if self.top is None and self.by is None else self._ranked(table)
        wide, headers = ranked[keys].drop_duplicates()[:top], dict(titles)
        for value, label in product(values, labels):
            column = f"{value}, {label}"
            names = dict(
                zip([value, *bounds.get(value, ())], [column, f"{column}_low", f"{column}_high"], strict=False)
            )
            own = table.loc[table["checkpoint"] == label, [*keys, *names]].rename(columns=names)
            wide = wide.merge(own, "left", keys)
            headers[column] = f"{titles.get(value) or readable(value)}, {label}" if values[1:] else str(label)
        return wide, headers

    def apply(self, table: pd.DataFrame, titles: Mapping[str, str]) -> tuple[pd.DataFrame, dict[str, str]]:
        """The chosen rows, largest first, and the chosen columns with their intervals; and the columns' headers."""
        table, titles = table.reset_index(drop=True), {**titles, **self.titles}
        if self.wide:
            return self._widened(table, titles)
        if self.top is not None or self.by is not None:
            table = self._largest(table)
        if self.columns is None:
            return table, titles
        wanted, bounds = self._wanted(table), bounds_of(table)
        if "checkpoint" in table and "checkpoint" not in wanted and table["checkpoint"].nunique() > 1:
            wanted.insert(0, "checkpoint")  # Without it, nothing would say whose number a row holds.
        return table[list(dict.fromkeys(x for name in wanted for x in (name, *bounds.get(name, ()))))], titles

    def renamed(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.rename(columns=self.titles)
