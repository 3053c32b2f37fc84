"""Figures as files, at their true size."""

import asyncio
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import kaleido
import numpy as np
import plotly.graph_objects as go
from kaleido.errors import ChromeNotFoundError
from PIL import Image

from interp.errors import NormscopeError
from interp.files import staged
from interp.results.figures.sizes import FigureSize, size_of

_CSS_DPI = 96


def _edges(centres: Sequence[float] | None, count: int) -> np.ndarray:
    at = np.arange(count, dtype=float) if centres is None else np.asarray(centres, float)
    at = np.concatenate([[2 * at[0] - at[1]], at, [2 * at[-1] - at[-2]]]) if count > 1 else at + np.array([-1, 0, 1])
    return (at[:-1] + at[1:]) / 2


def _rectangles(heatmap: dict[str, Any]) -> dict[str, Any]:
    """plotly embeds a heat map as a bitmap, even in a PDF. The same cells as bars stay vector."""
    z = np.array(heatmap["z"], float)
    x, y = _edges(heatmap.get("x"), z.shape[1]), _edges(heatmap.get("y"), z.shape[0])
    row, column = np.nonzero(~np.isnan(z))
    colour = {"color": np.nan_to_num(z[row, column], posinf=1e300, neginf=-1e300).tolist(), "coloraxis": "coloraxis"}
    sides = {"x": (x[:-1] + x[1:])[column] / 2, "width": np.diff(x)[column], "base": y[row], "y": np.diff(y)[row]}
    return {
        "type": "bar",
        **{name: values.tolist() for name, values in sides.items()},
        "marker": colour | {"line": colour | {"width": 0.4}},  # The outline hides the seams between cells.
        "showlegend": False,
        **{name: heatmap[name] for name in ("xaxis", "yaxis") if name in heatmap},
    }


def for_paper(figure: go.Figure, kind: str) -> dict[str, Any]:
    still = figure.to_dict()
    still["layout"].pop("updatemenus", None)  # A menu means nothing on paper.
    if kind != "png":
        still["data"] = [_rectangles(trace) if trace["type"] == "heatmap" else trace for trace in still["data"]]
    return still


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


def write_figures(figures: Mapping[Path, go.Figure], size: str | float) -> None:
    """Write figures that were laid out for `size`, each in the format of its suffix. One browser draws them all."""
    chosen, still = size_of(size), {}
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
