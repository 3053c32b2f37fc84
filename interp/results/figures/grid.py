"""Panels in rows and columns, with room for their headings, ticks and titles. All lengths are in pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from interp.results.figures import text_fitting
from interp.results.figures.axes import Axis

TITLE, HEADING = 13, 12  # Type sizes.
_GAP, _STANDOFF, _EDGE = 16, 5, 3


@dataclass(frozen=True)
class Panel:
    """One pair of axes. Its heading is `name` then `detail`, and then a line in `bold`. Only the name is ever cut."""

    x: Axis
    y: Axis
    name: str = ""
    detail: str = ""
    bold: str = ""


def refs(index: int) -> dict[str, str]:
    """The axis names that put a trace in the panel at `index`."""
    number = index + 1 if index else ""
    return {"xaxis": f"x{number}", "yaxis": f"y{number}"}


def _room(lines: Sequence[str]) -> float:
    return text_fitting.height(len(lines), TITLE) + _STANDOFF if lines else 0


@dataclass(frozen=True)
class Grid:
    """`across` panels in each row, of `panel_height` each, within `room` of width. A new `group` starts a new row."""

    panels: Sequence[Panel]
    across: int
    room: float
    panel_height: float
    most_width: float = math.inf
    groups: Sequence[object] = ()

    @cached_property
    def cells(self) -> list[tuple[int, int]]:
        cells, row, column = [], 0, 0
        for index in range(len(self.panels)):
            if column == self.across or (index and self.groups and self.groups[index] != self.groups[index - 1]):
                row, column = row + 1, 0
            cells.append((row, column))
            column += 1
        return cells

    @property
    def down(self) -> int:
        return self.cells[-1][0] + 1

    @cached_property
    def _ups(self) -> list[tuple[dict[str, Any], float]]:
        """Each y axis, and the width beside it. What the panel on its left already says is left out."""
        found = []
        for index, (panel, (_, column)) in enumerate(zip(self.panels, self.cells, strict=True)):
            left = self.panels[index - 1].y if column else None
            settings, room = panel.y.up(self.panel_height)
            if panel.y == left:
                settings, room = settings | {"showticklabels": False}, 0
            said = self._y_title or (left and left.title == panel.y.title) or not panel.y.title
            lines = [] if said else text_fitting.wrap(panel.y.title, self.panel_height + 24, TITLE)
            found.append((settings | self._titled(lines), room + _room(lines)))
        return found

    @cached_property
    def _y_title(self) -> list[str]:
        """One title for all the rows, if they have the same and it is too long for one of them."""
        (text, *others) = {panel.y.title for panel in self.panels}
        if others or self.down == 1 or text_fitting.width(text, TITLE) <= self.panel_height:
            return []
        return text_fitting.wrap(text, self.down * (self.panel_height + 30), TITLE)

    @cached_property
    def _gutters(self) -> list[float]:
        """The width to the left of each column."""
        rooms = [(column, room) for (_, column), (_, room) in zip(self.cells, self._ups, strict=True)]
        widest = [max((room for at, room in rooms if at == column), default=0) for column in range(self.across)]
        return [widest[0] + _room(self._y_title) + _EDGE, *(room + (_GAP if room else 22) for room in widest[1:])]

    @property
    def panel_width(self) -> float:
        return max(20, min((self.room - sum(self._gutters)) / self.across, self.most_width))

    @property
    def left(self) -> float:
        """From the left of `room` to the first panel. Narrow panels are centred."""
        return self._gutters[0] + max(0, self.room - self._gutters[0] - self.width) / 2

    @property
    def width(self) -> float:
        return self.across * self.panel_width + sum(self._gutters[1:])

    @property
    def span(self) -> float:
        """plotly's "paper". It reaches the right of `room` even beside narrow panels, because it bounds the legend."""
        return max(self.width, self.room - self.left)

    @cached_property
    def _x_title(self) -> list[str]:
        (text, *others) = {panel.x.title for panel in self.panels}
        if others or self.across == 1 or text_fitting.width(text, TITLE) <= self.panel_width:
            return []
        return text_fitting.wrap(text, self.width, TITLE)

    @cached_property
    def _acrosses(self) -> list[tuple[dict[str, Any], float]]:
        """Each x axis, and the height under it. A title stands only under the last of the panels that share it."""
        found, placed = [], dict(zip(self.cells, self.panels, strict=True))
        for (row, column), panel in placed.items():
            settings, room = panel.x.across(self.panel_width)
            under = placed.get((row + 1, column))
            if under and under.x == panel.x and "tickfont" in settings:  # Upright labels take too much room to repeat.
                settings, room = settings | {"showticklabels": False}, 4
            said = self._x_title or (under and under.x.title == panel.x.title) or not panel.x.title
            lines = [] if said else text_fitting.wrap(panel.x.title, self.panel_width + 10, TITLE)
            found.append((settings | self._titled(lines), room + _room(lines)))
        return found

    @staticmethod
    def _titled(lines: Sequence[str]) -> dict[str, Any]:
        return {"title": {"text": text_fitting.markup(lines) or None, "standoff": _STANDOFF}, "automargin": False}

    @cached_property
    def _names(self) -> dict[str, str]:
        return text_fitting.abridged((panel.name for panel in self.panels), self.panel_width + 12, HEADING)

    def heading(self, index: int, detail: str | None = None) -> str:
        """A panel's heading, perhaps with another `detail`."""
        panel, room = self.panels[index], self.panel_width + 12
        name, detail = self._names[panel.name], panel.detail if detail is None else detail
        lines = text_fitting.wrap(name + detail, room, HEADING)
        if len(lines) > 1 and name and detail:
            lines = [*text_fitting.wrap(name, room, HEADING), *text_fitting.wrap(detail.lstrip(",: "), room, HEADING)]
        bold = (
            [f"<b>{text_fitting.markup(text_fitting.wrap(panel.bold, room, 1.1 * HEADING))}</b>"] if panel.bold else []
        )
        return "<br>".join([*filter(None, [text_fitting.markup(lines)]), *bold])

    @cached_property
    def _rows(self) -> list[tuple[float, float]]:
        """The height above and below each row."""
        above, below = [4.0] * self.down, [0.0] * self.down
        for index, (row, _) in enumerate(self.cells):
            if heading := self.heading(index):
                above[row] = max(above[row], text_fitting.height(heading.count("<br>") + 1, HEADING) + 5)
            below[row] = max(below[row], self._acrosses[index][1])
        return list(zip(above, below, strict=True))

    @property
    def top(self) -> float:
        return self._rows[0][0]

    @property
    def bottom(self) -> float:
        return self._rows[-1][1] + _room(self._x_title)

    @cached_property
    def _tops(self) -> list[float]:
        tops = [0.0]
        for (_, below), (above, _) in zip(self._rows, self._rows[1:], strict=False):
            tops.append(tops[-1] + self.panel_height + below + 8 + above)
        return tops

    @property
    def height(self) -> float:
        """From the top of the first panel to the bottom of the last."""
        return self._tops[-1] + self.panel_height

    def layout(self) -> dict[str, Any]:
        """The axes and the annotations, for plotly. The first annotations are the panels' headings, if any has one."""
        found: dict[str, Any] = {}
        notes: list[dict[str, Any]] = []
        headed = any(panel.name or panel.detail or panel.bold for panel in self.panels)
        for index, (row, column) in enumerate(self.cells):
            start = column * self.panel_width + sum(self._gutters[1 : column + 1])
            across = [start / self.span, min(1, (start + self.panel_width) / self.span)]
            up = [max(0, 1 - (self._tops[row] + self.panel_height) / self.height), 1 - self._tops[row] / self.height]
            x, y = refs(index).values()
            found[f"xaxis{x[1:]}"] = self._acrosses[index][0] | {"domain": across, "anchor": y}
            found[f"yaxis{y[1:]}"] = self._ups[index][0] | {"domain": up, "anchor": x}
            if headed:
                notes.append(note(self.heading(index), HEADING, x=sum(across) / 2, y=up[1], yanchor="bottom", yshift=2))
        if self._x_title:
            under = {"x": self.width / self.span / 2, "y": 0, "yanchor": "top", "yshift": -self._rows[-1][1] - 2}
            notes.append(note(text_fitting.markup(self._x_title), TITLE, **under))
        if self._y_title:
            place = {"x": 0, "xanchor": "left", "xshift": 2 - self._gutters[0], "y": 0.5, "yanchor": "middle"}
            notes.append(note(text_fitting.markup(self._y_title), TITLE, textangle=-90, **place))
        return found | {"annotations": notes}


def note(text: str, size: float, **place: Any) -> dict[str, Any]:
    """An annotation on the paper."""
    plain = {"showarrow": False, "xref": "paper", "yref": "paper", "xanchor": "center", "borderpad": 0}
    return {"text": text, "font": {"size": size}, **plain, **place}
