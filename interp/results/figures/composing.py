"""Several views, from one result or more, as one figure with lettered parts and one legend."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Annotated, Any

import plotly.graph_objects as go
from pydantic import Field

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.figures import text_fitting
from interp.results.figures.canvas import EDGE, LegendEntry, Shared, Surround
from interp.results.figures.drawing import draw
from interp.results.figures.grid import note
from interp.results.figures.plotting import chosen_view, colour_order
from interp.results.figures.sizes import FigureSize, size_of
from interp.results.figures.styling import Styling, checked_styling
from interp.results.renaming import renamed
from interp.validation import Count, Positive, checked

_LEAST_WIDTH = 160  # Pixels, for one part.
_CAPTION = 12.5  # The type size of a part's letter and title.
_AXIS = re.compile(r"([xy](?:axis)?)(\d*)( domain)?")
_WIDTHS = Annotated[list[Positive], Field(min_length=1)]
_USAGE = 'Each part is a result, (result, "view"), or (result, "view", {"title": ...}) with any keywords of plot.'


@dataclass(frozen=True)
class _Request:
    result: ResultContents
    view: str | None
    layer: int | None
    styling: Styling


@dataclass(frozen=True)
class _Part:
    """One view, drawn by itself at its own width, without the legend and the footnotes that `shared` holds."""

    letter: str
    caption: list[str]
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    shared: Shared


def _request(part: Any) -> _Request:
    result, *rest = part if isinstance(part, tuple | list) and part else [part]
    keywords = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    if not isinstance(result, ResultContents) or len(rest) > 1:
        raise NormscopeError(f"compose cannot use a {type(result).__name__} in that form. {_USAGE}")
    return _Request(result, next(iter(rest), None), keywords.pop("layer", None), checked_styling(keywords))


def _with_names(requests: list[_Request], names: Mapping[str, str]) -> list[_Request]:
    labels = list(dict.fromkeys(label for request in requests for label in request.result.provenance))
    for label in names:
        check_choice("checkpoint in names", label, labels)
    named = []
    for request in requests:
        own = {label: name for label, name in names.items() if label in request.result.provenance}
        named.append(replace(request, result=renamed(request.result, own | dict(request.styling.get("names", {})))))
    return named


def _drawn(letter: str, request: _Request, size: FigureSize, titled: bool, checkpoints: Sequence[str]) -> _Part:
    (view, table, provenance), shared = chosen_view(request.result, request.view, request.layer), Shared()
    figure = draw(view, table, provenance, size, request.styling, colour_order=checkpoints, shared=shared).to_dict()
    caption = text_fitting.wrap(request.styling.get("title", view.title * titled), size.width - 30, _CAPTION)
    return _Part(letter, caption, figure["data"], figure["layout"], shared)


def _legend(parts: Sequence[_Part], checkpoints: Sequence[str]) -> list[LegendEntry]:
    """Checkpoints come first. Any other entry names the parts that it is for, since a dash can mean two things."""
    looks: dict[str, Mapping[str, Any]] = {}
    others: dict[tuple[str, str], tuple[Mapping[str, Any], list[str]]] = {}
    for part in parts:
        for name, look in part.shared.legend:
            if name in checkpoints:
                looks.setdefault(name, look)
            else:
                others.setdefault((name, repr(look)), (look, []))[1].append(part.letter)
    entries = [(name, looks[name]) for name in checkpoints if name in looks]
    for (name, _), (look, letters) in others.items():
        entries.append((name if len(letters) == len(parts) else f"{name} ({', '.join(letters)})", look))
    return entries


def _footnote(parts: Sequence[_Part]) -> str:
    """Each part's own remark under its letter, and then each sentence about a checkpoint once."""
    own = [f"({part.letter}) {part.shared.footnotes[0]}" for part in parts if part.shared.footnotes[0]]
    return " ".join(dict.fromkeys([*own, *filter(None, (x for part in parts for x in part.shared.footnotes[1:]))]))


