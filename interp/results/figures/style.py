"""One look for every figure."""

import html

import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from interp.results.text.prose import visible

#: Okabe and Ito's colour-blind-safe palette, in an order that keeps neighbours far apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
#: For anything that is not a checkpoint, so that a checkpoint's colour means nothing else.
CATEGORY_COLOURS = ["#5E3C99", "#999933", "#882255", "#8C6D46", "#1B5E5E", "#B2ABD2", "#DDCC77", "#4D2D00"]
DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"]
SYMBOLS = ["circle", "diamond-open", "square", "triangle-up-open", "x", "cross-open"]
SEQUENTIAL, DIVERGING = "YlGnBu", "RdBu_r"
INK, FAINT = "#222222", "#8a8a8a"

_AXIS = {
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "ticklen": 4,
    "gridcolor": "#ececec",
    "zerolinecolor": "#cfcfcf",
    "zerolinewidth": 1,
    "automargin": True,
    "exponentformat": "power",
    "title": {"standoff": 8, "font": {"size": 13}},
}
PLOTLY_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS | {"showgrid": False, "zeroline": False},
        "yaxis": _AXIS,
        "title": {"x": 0.01, "xanchor": "left", "font": {"size": 15}},
        "hovermode": "closest",
    }
)


def literal(text: object) -> str:
    """Text that plotly draws as typed. It would otherwise read tags as markup and $…$ as LaTeX."""
    return html.escape(visible(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def _ramp(name: str, count: int) -> list[str]:
    ramp = sample_colorscale(name, count, high=0.9, colortype="tuple")
    return ["#" + bytes(round(255 * part) for part in colour).hex() for colour in ramp]


def palette(count: int) -> list[str]:
    """Distinct colours for checkpoints. More than `COLOURS` has are usually an ordered series, and get a ramp."""
    return COLOURS[:count] if count <= len(COLOURS) else _ramp("Viridis", count)


def category_palette(count: int) -> list[str]:
    """Distinct colours for anything but checkpoints."""
    return CATEGORY_COLOURS[:count] if count <= len(CATEGORY_COLOURS) else _ramp("Plasma", count)


def translucent(colour: str, alpha: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{alpha})"
