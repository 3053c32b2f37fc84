"""Where a circuit's nodes and edges go. Rows follow the model's layers, and each is ordered to keep edges short."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from scipy.optimize import isotonic_regression

Link = tuple[str, str]
Point = tuple[float, float]  # Pixels from the left, and rows from the bottom.
_LANE, _GAP = 6.0, 8.0  # Pixels: for an edge that passes through a row, and between two boxes.
_SWEEPS = 12


@dataclass(frozen=True)
class CircuitLayout:
    nodes: dict[str, Point]
    routes: dict[Link, list[Point]]  # A point in each row, from the sender to the receiver.

    @property
    def rows(self) -> int:
        return 1 + round(max((row for _, row in self.nodes.values()), default=0))


def layer_of(name: str) -> float:
    """The input is below every layer, and the logits are above."""
    found = re.match(r"[am](\d+)", name)
    return int(found[1]) if found else -math.inf if name == "input" else math.inf


def _rows(widths: Mapping[str, float], room: float) -> list[list[str]]:
    """A layer has a row of heads and above it one for its MLP. Heads that do not fit side by side take more rows."""

    def stage(name: str) -> tuple[float, bool]:
        return layer_of(name), name.startswith("m")

    rows = []
    for _, group in groupby(sorted(widths, key=lambda name: (stage(name), len(name), name)), stage):
        names = list(group)
        fitting = max(1, int(room // (max(map(widths.__getitem__, names)) + _GAP)))
        rows += [list(map(str, part)) for part in np.array_split(names, math.ceil(len(names) / fitting))]
    return rows


def _spread(wanted: np.ndarray, widths: np.ndarray, is_box: np.ndarray, room: float) -> np.ndarray:
    """The centres nearest to `wanted` at which nothing overlaps. Where room is short, only edges give way."""
    if (excess := widths.sum() - room) > 0 and not is_box.all():
        widths = np.where(is_box, widths, max(0, _LANE - excess / (~is_box).sum()))
    packed = widths.cumsum() - widths / 2
    return packed + isotonic_regression(wanted - packed).x.clip(0, max(0, room - widths.sum()))


def lay_out(links: Sequence[Link], widths: Mapping[str, float], room: float) -> CircuitLayout:
    """`widths` has each node's box, in pixels. An edge has a lane in every row that it passes."""
    boxes = _rows(widths, room)
    row_of = {name: row for row, names in enumerate(boxes) for name in names}
    rows: list[list[Hashable]] = [list(names) for names in boxes]
    paths: dict[Link, list[Hashable]] = {}
    neighbours = defaultdict(list)
    for link in dict.fromkeys(links):
        lanes = [(link, row) for row in range(row_of[link[0]] + 1, row_of[link[1]])]
        paths[link] = [link[0], *lanes, link[1]]
        for lane in lanes:
            rows[lane[1]].append(lane)
        for below, above in pairwise(paths[link]):
            neighbours[above].append((-1, below))
            neighbours[below].append((1, above))

    # Each sweep moves a row's boxes and lanes towards their neighbours in the row before: the barycentre method.
    # The last sweeps look both ways, which straightens the lanes.
    x = {vertex: room * (index + 0.5) / len(row) for row in rows for index, vertex in enumerate(row)}
    for sweep in range(2 * _SWEEPS):
        side = 1 if sweep % 2 else -1
        for row in rows[::-side]:
            wanted = {}
            for vertex in row:
                near = [x[other] for where, other in neighbours[vertex] if where == side or sweep >= _SWEEPS]
                wanted[vertex] = sum(near) / len(near) if near else x[vertex]
            row.sort(key=wanted.__getitem__)
            is_box = np.array([isinstance(vertex, str) for vertex in row])
            own = np.array([widths[vertex] + _GAP if isinstance(vertex, str) else _LANE for vertex in row])
            x |= zip(
                row, _spread(np.array([wanted[vertex] for vertex in row]), own, is_box, room).tolist(), strict=True
            )

    # Centred, and stretched to the width. That only moves boxes further apart.
    left, right, edge = min(x.values()), max(x.values()), max(widths.values()) + _GAP
    scale = min(2.0, max(1.0, (room - edge) / max(right - left, 1)))
    middle = (left + right) / 2 if right - left <= room - edge else room / 2
    points = {v: (room / 2 + (x[v] - middle) * scale, float(index)) for index, row in enumerate(rows) for v in row}
    routes = {link: [points[vertex] for vertex in path] for link, path in paths.items()}
    return CircuitLayout({name: points[name] for name in widths}, routes)