class _Page:
    """The lettered figure's traces and layout, to which each part is added at its place. Its margins are zero."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height, self.axes, self.scales = width, height, 0, 0
        self.traces: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {"annotations": [], "shapes": [], "barmode": "overlay"}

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
        keys = ("xaxis", "yaxis", "coloraxis", "anchor", "matches", "xref", "yref")
        return item | {key: self._renumbered(item[key]) for key in keys if key in item}

    def add(self, part: _Part, left: float, top: float) -> None:
        """Place a part with its corner at these pixels."""
        layout, margin = part.layout, part.layout["margin"]
        span, tall = layout["width"] - margin["l"] - margin["r"], layout["height"] - margin["t"] - margin["b"]

        def x(fraction: float) -> float:
            return (left + margin["l"] + fraction * span) / self.width

        def y(fraction: float) -> float:
            return 1 - (top + margin["t"] + (1 - fraction) * tall) / self.height

        self.traces += [self._linked({"xaxis": "x", "yaxis": "y"} | trace) for trace in part.data]
        self.layout["shapes"] += map(self._linked, layout.get("shapes", ()))
        for item in layout.get("annotations", ()):
            place = {"x": x(item["x"]), "y": y(item["y"])} if item["xref"] == "paper" else {}
            self.layout["annotations"].append(self._linked(item) | place)
        for key, item in layout.items():
            if key.startswith(("xaxis", "yaxis")):
                domain = [min(1, max(0, (x if key[0] == "x" else y)(end))) for end in item["domain"]]
                self.layout[self._renumbered(key)] = self._linked(item) | {"domain": domain}
                if key[0] == "x" and "plot_bgcolor" in layout:  # One figure has one ground, so each panel gets its own.
                    sides = {f"{side}ref": f"{side}{key[5:]} domain" for side in "xy"}
                    ground = {
                        "type": "rect",
                        "x0": 0,
                        "x1": 1,
                        "y0": 0,
                        "y1": 1,
                        "layer": "below",
                        "line": {"width": 0},
                    }
                    self.layout["shapes"].append(self._linked(sides) | ground | {"fillcolor": layout["plot_bgcolor"]})
            elif key.startswith("coloraxis"):
                bar = item["colorbar"] | {"x": x(item["colorbar"]["x"]), "y": y(item["colorbar"]["y"])}
                if bar.get("orientation") != "h":
                    bar |= {"xanchor": "left", "yanchor": "middle"}
                self.layout[self._renumbered(key)] = item | {"colorbar": {"xanchor": "center"} | bar}
        self.axes += sum(key.startswith("xaxis") for key in layout)
        self.scales += sum(key.startswith("coloraxis") for key in layout)

    def add_caption(self, part: _Part, left: float, top: float) -> None:
        place = {"x": (left + EDGE) / self.width, "y": 1 - top / self.height, "xanchor": "left", "yanchor": "top"}
        self.layout["annotations"].append(note(f"<b>{part.letter}</b>", _CAPTION, **place))
        if text := text_fitting.markup(part.caption):
            self.layout["annotations"].append(note(text, _CAPTION, xshift=16, align="left", **place))


def compose(
    parts: Sequence[Any],
    *,
    columns: int | None = None,
    widths: Sequence[float] | None = None,
    size: str | float = "screen",
    title: str = "",
    names: Mapping[str, str] | None = None,
    footnote: str | None = None,
) -> go.Figure:
    """Draw several views as one figure, with parts lettered a, b, c and one legend.

    A checkpoint has one colour in every part. A view with a menu of layers shows the middle layer, or its `layer`.

    Args:
        parts: Each is a result, for its main figure; (result, "view"); or (result, "view", {"title": "Sinks"}), with
            any keywords of `Result.plot`.
        columns: Parts in a row. By default two, or one in a narrow figure. A short last row fills the width.
        widths: The columns' relative widths, such as [2, 1].
        size: "screen", "column", "two-columns", "slide", or a paper's width in inches.
        title: A title above the whole figure.
        names: The names to print for checkpoints, such as {"gpt2": "GPT-2"}.
        footnote: Your own footnote in place of the parts', or "" for none.

    Returns:
        A plotly Figure. `interp.export` writes it at its true size.

    Example:
        >>> sinks, loss = analyses.attention_sinks("gpt2", max_docs=4), analyses.confidence("gpt2", max_docs=4)
        >>> figure = interp.compose([(sinks, "heads"), loss], size="two-columns", names={"gpt2": "GPT-2"})
    """
    if not isinstance(parts, Sequence) or not 0 < len(parts) <= len(ascii_lowercase):
        raise NormscopeError(f"compose takes a list of 1 to {len(ascii_lowercase)} parts. {_USAGE}")
    whole, styling = size_of(size), checked_styling({"title": title, "names": names, "footnote": footnote})
    requests = _with_names([_request(part) for part in parts], styling.get("names", {}))
    checkpoints = colour_order([request.result for request in requests])
    shares = None if widths is None else checked("widths", _WIDTHS, widths)
    across = checked("columns", Count | None, columns) or len(shares or ()) or (2 if whole.width >= 500 else 1)
    if shares and len(shares) != across:
        raise NormscopeError(f"widths has {len(shares)} numbers, and there are {across} columns.")

    rows: list[list[_Part]] = []
    lettered = list(zip(ascii_lowercase, requests, strict=False))
    height_each = min(whole.most_inches_high, 100) * 0.9 / -(-len(requests) // across)
    for start in range(0, len(lettered), across):
        asked = lettered[start : start + across]
        own = (shares or [1] * across)[: len(asked)]
        sizes = [FigureSize(whole.inches * share / sum(own), whole.points, height_each) for share in own]
        if min(part.width for part in sizes) < _LEAST_WIDTH:
            raise NormscopeError(
                f"{across} parts in a row are too narrow to read. Choose fewer columns or a wider size."
            )
        rows.append([_drawn(*part, at, whole.titled, checkpoints) for part, at in zip(asked, sizes, strict=True)])
    drawn = [part for row in rows for part in row]
    surround = Surround(whole, title, _legend(drawn, checkpoints), styling.get("footnote", _footnote(drawn)))

    top, places = surround.head, []
    for row in rows:  # The panels of a row start level with each other, whatever stands above them.
        captions = max(text_fitting.height(len(part.caption), _CAPTION) + 4 * bool(part.caption) for part in row) - EDGE
        level, left = top + captions + max(part.layout["margin"]["t"] for part in row), 0.0
        for part in row:
            places.append((part, left, top, level - part.layout["margin"]["t"]))
            left += part.layout["width"]
        top = max(level - part.layout["margin"]["t"] + part.layout["height"] for part in row) + 4
    page = _Page(whole.width, round(top + surround.foot - EDGE))
    for part, left, caption_top, part_top in places:
        page.add(part, left, part_top)
        page.add_caption(part, left, caption_top)
    return surround.figure(page.traces, page.layout, dict.fromkeys("lrtb", 0), round(page.height))
