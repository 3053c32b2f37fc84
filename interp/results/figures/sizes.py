"""The sizes at which a figure is laid out and printed."""

import math
from dataclasses import dataclass
from numbers import Real

from interp.errors import NormscopeError

FONT = 12  # Pixels. All other type is between 10 and 15.
STAMP = "normscope_size"
_PAGE_HEIGHT = 9.0  # Inches: the text block of a letter or A4 paper.
_NARROWEST, _WIDEST = 2.5, 20.0  # inches


@dataclass(frozen=True)
class FigureSize:
    """A figure is always laid out with the same type in pixels. `points` is how large that type is in the file."""

    inches: float
    points: float
    most_inches_high: float = math.inf
    titled: bool = True

    @property
    def on_screen(self) -> bool:
        return math.isinf(self.most_inches_high)

    @property
    def width(self) -> int:
        return round(self.inches * 72 * FONT / self.points)

    @property
    def stamp(self) -> dict[str, dict[str, float]]:
        """Kept in a figure's `layout.meta`, so that it still has its true size after a user has restyled it."""
        return {STAMP: {"inches": self.inches, "points": self.points}}

    @property
    def most_height(self) -> float:
        return self.most_inches_high * self.width / self.inches


def _paper(inches: float) -> FigureSize:
    return FigureSize(inches, 8, _PAGE_HEIGHT, titled=False)  # A paper's caption stands for the title.


SCREEN = FigureSize(760 / 96, 9)
PHONE = FigureSize(356 / 96, 9)  # For a report on a narrow screen.
NAMED_SIZES = {
    "screen": SCREEN,
    "column": _paper(3.25),
    "two-columns": _paper(6.75),
    "slide": FigureSize(12.5, 14, 7.0),
}


def size_of(size: str | float) -> FigureSize:
    if isinstance(size, str) and size in NAMED_SIZES:
        return NAMED_SIZES[size]
    if isinstance(size, Real) and _NARROWEST <= float(size) <= _WIDEST:
        return _paper(float(size))
    raise NormscopeError(
        f"Unknown size {size!r}. Choose from: {', '.join(map(repr, NAMED_SIZES))}, "
        f"or a width of {_NARROWEST:g} to {_WIDEST:g} inches."
    )
