"""Figures as files, at their true size."""

import asyncio
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import kaleido
import plotly.graph_objects as go
from kaleido.errors import ChromeNotFoundError
from PIL import Image

from interp.errors import NormscopeError
from interp.files import staged
from interp.results.figures.sizes import NAMED_SIZES, SCREEN, STAMP, FigureSize, size_of
from interp.results.figures.vector_maps import as_bars

_CSS_DPI = 96


def for_paper(figure: go.Figure, kind: str) -> dict[str, Any]:
    """The figure without its menus and, unless the file is a PNG, with vector heat maps."""
    still = figure.to_dict()
    for control in ("updatemenus", "sliders"):
        still["layout"].pop(control, None)
    for index, trace in enumerate(figure.data):
        if kind != "png" and trace.type == "heatmap" and trace.visible is not False:
            still["data"][index] = as_bars(trace, still["layout"]) or still["data"][index]
    return still


def sized(figure: go.Figure, size: str | float | None) -> tuple[go.Figure, FigureSize]:
    """Any plotly Figure with a width and a height in pixels, and the size at which its type is as large as meant."""
    figure, wanted = go.Figure(figure), None if size is None else size_of(size)
    meta = figure.layout.meta
    if stamp := meta.get(STAMP) if isinstance(meta, dict) else None:
        made = next((x for x in NAMED_SIZES.values() if x.stamp[STAMP] == stamp), None) or size_of(stamp["inches"])
        if wanted and wanted.stamp != made.stamp:
            raise NormscopeError(
                f"This figure was laid out {made.inches:.3g} inches wide, and scaling it would change the size of its "
                f"type. Draw it with size={size!r}, make your changes to that, and export it without size."
            )
        wanted, width = made, figure.layout.width or made.width
    else:
        width = wanted.width if wanted else figure.layout.width or SCREEN.width
        wanted, own_width = wanted or SCREEN, figure.layout.width or width
        figure.layout.height = round((figure.layout.height or 0.7 * own_width) * width / own_width)
        if width < 500 and not figure.layout.margin.to_plotly_json():  # plotly's own would take half of the width.
            figure.layout.margin = {"l": 10, "r": 10, "b": 10, "t": 40 if figure.layout.title.text else 10}
    figure.update_layout(width=width, height=figure.layout.height or round(0.7 * width))
    return figure, replace(wanted, inches=wanted.inches * width / wanted.width)


def _with_size(content: bytes, kind: str, inches: Sequence[float], dpi: int) -> bytes:
    """Say how large the picture is, where its format would leave that to the reader."""
    if kind == "svg":
        size = 'width="{:.4f}in" height="{:.4f}in"'.format(*inches).encode()
        return re.sub(rb'width="[\d.]+" height="[\d.]+"', size, content, count=1)
    if kind == "png":
        Image.open(io.BytesIO(content)).save(stamped := io.BytesIO(), "png", dpi=(dpi, dpi))
        return stamped.getvalue()
    return content


def _write(path: Path, content: bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(content)


async def _render(figures: Mapping[Path, go.Figure], size: FigureSize) -> None:
    # MathJax would be fetched from the network. A large map on a busy machine outlasts the default 90 seconds.
    async with kaleido.Kaleido(mathjax=False, timeout=900) as browser:
        for path, figure in figures.items():
            kind, width, height = path.suffix[1:].lower(), figure.layout.width, figure.layout.height
            dpi = _CSS_DPI if kind != "png" else 3 * _CSS_DPI if size.on_screen else 300
            options: Any = {"format": kind, "width": width, "height": height, "scale": dpi * size.inches / width}
            content = await browser.calc_fig(for_paper(figure, kind), opts=options)
            _write(path, _with_size(content, kind, [size.inches, size.inches * height / width], dpi))


def write_figures(figures: Mapping[Path, go.Figure], size: str | float | FigureSize) -> None:
    """Write figures that were laid out for `size`, each in the format of its suffix. One browser draws them all."""
    chosen, still = size if isinstance(size, FigureSize) else size_of(size), {}
    for path, figure in figures.items():
        if path.suffix.lower() == ".html":
            _write(path, figure.to_html(include_plotlyjs=True).encode())
            continue
        still[path] = figure
        if figure.layout.height > chosen.most_height + 1:
            warnings.warn(
                f"{path.name} is {figure.layout.height * chosen.inches / chosen.width:.1f} inches high, where "
                f"{chosen.most_inches_high:g} fit, so that its type stays legible. Choose a wider size, or fewer "
                "checkpoints.",
                stacklevel=3,
            )
    if not still:
        return
    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            thread.submit(asyncio.run, _render(still, chosen)).result()
    except ChromeNotFoundError:
        raise NormscopeError(
            f"Writing {next(iter(still)).suffix[1:].upper()} needs Chrome or Chromium, and none was found. Run "
            "`kaleido_get_chrome`, or install one (`apt install chromium`). Saved results, tables and HTML do not "
            "need it."
        ) from None
