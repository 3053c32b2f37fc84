"""Figures that were laid out apart, pasted into one."""

import re
from dataclasses import dataclass
from typing import Any

from interp.errors import NormscopeError
from interp.results.figures import text_fitting
from interp.results.figures.canvas import EDGE, Shared
from interp.results.figures.grid import note

CAPTION = 12.5  # The type size of a part's letter and title.
_AXIS = re.compile(r"([xy](?:axis)?)(\d*)( domain)?")
_LINKS = (
    "xaxis",
    "yaxis",
    "coloraxis",
    "anchor",
    "matches",
    "overlaying",
    "scaleanchor",
    "xref",
    "yref",
    "axref",
    "ayref",
)
#: plotly has one of each of these settings for a whole figure. Each is for these kinds of trace.
_MODES = {"barmode": ("bar", "histogram"), "barnorm": ("bar",), "boxmode": ("box",), "violinmode": ("violin",)}


@dataclass(frozen=True)
class Part:
    """One figure at its own width, without the legend and the footnotes that `shared` holds."""

    letter: str
    caption: list[str]
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    shared: Shared

    @property
    def panels_height(self) -> float:
        return self.layout["height"] - self.layout["margin"]["t"] - self.layout["margin"]["b"]

    @property
    def is_one_row(self) -> bool:
        """Whether it is one row of panels with axes, and so can be as high as any other such part."""
        axes = [axis for key, axis in self.layout.items() if key.startswith("yaxis")]
        return all(axis.get("visible", True) and axis["domain"][1] - axis["domain"][0] > 0.99 for axis in axes)


def _last_number(layout: dict[str, Any], *prefixes: str) -> int:
    return max((int(re.sub(r"\D", "", key) or 1) for key in layout if key.startswith(prefixes)), default=0)


class Sheet:
    """The lettered figure's traces and layout, to which each part is added at its place. Its margins are zero."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height, self.axes, self.scales = width, height, 0, 0
        self.traces: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {"annotations": [], "shapes": []}

    def _renumbered(self, value: Any) -> Any:
        """A part's name for one of its axes or colour scales, as the whole figure calls it."""
        if found := _AXIS.fullmatch(value):
            number = int(found[2] or 1) + self.axes
            return f"{found[1]}{number if number > 1 else ''}{found[3] or ''}"
        if value.startswith("coloraxis"):
            number = int(value.removeprefix("coloraxis") or 1) + self.scales
            return f"coloraxis{number if number > 1 else ''}"
        return value

    def _linked(self, item: dict[str, Any]) -> dict[str, Any]:
        linked = item | {key: self._renumbered(item[key]) for key in _LINKS if isinstance(item.get(key), str)}
        return linked | ({"marker": self._linked(item["marker"])} if "marker" in item else {})

    def _take_modes(self, part: Part) -> None:
        for mode, kinds in _MODES.items():
            placed = [trace for trace in part.data if trace.get("type") in kinds and "offset" not in trace]
            if placed[1:] and self.layout.setdefault(mode, part.layout.get(mode)) != part.layout.get(mode):
                raise NormscopeError(
                    f"Part {part.letter} has another {mode} than an earlier part, and a figure has one."
                )

    def add(self, part: Part, left: float, top: float, height: float) -> None:
        """Place a part at `left`, with its panels from `top` and stretched to `height`. All are in pixels."""
        layout, margin = part.layout, part.layout["margin"]
        span = layout["width"] - margin["l"] - margin["r"]

        def x(fraction: float) -> float:
            return (left + margin["l"] + fraction * span) / self.width

        def y(fraction: float) -> float:
            inside = min(1, max(0, fraction))  # What lies above or below the panels keeps its distance from them.
            return 1 - (top + (1 - inside) * height + (inside - fraction) * part.panels_height) / self.height

        def placed(item: dict[str, Any]) -> dict[str, Any]:
            moved = self._linked({"xref": "x", "yref": "y"} | item)
            for side, place in (("x", x), ("y", y)):
                if item.get(f"{side}ref") == "paper":
                    moved |= {key: place(item[key]) for key in (side, f"{side}0", f"{side}1") if key in item}
            return moved

        self._take_modes(part)
        self.traces += [self._linked({"xaxis": "x", "yaxis": "y"} | trace) for trace in part.data]
        for kind in ("shapes", "annotations"):
            self.layout[kind] += map(placed, layout.get(kind, ()))
        for key, item in layout.items():
            if key.startswith(("xaxis", "yaxis")):
                domain = [min(1, max(0, (x if key[0] == "x" else y)(end))) for end in item["domain"]]
                self.layout[self._renumbered(key)] = self._linked(item) | {"domain": domain}
                if key[0] == "x" and "plot_bgcolor" in layout:  # One figure has one ground, so each panel gets its own.
                    sides = {f"{side}ref": f"{side}{key[5:]} domain" for side in "xy"}
                    ground = {"type": "rect", "x0": 0, "x1": 1, "y0": 0, "y1": 1, "fillcolor": layout["plot_bgcolor"]}
                    self.layout["shapes"].append(
                        self._linked(sides) | ground | {"layer": "below", "line": {"width": 0}}
                    )
            elif key.startswith("coloraxis"):
                bar = item["colorbar"] | {"x": x(item["colorbar"]["x"]), "y": y(item["colorbar"]["y"])}
                if bar.get("orientation") != "h":
                    bar |= {"xanchor": "left", "yanchor": "middle"}
                self.layout[self._renumbered(key)] = item | {"colorbar": {"xanchor": "center"} | bar}
        self.axes += _last_number(layout, "xaxis", "yaxis")
        self.scales += _last_number(layout, "coloraxis")

    def add_caption(self, part: Part, left: float, top: float) -> None:
        place = {"x": (left + EDGE) / self.width, "y": 1 - top / self.height, "xanchor": "left", "yanchor": "top"}
        self.layout["annotations"].append(note(f"<b>{part.letter}</b>", CAPTION, **place))
        if text := f"{part.shared.symbols} {text_fitting.markup(part.caption)}".strip():
            self.layout["annotations"].append(note(text, CAPTION, xshift=16, align="left", **place))
