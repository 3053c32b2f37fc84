"""plotly embeds a heat map as a bitmap, even in a PDF. The same cells drawn as bars stay vector."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

_COLOUR_SETTINGS = {name: name for name in ("colorscale", "autocolorscale", "reversescale")}
_COLOUR_SETTINGS |= {"zmin": "cmin", "zmax": "cmax", "zmid": "cmid"}


def _edges(trace: go.Heatmap, letter: str, count: int, axis: dict[str, Any]) -> np.ndarray:
    """The cells' edges along one axis. Categories become numbered places, and `axis` is given their labels."""
    given, step = trace[letter], trace[f"d{letter}"] or 1
    if given is None:
        given = (trace[f"{letter}0"] or 0) + step * np.arange(count)
    elif np.asarray(given).dtype.kind not in "iuf" or axis.get("type") == "category":
        axis |= {"type": "linear", "tickvals": list(range(count)), "ticktext": [*map(str, given)], "zeroline": False}
        given = np.arange(count)
    at = np.asarray(given, float)
    if len(at) == count + 1:
        return at
    at = np.concatenate([[2 * at[0] - at[1]], at, [2 * at[-1] - at[-2]]]) if count > 1 else at + np.array([-1, 0, 1])
    return (at[:-1] + at[1:]) / 2


def as_bars(trace: go.Heatmap, layout: dict[str, Any]) -> dict[str, Any] | None:
    """The bars for a heat map, or None if it is no plain grid. `layout` gains the axes' ranges that the map had."""
    z = np.array(trace.z, float)
    if z.ndim != 2 or trace.zsmooth:
        return None
    z, edges = z.T if trace.transpose else z, []
    for letter, count in (("x", z.shape[1]), ("y", z.shape[0])):
        axis = layout.setdefault(f"{letter}axis{(trace[f'{letter}axis'] or letter)[1:]}", {})
        edges.append(_edges(trace, letter, count, axis))
        if "range" not in axis:
            ends = sorted([float(edges[-1][0]), float(edges[-1][-1])], reverse=axis.get("autorange") == "reversed")
            axis |= {"range": np.log10(ends).tolist() if axis.get("type") == "log" else ends, "autorange": False}
    (x, y), (row, column), own = edges, np.nonzero(~np.isnan(z)), trace.to_plotly_json()

    colour: dict[str, Any] = {"color": np.nan_to_num(z[row, column], posinf=1e300, neginf=-1e300).tolist()}
    colour |= {"coloraxis": trace.coloraxis} if trace.coloraxis else {}
    colour |= {ours: own[theirs] for theirs, ours in _COLOUR_SETTINGS.items() if theirs in own}
    bar = {} if trace.coloraxis else {"showscale": trace.showscale is not False, "colorbar": own.get("colorbar", {})}
    sides = {
        "x": (x[:-1] + x[1:])[column] / 2,
        "width": np.abs(np.diff(x))[column],
        "base": y[row],
        "y": np.diff(y)[row],
    }
    bars = {
        "type": "bar",
        **{name: values.tolist() for name, values in sides.items()},
        "marker": colour | bar | {"line": colour | {"width": 0.4}},  # The outline hides the seams between cells.
        "showlegend": False,
        **{name: own[name] for name in ("xaxis", "yaxis", "opacity", "visible", "textfont") if name in own},
    }
    if trace.texttemplate:
        bars |= {"texttemplate": trace.texttemplate.replace("%{z", "%{marker.color"), "textposition": "inside"}
        bars |= {"insidetextanchor": "middle", "textangle": 0}
        bars |= {} if trace.text is None else {"text": np.asarray(trace.text)[row, column].tolist()}
    return bars
