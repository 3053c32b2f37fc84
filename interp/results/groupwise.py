"""Reduce groups of rows without hiding a value that overflowed."""

from typing import Any, Literal


def keeping_nan(groups: Any, how: Literal["sum", "mean", "max"], **options: Any) -> Any:
    """A pandas groupby's reduction, NaN for each group that holds one. Only from pandas 3 does it take `skipna`."""
    return getattr(groups, how)(**options).where(groups.count().eq(groups.size(), axis=0))
