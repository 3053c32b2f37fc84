"""Several views, circuits and other figures as one figure, with lettered parts and one legend."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Annotated, Any, Protocol, runtime_checkable

import pandas as pd
import plotly.graph_objects as go
from pydantic import Field

from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents
from interp.results.figures import text_fitting
from interp.results.figures.canvas import EDGE, Canvas, LegendEntry, Shared, Surround
from interp.results.figures.circuit_diagram import circuit_figure
from interp.results.figures.own_figures import adopted
from interp.results.figures.pasting import CAPTION, Part, Sheet
from interp.results.figures.plotting import colour_order, drawn
from interp.results.figures.sizes import FigureSize, size_of
from interp.results.figures.styling import Styling, checked_styling
from interp.results.renaming import for_printing, renamed
from interp.validation import Count, Positive, checked

_LEAST_WIDTH = 160  # Pixels, for one part.
_WIDTHS = Annotated[list[Positive], Field(min_length=1)]
_USAGE = (
    'Each part is a result, a Circuit or a plotly Figure; (result, "view"); or any of these with a dict of keywords, '
    'as in (result, "view", {"title": ...}).'
)


@runtime_checkable
class _Drawable(Protocol):
    """A `Circuit`, which results do not import."""

    @property
    def _quantity(self) -> str: ...

    def _table(self) -> pd.DataFrame: ...


@dataclass(frozen=True)
class _Request:
    content: ResultContents | _Drawable | go.Figure
    view: str | None
    layer: int | None
    styling: Styling


def _request(part: Any) -> _Request:
    content, *rest = part if isinstance(part, tuple | list) and part else [part]
    keywords = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    is_result = isinstance(content, ResultContents)
    if not (is_result or isinstance(content, go.Figure | _Drawable)) or len(rest) > is_result:
        raise NormscopeError(f"compose cannot use a {type(content).__name__} in that form. {_USAGE}")
    if not is_result and (others := sorted(set(keywords) - {"title", "footnote"})):
        raise NormscopeError(f"A {type(content).__name__} takes only title and footnote, so leave out {others[0]}.")
    return _Request(content, next(iter(rest), None), keywords.pop("layer", None), checked_styling(keywords))


def _for_printing(requests: Sequence[_Request], names: Mapping[str, str]) -> tuple[list[_Request], list[str]]:
    """The requests with their results renamed and narrowed, and all the checkpoints in the order of their colours."""
    labels = [label for x in requests if isinstance(x.content, ResultContents) for label in x.content.provenance]
    for label in names:
        check_choice("checkpoint in names", label, list(dict.fromkeys(labels)))
    ready, whole = [], []
    for request in requests:
        if isinstance(result := request.content, ResultContents):
            own = {label: name for label, name in names.items() if label in result.provenance}
            own |= request.styling.get("names", {})
            whole.append(renamed(result, own))
            request = replace(request, content=for_printing(result, own, request.styling.get("checkpoints")))
        elif isinstance(request.content, go.Figure):
            figure = go.Figure(request.content).for_each_trace(lambda x: x.update(name=names.get(x.name, x.name)))
            request = replace(request, content=figure)
        ready.append(request)
    return ready, colour_order(whole)


def _drawn(letter: str, request: _Request, size: FigureSize, titled: bool, checkpoints: Sequence[str]) -> Part:
    content, styling, shared = request.content, request.styling, Shared()
    if isinstance(content, go.Figure):
        title, data, layout = adopted(content, size, checkpoints, shared)
        shared.remarks = [styling["footnote"]] if "footnote" in styling else shared.remarks
    else:
        if isinstance(content, ResultContents):
            view, figure = drawn(content, request.view, size, request.layer, styling, checkpoints, shared)
            title = view.title * titled
        else:
            canvas = Canvas("", size=size, styling=styling, shared=shared)
            title, figure = "Circuit" * titled, circuit_figure({"": content._table()}, canvas, content._quantity)
        data, layout = [trace.to_plotly_json() for trace in figure.data], figure.layout.to_plotly_json()
    caption = text_fitting.wrap(styling.get("title", title), size.width - 30 - 14 * len(shared.symbols), CAPTION)
    return Part(letter, caption, data, layout, shared)


def _legend(parts: Sequence[Part], checkpoints: Sequence[str]) -> list[LegendEntry]:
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


def _footnote(parts: Sequence[Part]) -> str:
    """Each remark once, under the letters of the parts that it is for, and then each sentence about a checkpoint."""
    letters = defaultdict(list)
    for part in parts:
        for remark in filter(None, part.shared.remarks):
            letters[remark].append(part.letter)
    remarks = [f"({', '.join(own)}) {remark}" for remark, own in letters.items()]
    return " ".join(dict.fromkeys([*remarks, *(note for part in parts for note in part.shared.checkpoint_notes)]))


def _heights(rows: Sequence[Sequence[Part]]) -> list[float]:
    """The height of each row's panels: its tallest part's. Rows that hold only plain parts are all equally high."""
    own = [max(part.panels_height for part in row) for row in rows]
    plain = [all(part.is_one_row for part in row) for row in rows]
    common = max((height for height, is_plain in zip(own, plain, strict=True) if is_plain), default=0)
    return [common if is_plain else height for height, is_plain in zip(own, plain, strict=True)]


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
    """Draw several views, circuits and figures of your own as one figure, with parts lettered a, b, c and one legend.

    A checkpoint has one colour in every part. A view with a menu of layers shows the middle layer, or its `layer`.

    Args:
        parts: Each is a result, for its main figure; (result, "view"); or (result, "view", {"title": "Sinks"}), with
            any keywords of `Result.plot`. A `Circuit` or a plotly Figure is a part too, and takes a `title` and a
            `footnote`. A Figure gets normscope's type and, in place of plotly's default colours, its colours.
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
    requests, checkpoints = _for_printing([_request(part) for part in parts], styling.get("names", {}))
    shares = None if widths is None else checked("widths", _WIDTHS, widths)
    across = checked("columns", Count | None, columns) or len(shares or ()) or (2 if whole.width >= 500 else 1)
    if shares and len(shares) != across:
        raise NormscopeError(f"widths has {len(shares)} numbers, and there are {across} columns.")

    rows: list[list[Part]] = []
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
    every = [part for row in rows for part in row]
    surround = Surround(whole, title, _legend(every, checkpoints), styling.get("footnote", _footnote(every)))

    top, places = surround.head, []
    for row, height in zip(rows, _heights(rows), strict=True):
        # The panels of a row start and end level with each other, whatever stands above and below them.
        captions = max(text_fitting.height(len(part.caption), CAPTION) + 4 * bool(part.caption) for part in row) - EDGE
        level, left = top + captions + max(part.layout["margin"]["t"] for part in row), 0.0
        for part in row:
            places.append((part, left, top, level, height))
            left += part.layout["width"]
        top = level + height + max(part.layout["margin"]["b"] for part in row) + 4
    sheet = Sheet(whole.width, round(top + surround.foot - EDGE))
    for part, left, caption_top, level, height in places:
        sheet.add(part, left, level, height)
        sheet.add_caption(part, left, caption_top)
    return surround.figure(sheet.traces, sheet.layout, dict.fromkeys("lrtb", 0), round(sheet.height))
