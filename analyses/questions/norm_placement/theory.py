"""Untrained models of both placements, over seeds and depths, beside what the paper predicts."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from interp.data.texts import SAMPLE, load_texts
from interp.data.training_text import BYTES, TrainingText
from interp.errors import NormscopeError
from interp.loading.checkpoints import pick_device
from interp.measures.initialisation import block_records, untrained
from interp.models.toy.transformer import MLP_MATRICES
from interp.progress import progress_bar
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.intervals import ratio
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.results.views import Lines, Scatter, View
from interp.runner import Options
from interp.runner.seeds import SeededExperiment

_PLACEMENTS = {"pre-LN": "pre", "post-LN": "post"}
_SLOPES = {"pre": -0.5, "post": 0.0}
_LABELS = {
    "blocks": "Blocks completed",
    "squared_norm": "‖x‖² ÷ d",
    "lower": "Lemma 2: lower bound, or exact for post-LN",
    "upper": "Lemma 2: upper bound",
    "jacobian": "Spectral norm of the Jacobian",
    "predicted": "Lemma 3: √d ÷ ‖x‖",
    "depth": "Depth L",
    "gradient": "Gradient's Frobenius norm",
    "theory": "Theorem 1's slope: 0 or −½",
}


def _size(name: str) -> Metric:
    return ratio(name, range=ranges.NON_NEGATIVE)


def _presentation(depths: list[int]) -> Presentation:
    deepest = {"depth": depths[-1:]}
    last = deepest | {"blocks": depths[-1:]}

    def view(name: str, table: str, title: str, x: str, y: str, **more: object) -> View:
        return Lines(name=name, table=table, title=title, x=x, y=y, **more)  # type: ignore[arg-type]

    return Presentation(
        name="norm_placement",
        title="Where the norm sits",
        measures="Hidden norms, Jacobians and gradients of untrained models, with the norm before a branch or after "
        "its sum.",
        reading="Pre-LN's stream grows with depth, so its last norm shrinks every gradient. Post-LN's last layers keep "
        "large gradients at any depth, which is why it needs warm-up.",
        metrics=[
            Metric("gradient_slope", "Log-log slope of the last gradient against depth", stats="slopes", top="slope"),
            Metric(
                "last_gradient",
                "Last layer's gradient",
                stats="layers",
                top="mlp_out",
                where=last,
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "last_to_first",
                "Last layer's gradient ÷ the first's",
                stats="slopes",
                top="last",
                bottom="first",
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "last_squared_norm",
                "‖x‖² ÷ d after the last block",
                stats="layers",
                top="squared_norm",
                where=last,
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "mean_squared_norm",
                "‖x‖² ÷ d over all blocks",
                stats="layers",
                top="squared_norm",
                where=deepest,
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "jacobian_ratio",
                "Jacobian's norm ÷ (√d ÷ ‖x‖)",
                stats="jacobians",
                top="jacobian",
                bottom="predicted",
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "relu_squared_norm",
                "‖ReLU output‖² ÷ its width",
                stats="layers",
                top="relu",
                where=deepest,
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "above_mean",
                "Share of tokens over 1.1 times the mean ‖x‖²",
                stats="layers",
                top="above",
                where=last,
                range=ranges.ZERO_TO_ONE,
            ),
        ],
        headline=["gradient_slope", "last_to_first"],
        labels=_LABELS,
        views=[
            view(
                "depths",
                "depths",
                "The last layer's gradient against depth",
                "depth",
                "gradient",
                log=["depth", "gradient"],
                ticks={"depth": "depth"},
                guides=["theory"],
            ),
            view(
                "hidden_norms",
                "layers",
                "The stream's squared norm after each MLP",
                "blocks",
                "squared_norm",
                where=deepest,
                log=["squared_norm"],
                guides=["lower", "upper"],
            ),
            Scatter(
                name="jacobians",
                title="The Jacobian of the norm after each MLP",
                x="blocks",
                y="jacobian",
                guides=["predicted"],
            ),
            view(
                "gradients",
                "gradients",
                "Gradients by layer",
                "layer",
                "gradient",
                where=deepest,
                panel="matrix",
                log=["gradient"],
            ),
        ],
        published="Xiong et al. find the last gradient level for post-LN and falling for pre-LN, in translation models "
        "of 6+6 to 14+14 layers. By layer, post-LN's gradients rise and pre-LN's are about flat.",
    )


def _part(label: str, layers: pd.DataFrame, seeded: SeededExperiment, options: dict[str, object]) -> Measurements:
    jacobians = layers.dropna(subset="jacobian")[["unit", "blocks", "jacobian", "predicted"]]
    layers = layers.drop(columns=["jacobian", "predicted"])
    last, deepest = layers[layers["blocks"] == layers["depth"]], layers[layers["depth"] == layers["depth"].max()]
    slopes = deepest.groupby("unit")["mlp_out"].agg(["first", "last"])
    slopes["slope"] = [
        np.polyfit(np.log(rows["depth"]), np.log(rows["mlp_out"]), 1)[0] for _, rows in last.groupby("unit")
    ]
    sample = seeded.sample({"layers": layers, "last": last, "jacobians": jacobians, "slopes": slopes.reset_index()})

    by, placement = ["depth", "blocks"], _PLACEMENTS[label]
    hidden = sample.table("layers", by, squared_norm=_size("squared_norm"))
    band = {"lower": 1 + hidden["blocks"] / 2, "upper": 1 + 3 * hidden["blocks"] / 2}
    depths = sample.table("last", ["depth"], gradient=_size("mlp_out"))
    shape = depths["depth"] ** _SLOPES[placement]  # The theorem gives no constant, so the line is put through the data.
    gradients = pd.concat(
        [
            sample.table("layers", by, gradient=_size(matrix)).assign(matrix=name)
            for matrix, name in MLP_MATRICES.items()
        ]
    )
    tables = {
        "depths": depths.assign(theory=shape * np.exp(np.log(depths["gradient"] / shape).mean())),
        "layers": hidden.assign(**band if placement == "pre" else {"lower": 1.5, "upper": np.nan}),
        "jacobians": sample.table("jacobians", ["blocks"], jacobian=_size("jacobian"), predicted=_size("predicted")),
        "gradients": gradients.assign(layer=gradients.pop("blocks") - 1).reset_index(drop=True),
    }
    notes = [] if options["init"] == "paper" else ["The predictions assume init='paper', so they need not hold."]
    if options["init"] == "gpt2":
        notes.append("GPT-2's initialisation shrinks each branch as depth grows, which cancels Theorem 1's slope.")
    return seeded.part(label, (placement, options), "live", sample, tables, notes)


class PlacementOptions(Options):
    init: Any
    width: int | None
    depths: list[int] | None
    seeds: int | None


def at_initialisation(given: PlacementOptions) -> Result:
    if unused := [name for name in ("pack", "bos", "dtype", "tokenizer") if getattr(given, name)]:
        raise NormscopeError(f"{unused[0]}= applies to checkpoints, and none was given.")
    init, width, depths = given.init or "paper", given.width or 256, given.depths or [6, 10, 14, 20, 32]
    numbers = list(range(given.seed, given.seed + (given.seeds or 10)))
    if len(depths) < 2:
        raise NormscopeError(f"A slope against depth needs two depths at least, not only {depths[0]}.")
    documents = load_texts(SAMPLE if given.texts is None else given.texts, limit=given.max_docs)
    streams = TrainingText.of(list(documents.values()), BYTES, given.max_tokens or 32)
    device, rows = pick_device(given.device), given.batch_size or 8

    found: dict[str, list[dict[str, float]]] = {label: [] for label in _PLACEMENTS}
    for seed, depth, label in progress_bar(None, list(product(numbers, depths, found)), unit=" models"):
        model = untrained(init, seed, width=width, depth=depth, context=streams.context, placement=_PLACEMENTS[label])
        records = block_records(model.to(device), streams.batch(rows, seed, 0).to(device), depth == depths[-1])
        found[label] += [{"unit": seed, "depth": depth, "blocks": n, **record} for n, record in enumerate(records, 1)]

    options = {"init": init, "width": width, "depths": depths, "seeds": len(numbers), "seed": given.seed}
    options |= {"max_tokens": streams.context, "batch_size": rows}
    seeded = SeededExperiment(numbers, streams.digest, rows * streams.context, device)
    parts = {label: _part(label, pd.DataFrame(records), seeded, options) for label, records in found.items()}
    return Result(_presentation(depths), options, parts)
