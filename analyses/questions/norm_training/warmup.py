"""The result of the warm-up experiment."""

import pandas as pd

from analyses.questions.norm_training.runs import AXIS_TITLES, Runs, best_settings
from interp.models.toy.transformer import MLP_MATRICES
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.results.views import Lines, View

_OPTIMIZERS = {"adam": "Adam", "sgd": "SGD"}
_SETTING = ["optimizer", "warmup"]
_LABELS = AXIS_TITLES | {"rung": AXIS_TITLES["rate"], "gradient": "Gradient's Frobenius norm"}


def _warmed(steps: int) -> str:
    return f"{steps} warm-up steps" if steps else "no warm-up"


def _named(table: pd.DataFrame) -> pd.DataFrame:
    optimizer = table["optimizer"].map(_OPTIMIZERS)
    rate = optimizer + ", rate " + table["rate"].map("{:g}".format)
    return table.assign(warmed=table["warmup"].map(_warmed), optimizer_and_rate=rate)


def _presentation(settings: list[tuple[str, int]]) -> Presentation:
    metrics = [
        Metric(
            f"{column}_{optimizer}_{steps}",
            f"{label}: {_OPTIMIZERS[optimizer]}, {_warmed(steps)}",
            stats="runs",
            top=column,
            where={"optimizer": [optimizer], "warmup": [steps], **where},
            scale=scale,
            unit=unit,
            range=ranges.PROPORTION if column == "failed" else ranges.NON_NEGATIVE,
        )
        for column, label, where, scale, unit in (
            ("loss", "Test loss at the best rate", {"best": [True]}, 1, "nats"),
            ("failed", "Runs that stalled or diverged", {}, 100, "%"),
        )
        for optimizer, steps in settings
    ]

    def losses(name: str, optimizer: str) -> View:
        return Lines(
            name=name,
            table="losses",
            title=f"Held-out loss against the learning rate, under {_OPTIMIZERS[optimizer]}",
            x="rung",
            y="loss",
            panel="warmed",
            where={"optimizer": [optimizer]},
            hover=["failed", "seeds"],
            ticks={"rung": "rate"},
            guides=["unigram"],
            diverged="diverged",
        )

    return Presentation(
        name="norm_training",
        title="Warm-up and the norm's place",
        measures="The held-out loss of small pre-LN and post-LN models, trained at each learning rate and warm-up "
        "length.",
        reading="A model needs warm-up if, without it, its loss stays at the dashed line at rates that otherwise work.",
        metrics=metrics,
        headline=[metric.name for metric in metrics if metric.name.startswith("loss_adam")],
        labels=_LABELS,
        views=[
            losses("loss", "adam"),
            losses("loss_sgd", "sgd"),
            Lines(
                name="curves",
                title="Training loss",
                x="step",
                y="training",
                series="warmed",
                panel="optimizer_and_rate",
                diverged="diverged",
            ),
            Lines(
                name="gradients",
                title="Gradients by layer, before and after the longest warm-up",
                x="layer",
                y="gradient",
                series="matrix",
                panel="moment",
                where={"shown": [True]},
                log=["gradient"],
            ),
        ],
        published="In translation, Xiong et al.'s post-LN model reaches BLEU 8 without warm-up and 34 with it, and "
        "their pre-LN model reaches 34 without. After warm-up, post-LN's gradients are very small.",
    )


def _unbracketed(table: pd.DataFrame) -> list[str]:
    return [
        f"Under {_OPTIMIZERS[str(optimizer)]}, a best rate is at an end of those tried, so a better one may lie beyond."
        for optimizer, runs in table.groupby("optimizer")
        if (rates := runs["rate"]).nunique() > 1 and rates[runs["best"]].isin([rates.min(), rates.max()]).any()
    ]


def _part(runs: Runs, arm: str) -> Measurements:
    table, by, longest = runs.table(arm), [*_SETTING, "rate"], runs.experiment.warmups[-1]
    table["best"] = best_settings(table, _SETTING, ["rate"])
    losses = runs.means(table, [*by, "best"], "loss").assign(unigram=runs.unigram["test"])
    losses["rung"] = losses.groupby("optimizer")["rate"].rank(method="dense").astype(int)

    measured = runs.measured(table, "gradient").merge(table[["run", "unit", "best", *by]])
    measured["layer"] = measured["name"].str.split("/").str[0].astype(int)
    measured["matrix"] = measured["name"].str.split("/").str[1].map(MLP_MATRICES)
    gradients = runs.means(measured, [*by, "best", "step", "matrix", "layer"], "gradient")
    gradients["moment"] = [f"After {step} steps" if step else "At initialisation" for step in gradients["step"]]
    warmed = (gradients["optimizer"] == "adam") & (gradients["warmup"] == longest) & gradients["best"]
    gradients["shown"] = warmed & gradients["step"].isin([0, longest])
    curves = runs.means(runs.curves(table).drop(columns="failed"), [*by, "step"], "training")
    tables = {"losses": _named(losses), "curves": _named(curves), "gradients": gradients}
    return runs.part(arm, {"runs": table[["unit", *by, "best", "loss", "failed"]]}, tables, _unbracketed(table))


def result(runs: Runs) -> Result:
    settings = list(dict.fromkeys((trial.optimizer, trial.warmup) for _, trial, _ in runs.found))
    return Result(_presentation(settings), runs.options, {arm: _part(runs, arm) for arm in runs.experiment.arms})
