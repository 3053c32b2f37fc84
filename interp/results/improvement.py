"""How much smaller an error is than the baseline's, layer by layer, and its mean and spread over the layers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.results.intervals import Draws, UnitStatistics
from interp.results.presentation import Presentation
from interp.results.views import Lines, View

#: One table by layer, and one over the layers.
Gain = tuple[pd.DataFrame, pd.DataFrame]


def measure(
    presentation: Presentation, ours: UnitStatistics, theirs: UnitStatistics, label: str, baseline: str
) -> list[Gain]:
    """One for each metric and series, in the order of the statistics. Models of different depths have none."""
    gains = []
    for metric in presentation.improvements:
        a, b, keys = ours.draw(metric), theirs.draw(metric), metric.by[:-1]
        if a is None or b is None or a.n != b.n or not a.cells.equals(b.cells):
            continue
        gain = b.minus(a)
        table = gain.table("improvement", "improvement_low", "improvement_high")
        table = table.assign(baseline_error=b.table()["value"], error=a.table()["value"])
        for series in ours[metric.stats][keys].drop_duplicates().to_dict("records"):
            chosen = (table[keys] == pd.Series(series)).all(axis=1).to_numpy() & gain.defined[0]
            if not chosen.any():
                continue
            names = {"checkpoint": label, "baseline": baseline, "averaging": metric.name}
            names["series"] = ", ".join(map(str, series.values())).replace("_to_", " to ")
            values, defined = gain.values[:, chosen], np.min(gain.defined[:, chosen], axis=1, keepdims=True)
            mean = Draws(pd.DataFrame([names | series]), values.mean(1, keepdims=True), defined, gain.n)
            spread = {"sd": values[0].std(ddof=1) if chosen.sum() > 1 else np.nan, "layers": chosen.sum(), "n": gain.n}
            layers = pd.DataFrame(names, index=table.index[chosen]).join(table)
            gains.append((layers, mean.table("mean", "mean_low", "mean_high").assign(**spread)))
    return gains


def tables(gains: Sequence[Gain]) -> dict[str, pd.DataFrame]:
    layers, overall = (pd.concat(parts, ignore_index=True) for parts in zip(*gains, strict=True))
    return {"improvement": layers, "improvement_summary": overall}


def views(presentation: Presentation, baseline: str) -> list[View]:
    first = presentation.improvements[0]
    return [
        Lines(
            name="improvement",
            title=f"Improvement on {baseline}, by layer: above 0 means less error",
            x=first.by[-1],
            y="improvement",
            labels={"improvement": f"Fall in error ({first.unit})"}
            | {metric.name: metric.label for metric in presentation.improvements},
            series="averaging",
            panel="series",
        )
    ]
