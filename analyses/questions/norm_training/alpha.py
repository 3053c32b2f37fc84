"""The result of the experiment on DyT's α."""

import numpy as np
import pandas as pd

from analyses.questions.norm_training.runs import LABELS, Runs, chosen
from interp.results.comparison import Measurements
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result

_START = ["initial", "at_attention"]
_LABELS = LABELS | {
    "initial": "Initial α",
    "alpha": "α",
    "inverse_std": "1 ÷ std of the input",
    "depth": "Share of the layers completed",
    "place": "Initial α at attention / elsewhere",
}
_BEST = {"best": [True]}
_PRESENTATION = Presentation(
    "norm_training",
    "DyT's α",
    "How DyT's α moves in training beside 1/std of its input, and what its initial value does to the loss.",
    "If α stands in for a norm's 1/σ, the two correlations are near 1. Paths and final values are for each size's "
    "best initial α.",
    metrics=[
        Metric("loss", "Test loss at the best initial α", "runs", "loss", where=_BEST, unit="nats"),
        Metric("best_alpha", "Best initial α", "runs", "initial", where=_BEST),
        Metric("path_correlation", "Correlation of α with 1/std over steps, mean of sites", "agreement", "over_steps"),
        Metric("final_correlation", "Correlation of final α with 1/std over sites", "agreement", "over_sites"),
    ],
    headline=["loss", "final_correlation"],
    views=[
        View(
            "initial", "line", "losses", "Held-out loss against the initial α", "initial", "loss", _LABELS,
            where={"uniform": [True]}, log=["initial"], hover=["failed", "seeds"], guides=["unigram"],
            diverged="diverged",
        ),
        View(
            "paths", "line", "paths", "α during training, beside 1/std of its input", "step", "alpha", _LABELS,
            panel="site", where={"shown": [True]}, guides=["inverse_std"],
        ),
        View(
            "final", "line", "final", "α and 1/std at the end, through the model", "depth", ["alpha", "inverse_std"],
            _LABELS, where=_BEST, hover=["site"],
        ),
        View(
            "final_pairs", "scatter", "final", "Final α against 1/std, one point for each site", "inverse_std", "alpha",
            _LABELS, where=_BEST, hover=["site"],
        ),
        View(
            "attention", "points", "losses", "A separate initial α at attention", "place", "loss", _LABELS,
            where={"beside_pairs": [True]}, ticks={"place": "start"}, diverged="diverged",
        ),
    ],
    published="Zhu et al. find that α follows 1/std in training and across layers. In LLaMA the best initial α falls "
    "from 1.0 at width 1,024 to 0.2 at 8,192, is higher at attention, and does not depend on depth.",
)  # fmt: skip


def _correlation(rows: pd.DataFrame) -> float:
    """Pearson's. It is NaN where α never moved."""
    with np.errstate(all="ignore"):
        return rows["alpha"].corr(rows["inverse_std"]) if len(rows) > 1 else np.nan


def _agreement(paths: pd.DataFrame, steps: int) -> pd.DataFrame:
    rows = [
        (
            unit,
            np.mean([_correlation(site) for _, site in own.groupby("site")]),
            _correlation(own[own["step"] == steps]),
        )
        for unit, own in paths.groupby("unit")
    ]
    return pd.DataFrame(rows, columns=["unit", "over_steps", "over_sites"])


def _part(runs: Runs, arm: str) -> Measurements:
    table, steps = runs.table(arm), runs.experiment.steps
    table["uniform"] = table["initial"] == table["at_attention"]
    table["best"] = chosen(table[table["uniform"]], [], _START).reindex(table.index, fill_value=False)
    losses = runs.means(table, [*_START, "uniform", "best"], "loss").assign(unigram=runs.unigram["test"])
    losses["start"] = [f"{row.at_attention:g} / {row.initial:g}" for row in losses.itertuples()]
    losses = losses.assign(place=range(len(losses)), beside_pairs=not losses["uniform"].all())

    measured = runs.measured(table, "alpha").merge(runs.measured(table, "std")).rename(columns={"name": "site"})
    sites = list(measured["site"].unique())
    measured = measured.assign(inverse_std=1 / measured["std"], depth=measured["site"].map(sites.index))
    measured = measured.merge(table[["run", "unit", "best", *_START]]).assign(
        depth=measured["depth"] / (len(sites) - 1)
    )
    paths = runs.means(measured, [*_START, "best", "depth", "site", "step"], "alpha", "inverse_std")
    few = [sites[round(index)] for index in np.linspace(0, len(sites) - 1, 6)]
    paths["shown"] = paths["best"] & paths["site"].isin(few) & (arm == next(iter(runs.experiment.arms)))
    curves = runs.means(runs.curves(table).drop(columns="failed"), [*_START, "step"], "training")
    final = paths[paths["step"] == steps].drop(columns=["step", "shown"]).reset_index(drop=True)
    stats = {
        "runs": table[["unit", *_START, "best", "loss"]],
        "agreement": _agreement(measured[measured["best"]], steps),
    }
    return runs.part(arm, stats, {"losses": losses, "curves": curves, "paths": paths, "final": final}, [])


def result(runs: Runs) -> Result:
    return Result(_PRESENTATION, runs.options, {arm: _part(runs, arm) for arm in runs.experiment.arms})
