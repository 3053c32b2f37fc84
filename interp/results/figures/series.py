"""Any metric of a summary across an ordered series of checkpoints, such as the steps of one training run."""

import re
from collections.abc import Sequence

import pandas as pd

from interp.errors import check_choice
from interp.results.figures import text_fitting
from interp.results.figures.axes import SMALL
from interp.results.presentation import Presentation
from interp.results.views import Lines, View

NAME = "series"
_STEP = re.compile(r"(?<![a-z])(step|checkpoint|ckpt|epoch|iter)[-_ =]?(\d+)(?![\da-z]|[.,]\d)|^()(\d+)$", re.I)
_WIDE = 30  # Steps whose largest is this many times their smallest get a logarithmic axis.
_MOST_PANELS = 6


def _steps(labels: Sequence[str]) -> pd.DataFrame | None:
    """Each label's training step, and the rest of the label, which names its run. None unless all have a step."""
    rows = []
    for label in labels:
        if not (matches := list(_STEP.finditer(label))):
            return None
        found = matches[-1]
        run = label[: found.start()].rstrip("@/-_ ") + label[found.end() :]
        rows.append((label, int(found[2] or found[4]), run, "Epoch" if "epoch" in found[0].lower() else "Step"))
    steps = pd.DataFrame(rows, columns=["checkpoint", "step", "run", "counts"])
    if steps["run"].is_unique:  # As in step1000-tokens4B, where the rest changes with the step.
        steps["run"] = ""
    return None if steps.duplicated(["run", "step"]).any() or steps["counts"].nunique() > 1 else steps


def is_series(labels: Sequence[str]) -> bool:
    return len(labels) > 2 and _steps(labels) is not None


def _places(labels: Sequence[str]) -> tuple[pd.DataFrame, str, bool]:
    """Where each checkpoint goes, the axis's title, and whether it is logarithmic."""
    if (steps := _steps(labels)) is None:
        ticks = text_fitting.abridged(labels, 56, SMALL)  # Two such lines make one tick.
        order = {"checkpoint": labels, "step": range(len(labels)), "run": "", "tick": [*map(ticks.get, labels)]}
        return pd.DataFrame(order), "Checkpoint, in the order given", False
    step, title = steps["step"], steps["counts"][0]
    wide = bool(step.max() > _WIDE * step[step > 0].min())
    if wide and step.min() == 0:  # A logarithmic axis has no place for the untrained model.
        spaced = steps.assign(tick=step.map("{:,}".format), step=step.rank(method="dense").astype(int))
        return spaced, f"{title} (not to scale)", False
    return steps, title, wide


def view(
    name: str, presentation: Presentation, summary: pd.DataFrame, labels: Sequence[str]
) -> tuple[View, pd.DataFrame]:
    """`series` draws the headline metrics, and `series:loss,ece` those that it names."""
    present = list(summary["metric"].unique())
    wanted = [metric.strip() for metric in name.partition(":")[2].split(",") if metric.strip()]
    for metric in wanted:
        check_choice("metric", metric, present)
    wanted = wanted or ([metric for metric in presentation.headline if metric in present] or present)[:_MOST_PANELS]
    table, title, log = _places(labels)
    titles = {metric.name: metric.title for metric in presentation.metrics}
    columns = {f"metric {metric}": metric for metric in wanted}
    for column, metric in columns.items():
        rows = summary[summary["metric"] == metric].set_index("checkpoint")[["value", "low", "high"]]
        table = table.join(rows.set_axis([column, f"{column}_low", f"{column}_high"], axis=1), on="checkpoint")
    return Lines(
        name=name,
        table=NAME,
        title=f"{presentation.title} across checkpoints",
        x="step",
        y=list(columns),
        labels={"step": title} | {column: titles.get(metric, metric) for column, metric in columns.items()},
        ticks={"step": "tick"} if "tick" in table else {},
        hover=["checkpoint"],
        log=["step"] * log,
        metrics=wanted,
        colour="run",
    ), table
