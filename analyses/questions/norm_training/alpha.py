"""The result of the experiment on DyT's α."""

import numpy as np
import pandas as pd

from analyses.questions.norm_training.runs import AXIS_TITLES, Runs, best_settings
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.results.views import Lines, Points, Scatter

_START = ["initial", "at_attention"]
_LABELS = AXIS_TITLES | {
    "initial": "Initial α",
    "alpha": "α",
    "inverse_std": "1 ÷ std of the input",
    "depth": "Share of the layers completed",
    "place": "Initial α at attention / elsewhere",
}
_BEST = {"best": [True]}
_PRESENTATION = Presentation(
    name="norm_training",
    title="DyT's α",
    measures="How DyT's α moves in training beside 1/std of its input, and what its initial value does to the loss.",
    reading="If α stands in for a norm's 1/σ, the two correlations are near 1. Paths and final values are for each "
    "size's best initial α.",
    metrics=[
        Metric(
            "loss",
            "Test loss at the best initial α",
            stats="runs",
            top="loss",
            where=_BEST,
            unit="nats",
            range=ranges.NON_NEGATIVE,
        ),
        Metric("best_alpha", "Best initial α", stats="runs", top="initial", where=_BEST, range=ranges.NON_NEGATIVE),
        Metric(
            "path_correlation",
            "Correlation of α with 1/std over steps, mean of sites",
            stats="agreement",
            top="over_steps",
            range=ranges.MINUS_ONE_TO_ONE,
        ),
        Metric(
            "final_correlation",
            "Correlation of final α with 1/std over sites",
            stats="agreement",
            top="over_sites",
            range=ranges.MINUS_ONE_TO_ONE,
        ),
    ],
    headline=["loss", "final_correlation"],
    labels=_LABELS,
    views=[
        Lines(
            name="initial",
            table="losses",
            title="Held-out loss against the initial α",
            x="initial",
            y="loss",
            where={"uniform": [True]},
            log=["initial"],
            hover=["failed", "seeds"],
            guides=["unigram"],
            diverged="diverged",
        ),
        Lines(
            name="paths",
            title="α during training, beside 1/std of its input",
            x="step",
            y="alpha",
            panel="site",
            where={"shown": [True]},
            guides=["inverse_std"],
        ),
        Lines(
            name="final",
            title="α and 1/std at the end, through the model",
            x="depth",
            y=["alpha", "inverse_std"],
            where=_BEST,
            hover=["site"],
        ),
        Scatter(
            name="final_pairs",
            table="final",
            title="Final α against 1/std, one point for each site",
            x="inverse_std",
            y="alpha",
            where=_BEST,
            hover=["site"],
        ),
        Points(
            name="attention",
            table="losses",
            title="A separate initial α at attention",
            x="place",
            y="loss",
            where={"beside_pairs": [True]},
            ticks={"place": "start"},
            diverged="diverged",
        ),
    ],
    published="Zhu et al. find that α follows 1/std in training and across layers. In LLaMA the best initial α falls "
    "from 1.0 at width 1,024 to 0.2 at 8,192, is higher at attention, and does not depend on depth.",
)


def _correlation(rows: pd.DataFrame) -> float:
    """Pearson's correlation, or NaN if α never moved."""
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
    table["best"] = best_settings(table[table["uniform"]], [], _START).reindex(table.index, fill_value=False)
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
