"""A printed table's cells: text, or a number with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Number:
    """A value and perhaps its interval, as they are printed."""

    value: str
    bounds: Sequence[str] = ()
    mark: str = ""  # The symbol for a value that is not measured, such as one that holds by algebra.


Cell = str | Number | None


def rounded(value: float, low: float, high: float, *, signed: bool = False, percent: bool = False) -> Number:
    """Round a value to the place of the second digit of the interval's half-width, with two to four significant digits.

    With no interval there are three. A percentage stops at two decimals, so that rounding error reads 0.00.
    """
    bounds = [low, high] if math.isfinite(low) and math.isfinite(high) else []
    if not math.isfinite(value):
        return Number(str(value))
    largest = max(map(abs, [value, *bounds]))
    first = math.floor(math.log10(largest)) if largest else 0
    last = math.floor(math.log10((high - low) / 2)) - 1 if bounds and high > low else first - 2
    last = min(first - 1, max(first - 3, last))
    plain = -5 < first < 7 or (percent and first < 0)
    form = f"z.{min(max(0, -last), 2 if percent else 9)}f" if plain else f"z.{first - last}e"
    return Number(format(value, "+" * signed + form), [format(bound, form) for bound in bounds])


def numeric_columns(rows: Sequence[Sequence[Cell]]) -> list[bool]:
    return [any(isinstance(cell, Number) for cell in column) for column in zip(*rows, strict=True)]
