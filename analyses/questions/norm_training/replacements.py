"""The result of the experiment on what can replace a norm."""

import pandas as pd

from analyses.questions.norm_training.presets import REPLACEMENTS
from analyses.questions.norm_training.runs import AXIS_TITLES, Runs, best_settings
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.results.views import Lines, Points

_KINDS = {"layernorm": "A norm", "rmsnorm": "A norm", "dyt": "DyT and its ablations"}
_LABELS = AXIS_TITLES | {"place": "", "layernorm": "LayerNorm"}
_PRESENTATION = Presentation(
    name="norm_training",
    title="What can replace a norm",
    measures="The held-out loss of one small transformer with each norm, or stand-in for one, at its own best learning "
    "rate.",
    reading="A difference counts only if its interval is clear of zero, and holds only for this size and length of "
    "training.",
    metrics=[
        Metric(
            "loss",
            "Test loss at the best learning rate",
            stats="runs",
            top="loss",
            unit="nats",
            range=ranges.NON_NEGATIVE,
        )
    ],
    headline=["loss"],
    labels=_LABELS,
    views=[
        Points(
            name="loss",
            table="losses",
            title="Held-out loss, each at its best learning rate",
            x="place",
            y="loss",
            ticks={"place": "checkpoint"},
            hover=["rate", "seeds"],
            colour="kind",
            diverged="diverged",
        ),
        Lines(
            name="rates",
            title="The search for each learning rate, on the first seed",
            x="rate",
            y="validation",
            panel="checkpoint",
            log=["rate"],
            colour="kind",
            guides=["unigram"],
            diverged="diverged",
        ),
        Lines(
            name="curves",
            title="Training loss at the best learning rate",
            x="step",
            y="training",
            panel="checkpoint",
            colour="kind",
            guides=["layernorm"],
            diverged="diverged",
        ),
    ],
    published="On ImageNet with ViT-B, Zhu et al. find DyT level with LayerNorm, hardtanh and sigmoid a little worse, "
    "and the identity diverging. σReparam is close to DyT, and Fixup and SkipInit are far behind.",
)


def _tuned(runs: Runs, arm: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The first seed's runs, and every seed's run at the rate that those chose."""
    table = runs.table(arm)
    search = table[table["unit"] == runs.experiment.seeds[0]]
    return search, table[table["rate"] == search["rate"][best_settings(search, [], ["rate"])].item()]


def _curve(runs: Runs, arm: str) -> pd.DataFrame:
    return runs.means(runs.curves(_tuned(runs, arm)[1]).drop(columns="failed"), ["step"], "training")


def _part(runs: Runs, arm: str) -> Measurements:
    (search, best), rates, notes = _tuned(runs, arm), runs.experiment.learning_rates, []
    control = _curve(runs, "LayerNorm")["training"] if "LayerNorm" in runs.experiment.arms else float("nan")
    if len(rates) > 1 and (rate := best["rate"].iloc[0]) in (rates[0], rates[-1]):
        notes.append(
            f"Its best learning rate, {rate:g}, is at an end of learning_rates, so a better one may lie beyond."
        )
    tables = {
        "losses": runs.means(best, ["rate"], "loss").assign(place=list(REPLACEMENTS).index(arm)),
        "rates": runs.means(search, ["rate"], "validation").assign(unigram=runs.unigram["validation"]),
        "curves": _curve(runs, arm).assign(layernorm=control),
    }
    kind = _KINDS.get(REPLACEMENTS[arm]["norm"], "No norm")
    tables = {name: rows.assign(kind=kind) for name, rows in tables.items()}
    return runs.part(arm, {"runs": best[["unit", "rate", "loss"]]}, tables, notes)


def result(runs: Runs) -> Result:
    return Result(_PRESENTATION, runs.options, {arm: _part(runs, arm) for arm in runs.experiment.arms})
