"""The user's extra columns: joined to the per-input tables, and splitting a result by one of them (`by=`).

The extra columns live in each checkpoint's table of inputs. A split table is stored beside the whole one, as
`by.<name>` with its value in the column `by_level`, and is given the user's own column name when a result is built.
"""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from interp.errors import NormscopeError

LEVEL, PREFIX = "by_level", "by."
MOST_LEVELS = 50

_OWN = ("unit", "hash", "tokens", "text")
#: A table with one of these columns has rows for each input.
_KEYS = ("unit", "pair")


def extra_columns(units: pd.DataFrame) -> list[str]:
    return [name for name in units if name not in _OWN]


def input_key(table: pd.DataFrame) -> str | None:
    """The column that numbers the inputs, if the table has rows for each input."""
    return next((key for key in _KEYS if key in table and pd.api.types.is_integer_dtype(table[key])), None)


def _column(units: pd.DataFrame, by: str) -> str:
    names = extra_columns(units)
    for spelling in (by, f"input_{by}"):
        if found := [name for name in names if name.strip().casefold() == spelling.strip().casefold()]:
            return spelling if spelling in found else found[0]
    have = f"Its extra columns are: {', '.join(map(repr, names))}." if names else ""
    how = "Give each document or pair that column, in a file, a DataFrame or dicts. Packed rows have no columns."
    raise NormscopeError(f"by={by!r} is not a column of the input. {have or how}")


def levels(units: pd.DataFrame, by: str) -> pd.Series:
    """Each input's value in the column `by`. Inputs that have none make a level of their own."""
    values = units[_column(units, by)]
    if values.isna().any():
        values = values.convert_dtypes().astype("string").fillna("(empty)").astype(str)
    if values.nunique() > MOST_LEVELS:
        raise NormscopeError(
            f"by={by!r} has {values.nunique():,} different values, and a result is split by at most {MOST_LEVELS}. "
            "Add a column that puts them in bins."
        )
    return values


def spelling_notes(units: pd.DataFrame, by: str) -> list[str]:
    """Levels that look like one word typed in several ways."""
    spellings: dict[str, list[str]] = {}
    for level in sorted(map(str, levels(units, by).unique())):
        spellings.setdefault(unicodedata.normalize("NFKC", level).casefold().rstrip("."), []).append(repr(level))
    return [
        f"The values {' and '.join(alike)} of {by} are kept apart. If they are one level, spell them alike."
        for alike in spellings.values()
        if len(alike) > 1
    ]


def subsets(units: pd.DataFrame, by: str) -> dict[Any, pd.DataFrame]:
    return dict(list(units.groupby(levels(units, by), sort=True)))


def joined(by_level: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table.assign(**{LEVEL: level}) for level, table in by_level.items()], ignore_index=True)


def split_tables(
    whole: Mapping[str, pd.DataFrame], units: pd.DataFrame, by: str, make: Callable[[pd.DataFrame], Mapping[str, Any]]
) -> dict[str, pd.DataFrame]:
    """The tables that `make` gives for each level's inputs. One that does not depend on the input is not split."""
    inputs = subsets(units, by)
    made = {level: make(subset) for level, subset in inputs.items()}
    distinct = len({frozenset(subset["text"]) for subset in inputs.values()}) > 1
    split = {}
    for name, table in whole.items():
        parts = {level: tables[name] for level, tables in made.items() if name in tables}
        constant = distinct and len(parts) > 1 and all(part.equals(table) for part in parts.values())
        if parts and not constant and not input_key(table):
            split[PREFIX + name] = joined(parts)
    return split


def shown_name(by: str, tables: Iterable[pd.DataFrame]) -> str:
    """The user's name for the column, unless a table already has a column of that name."""
    return f"input_{by}" if any(by in table for table in tables) else by


def with_extra_columns(table: pd.DataFrame, units: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """A per-input table with its inputs' columns. One whose name is taken becomes `input_<name>`."""
    if not (key := input_key(table)) or not (names := extra_columns(units)):
        return table
    inputs = units.set_index("unit")
    added = {
        f"input_{name}" if name in table else name: inputs[name]
        for name in names
        if not (by and name == _column(units, by)) and not (name == "group" and name in table)
    }
    added |= {LEVEL: levels(inputs, by)} if by else {}
    return table.assign(**{name: table[key].map(values) for name, values in added.items()})


def named(table: pd.DataFrame, name: str | None) -> pd.DataFrame:
    """The level under the user's name for it, straight after `checkpoint`."""
    if LEVEL not in table:
        return table
    first, *rest = table.columns.drop(LEVEL)
    return table[[first, LEVEL, *rest]].rename(columns={LEVEL: name})


def level_label(by: str, level: object) -> str:
    """A word says what it is. A number needs its column's name."""
    return level if isinstance(level, str) and any(map(str.isalpha, level)) and level != "(empty)" else f"{by} {level}"


def as_checkpoints(
    table: pd.DataFrame, provenance: Mapping[str, dict[str, Any]], column: str | None
) -> tuple[pd.DataFrame, dict[str, dict[str, Any]]]:
    """For drawing: each level of each checkpoint becomes a checkpoint, with its own colour or panel."""
    if column is None or column not in table:
        return table, dict(provenance)
    present = sorted(table[column].unique().tolist(), key=lambda level: (isinstance(level, str), level))
    labels = {(label, x): f"{label}, {level_label(column, x)}" for label in provenance for x in present}
    names = [labels[pair] for pair in zip(table["checkpoint"], table[column], strict=True)]
    expanded = {name: provenance[label] | {"level": level} for (label, level), name in labels.items()}
    order = {name: place for place, name in enumerate(expanded)}
    table = table.assign(checkpoint=names).sort_values("checkpoint", key=lambda x: x.map(order), kind="stable")
    return table, expanded
