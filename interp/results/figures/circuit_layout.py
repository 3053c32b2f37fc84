"""Where a circuit's nodes and edges go. fast-sugiyama ranks and orders them, and this fits the rows to a width."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from fast_sugiyama import from_edges
from scipy.optimize import isotonic_regression

Link = tuple[str, str]
Point = tuple[float, float]  # Pixels from the left, and rows from the bottom.
_LANE, _GAP = 7.0, 5.0  # Pixels: for an edge that passes through a row, and between two boxes.


@dataclass(frozen=True)
class CircuitLayout:
    nodes: dict[str, Point]
    routes: dict[Link, list[Point]]  # A point in each row, from the sender to the receiver.
    crowded: bool  # Whether some row's boxes do not fit side by side.

    @property
    def rows(self) -> int:
        return 1 + round(max((row for _, row in self.nodes.values()), default=0))


def _spread(wanted: np.ndarray, widths: np.ndarray, is_box: np.ndarray, room: float) -> np.ndarray:
    """The centres nearest to `wanted` at which nothing overlaps. Where room is short, edges give way before boxes."""
    if (excess := widths.sum() - room) > 0 and not is_box.all():
        widths = np.where(is_box, widths, max(0, _LANE - excess / (~is_box).sum()))
    widths = widths * min(1, room / widths.sum())
    packed = widths.cumsum() - widths / 2
    return packed + isotonic_regression(wanted - packed).x.clip(0, max(0, room - widths.sum()))


def lay_out(links: Sequence[Link], widths: Mapping[str, float], room: float) -> CircuitLayout:
    """`widths` has each node's box, in pixels, and must include `input` and `logits`."""
    names = sorted(widths)
    # Unseen links tie loose ends to the input and the logits, so that those two are alone in the first and last rows.
    senders, receivers = {sender for sender, _ in links}, {receiver for _, receiver in links}
    unseen = [("input", name) for name in names if name not in {*receivers, "input"}]
    unseen += [(name, "logits") for name in names if name not in {*senders, "logits"}]
    # Numbered here, because the library's order for strings changes from one process to the next.
    numbered = sorted({(names.index(start), names.index(end)) for start, end in [*links, *unseen]})
    ((places, _, _, segments),) = from_edges(numbered, dummy_vertices=True, dummy_size=0.2, vertex_spacing=50)

    rows = defaultdict(list)
    for vertex, (x, y) in places:
        rows[-y].append((x, int(vertex)))
    left, right = (extreme(x for _, (x, _) in places) for extreme in (min, max))
    scale = min(2.2, (room - max(widths.values())) / max(right - left, 1))
    points: dict[int, Point] = {}
    crowded = False
    for row, key in enumerate(sorted(rows)):
        across, vertices = map(np.array, zip(*sorted(rows[key]), strict=True))
        is_box = vertices < len(names)
        own = np.array([widths[names[vertex]] + _GAP if vertex < len(names) else _LANE for vertex in vertices])
        crowded |= own[is_box].sum() + 2 * (~is_box).sum() > room
        centres = _spread(room / 2 + (across - (left + right) / 2) * scale, own, is_box, room)
        points |= {vertex: (x, float(row)) for vertex, x in zip(vertices.tolist(), centres.tolist(), strict=True)}

    steps = [(int(start), int(end)) for start, end in segments or ()]
    onward, routes = dict(steps), {}
    for route in ([start, end] for start, end in steps if start < len(names)):
        while route[-1] >= len(names):
            route.append(onward[route[-1]])
        routes[names[route[0]], names[route[-1]]] = [points[vertex] for vertex in route]
    return CircuitLayout({name: points[number] for number, name in enumerate(names)}, routes, crowded)
