"""An axis: its title, its ticks at any length, and the room that they take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from interp.results.figures import text_fitting
from interp.results.figures.sizes import FONT
from interp.results.figures.style import literal
from interp.results.text.headers import readable
from interp.results.views import Bars, Chart, Points, View

SMALL = 10  # Pixels, for labels that are packed side by side.
PITCH = 10.5  # The least distance between two of them.
_LONGEST = 120  # Pixels. A longer upright label is cut.
_TICK = 8  # A tick, and the space between it and its label.


@dataclass(frozen=True)
class Axis:
    """One axis of a panel. Equal axes look the same, so one set of tick labels can serve a row of panels."""

    title: str
    low: float = 0.0
    high: float = 1.0
    whole: bool = False
    log: bool = False
    #: Labels by position. They are set as tick text over numbers, because plotly merges categories that repeat.
    labels: dict[float, str] = field(default_factory=dict)
    longest: float = _LONGEST
    settings: dict[str, Any] = field(default_factory=dict)  # For plotly, as they are.
    shortest: float = 0  # Pixels, for an axis whose contents need more room than its labels.

    @property
    def least(self) -> float:
        """The length at which every label can be shown."""
        return max(PITCH * len(self.labels), self.shortest)

    def _number_width(self) -> float:
        """The width of the widest number that plotly is likely to print on this axis."""
        largest, span = max(abs(self.low), abs(self.high)) or 1.0, self.high - self.low
        if self.log:
            return 40 if self.high > 300 * self.low else text_fitting.width(f"{self.low:.1g}00")
        if self.whole and largest < 1e4:
            return text_fitting.width(f"{largest:.0f}") + 7 * (self.low < 0)
        decimals = max(0, -math.floor(math.log10((span or largest) / 6)))
        if largest >= 1e4 or largest < 1e-3:
            return 52 + 7 * (self.low < 0) + 7 * max(0, math.log10(largest / (span or largest)))
        return text_fitting.width(f"{largest:.{decimals}f}") + 7 * (self.low < 0)

    def _numbers(self, length: float, pitch: float) -> dict[str, Any]:
        count, span = max(2, int(length / pitch)), self.high - self.low
        if self.log:
            decades = math.log10(self.high / self.low)
            if decades > math.log10(300) or (decades > 1.5 and 3 * decades > 1.5 * count):
                return {"type": "log", "dtick": math.ceil(decades / (1.5 * count))}
            # plotly's own 1, 2, 5 ("D2") gives no ticks at all if the axis starts just above one of them.
            powers = range(math.floor(math.log10(self.low)) - 1, math.ceil(math.log10(self.high)) + 1)
            ticks = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
            return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}
        if self.whole and span < 1e4:
            steps = (step * 10**power for power in range(5) for step in (1, 2, 5))
            return {"dtick": next(step for step in steps if span / step <= count), "tick0": 0}
        wanted = min(count + 1, 9)
        return {"nticks": next((n for n in range(wanted, 5) if self._has_two_ticks(n)), max(wanted, 5))}

    def _has_two_ticks(self, nticks: int) -> bool:
        """plotly rounds the step up, and one tick alone gives no scale. From `nticks` = 5 there are always two."""
        rough = 1.12 * (self.high - self.low) / nticks or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(digit * power for digit in (2, 5, 10) if digit * power >= rough)
        return math.floor(self.high / step) > math.ceil(self.low / step)

    def _packed(self, length: float) -> tuple[dict[str, Any], float]:
        """Small labels side by side. Where even those would collide, only some are shown."""
        every = max(1, math.ceil(self.least / max(length, 1) - 1e-6))
        shown = {at: text_fitting.cut(text, self.longest, SMALL) for at, text in list(self.labels.items())[::every]}
        ticks = {"tickvals": list(shown), "ticktext": [*map(literal, shown.values())], "tickfont": {"size": SMALL}}
        return ticks, _TICK + max(text_fitting.width(text, SMALL) for text in shown.values())

    def across(self, length: float) -> tuple[dict[str, Any], float]:
        """Settings for an x axis, and the height of its ticks."""
        if not self.labels:
            ticks = self._numbers(length, self._number_width() + 16) | {"tickangle": 0}
            return ticks | self.settings, _TICK + text_fitting.height(1) + 4 * self.log
        slot = length / (len(self.labels) + 0.2) - 4
        words = [word for text in self.labels.values() for word in text.split()]
        wrapped = [text_fitting.wrap(text, slot) for text in self.labels.values()]
        if max(map(text_fitting.width, words), default=0) <= slot and (lines := max(map(len, wrapped))) <= 2:
            ticks = {"tickvals": list(self.labels), "ticktext": [*map(text_fitting.markup, wrapped)], "tickangle": 0}
            return ticks | self.settings, _TICK + text_fitting.height(lines)
        ticks, room = self._packed(length)
        return ticks | {"tickangle": -90} | self.settings, room

    def up(self, length: float) -> tuple[dict[str, Any], float]:
        """Settings for a y axis, and the width of its ticks."""
        if self.labels:
            ticks, room = self._packed(length)
            return ticks | self.settings, room
        return self._numbers(length, 2.2 * FONT) | self.settings, _TICK + self._number_width()


def title(view: View, column: str) -> str:
    return view.labels.get(column, readable(column))


def axis(view: View, column: str, rows: pd.DataFrame, **settings: Any) -> Axis:
    """The axis for a column's values and their intervals."""
    columns = [name for name in (column, f"{column}_low", f"{column}_high") if name in rows]
    guides, logarithmic = (view.guides, column in view.log) if isinstance(view, Chart) else ((), False)
    columns += guides if column != view.x else []
    values = rows[columns].to_numpy(float, na_value=np.nan)
    values = values[np.isfinite(values)]
    positive = values[values > 0] if logarithmic else values[:0]
    log = bool(len(positive) and positive.max() > 5 * positive.min())  # A narrower range could have no ticks at all.
    values = positive if log else values if len(values) else np.array([0.0, 1.0])
    low, high = float(values.min()), float(values.max())
    if isinstance(view, Points | Bars) and column == view.x:
        settings["range"] = [low - 0.6, high + 0.6]
    labels: dict[float, str] = {}
    if column in view.ticks:
        known = rows.dropna(subset=view.ticks[column])  # A result that was saved earlier may lack the column.
        named = sorted(dict.fromkeys(zip(known[column], known[view.ticks[column]], strict=True)), key=lambda x: x[0])
        for place, name in named:  # Checkpoints may have different things at one place.
            labels[place] = f"{labels[place]} / {name}" if place in labels else str(name)
        settings |= {"type": "log"} if log else {}
    whole = pd.api.types.is_integer_dtype(rows[column])
    return Axis(title(view, column), low, high, whole, log, labels, settings=settings)


def hover_text(columns: Sequence[str], rows: pd.DataFrame) -> list[str] | None:
    """For each row, a line for each of these columns that has a value."""
    if not columns:
        return None

    def line(name: str, value: object) -> str:
        return literal(f"{readable(name)}: {f'{value:.6g}' if isinstance(value, float) else str(value)[:60]}")

    cells = rows[list(columns)].to_dict("records")
    return ["<br>".join(line(name, value) for name, value in row.items() if not pd.isna(value)) for row in cells]
