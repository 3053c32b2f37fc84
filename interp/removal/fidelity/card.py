"""A twin's fidelity card and its training curve, as results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp.data.batches import Tokenised, Unit
from interp.data.encoder import Encoder
from interp.models.lens.model import Model
from interp.removal.fidelity import measurements, probes
from interp.removal.training_run import TrainingRun
from interp.results import ranges
from interp.results.comparison import Measurements
from interp.results.groupwise import keeping_nan
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation
from interp.results.result import Result
from interp.results.views import Lines
from interp.training.saving import History

_MOVED, _CONTEXT, _PEAK_ROWS = 20, 8, 16
_ON_SAMPLE: dict[str, list[Any]] = {"probe": ["sample"]}
_LABELS = {
    "position": "Context (tokens)",
    "gap": "Loss gap (nats)",
    "kl": "KL divergence (nats)",
    "agree": "Same top token (%)",
    "step": "Step",
    "loss": "Training loss (nats)",
    "gradient_norm": "Gradient norm",
}
_RANGES = {"gap": ranges.ANY, "kl": ranges.NON_NEGATIVE, "agree": ranges.PROPORTION.times(100)}
_BY_POSITION = [Metric(name, "", stats="tokens", top=name, by=["bin"], range=x) for name, x in _RANGES.items()]


def _presentation(short: int, long: int, subject: str) -> Presentation:
    def at(length: int) -> list[Metric]:
        where: dict[str, Any] = {"where": {"length": [length]}, "unit": "nats"}
        return [
            Metric(
                f"loss_{length}",
                f"Loss on rows of {length:,}",
                stats="tokens",
                top="loss",
                range=ranges.NON_NEGATIVE,
                **where,
            ),
            Metric(
                f"kl_{length}",
                f"KL from the original on rows of {length:,}",
                stats="tokens",
                top="kl",
                range=ranges.NON_NEGATIVE,
                **where,
            ),
        ]

    metrics = [
        *at(short),
        *at(long),
        Metric("entropy", "Entropy", stats="tokens", top="entropy", unit="nats", range=ranges.NON_NEGATIVE),
        Metric(
            "top1_agreement",
            "Same top token as the original",
            stats="tokens",
            top="agree",
            unit="%",
            range=_RANGES["agree"],
        ),
        Metric("ioi_logit_diff", "IOI logit difference", stats="ioi", top="logit_diff"),
        *(
            Metric(
                f"{name}_loss",
                title,
                stats="probes",
                top="loss",
                where={"probe": [name]},
                unit="nats",
                range=ranges.NON_NEGATIVE,
            )
            for name, title in probes.LOSSES.items()
        ),
        Metric(
            "sample_kl",
            "KL on the bundled sample",
            stats="probes",
            top="kl",
            where=_ON_SAMPLE,
            unit="nats",
            range=ranges.NON_NEGATIVE,
        ),
        Metric(
            "greater_than",
            "Greater-than's probability difference",
            stats="years",
            top="difference",
            range=ranges.MINUS_ONE_TO_ONE,
        ),
        Metric(
            "first_token_ratio",
            "First token's peak norm ÷ the others' there",
            stats="peak",
            top="first",
            bottom="rest",
            range=ranges.NON_NEGATIVE,
        ),
    ]
    title = "Distance from the original, by position"
    return Presentation(
        name="fidelity",
        title=f"Fidelity of the {subject}",
        measures=f"How closely the {subject} follows its original, on text that it was not fitted on and on short "
        "prompts.",
        reading="The difference in loss is the gap. Trust a circuit in the twin as far as the heads' effects agree.",
        metrics=metrics,
        labels=_LABELS,
        views=[Lines(name="positions", title=title, x="position", y=["gap", "kl", "agree"], log=["position"])],
        headline=[metric.name for metric in metrics],
        components=[
            Metric(
                "head_effect",
                "A head's effect on IOI",
                stats="heads",
                top="effect",
                by=["layer", "head"],
                unit="logits",
            )
        ],
    )


def _moved(tokens: pd.DataFrame, units: Mapping[int, Unit], encoder: Encoder) -> pd.DataFrame:
    """The predictions that are furthest from the original's."""
    table = tokens.nlargest(_MOVED, "kl")[["unit", "position", "kl", "gap"]].reset_index(drop=True)
    spans = [units[unit].tokens[: at + 2].tolist() for unit, at in zip(table["unit"], table["position"], strict=True)]
    decode = encoder.tokenizer.decode
    return table.assign(context=[decode(x[-_CONTEXT - 1 : -1]) for x in spans], next=[decode(x[-1:]) for x in spans])


def _by_kind(tokens: pd.DataFrame, units: Sequence[Unit]) -> pd.DataFrame:
    """The gap and the KL on each kind of text unlike English prose, from the worst kind down."""
    kinds = {unit.number: row["kind"] for unit, row in zip(units, probes.UNLIKE, strict=True)}
    by_kind = tokens.assign(kind=tokens["unit"].map(kinds)).groupby("kind")[["gap", "kl"]]
    return keeping_nan(by_kind, "mean").sort_values("gap", ascending=False, na_position="first").reset_index()


def _provenance(model: Model, run: TrainingRun, notes: list[str]) -> dict[str, Any]:
    facts = {"name": model.origin.name, "family": model.architecture.name, "norm_state": model.norm_state}
    made = {"token_hash": run.text.digest, "seed": run.seed, "dtype": "float32", "device": str(run.device)}
    return facts | made | {"weights_hash": model.weights_hash, "notes": notes}


def _by_position(tokens: pd.DataFrame, inputs: pd.DataFrame, seed: int) -> pd.DataFrame:
    sample = UnitStatistics.of({"tokens": tokens}, inputs, seed)
    curves = [sample.draw(m).table(m.name, f"{m.name}_low", f"{m.name}_high") for m in _BY_POSITION]  # type: ignore[union-attr]
    return pd.concat([curve.set_index("bin") for curve in curves], axis=1).rename_axis("position").reset_index()


def _probe_means(stats: Mapping[str, pd.DataFrame]) -> dict[str, float]:
    means = keeping_nan(stats["probes"].groupby("probe")[["loss", "kl"]], "mean")
    found = {f"{name}_loss": loss for name, loss in means["loss"].items()} | {"sample_kl": means["kl"]["sample"]}
    found |= {"greater_than": stats["years"]["difference"].mean()} if "years" in stats else {}
    return found | {"first_token_ratio": stats["peak"]["first"].sum() / stats["peak"]["rest"].sum()}


def fidelity_card(models: Mapping[str, Model], run: TrainingRun, prompts: int) -> tuple[Result, dict[str, Any]]:
    """The card of the last of `models`, and its headline figures for the manifest. The first is "original"."""
    original, subject = models["original"], list(models)[-1]
    batches = measurements.rows_of(run.text.held_out, run.text.length, original)
    held_out = [unit for batch in batches for unit in batch]
    rows = probes.probe_rows(original.encoder, len(held_out))
    probed = {unit.number: unit for units in rows.values() for unit in units}
    probe_of = {unit.number: name for name, units in rows.items() for unit in units}
    years, signs = probes.year_prompts(original.encoder, len(held_out) + len(probed))
    pairs = measurements.prompts(original, prompts, len(held_out) + len(probed) + len(years))
    long_rows = len(run.text.held_out) // run.text.length
    notes = [f"The figures for long rows rest on {long_rows} of them."]
    notes += [] if pairs else ["This model cannot read the built-in IOI prompts, so the card has no IOI figures."]
    notes += [] if years else ["This model splits two-digit numbers, so the card has no figure for greater-than."]
    inputs, parts = Tokenised([*held_out, *probed.values(), *years, *pairs]).table(), {}
    sizes = {"inputs": len(inputs), "tokens": int(inputs["tokens"].sum())}
    with run.progress("Measuring", len(batches) + len(rows) + 2 * len(models)) as bar:
        found = measurements.predictions(models, [*batches, *rows.values()], bar.update)
        for label, model in models.items():
            table = found[label].assign(
                gap=found[label]["loss"] - found["original"]["loss"],
                agree=100 * found[label]["agree"],
                bin=2 ** np.log2(found[label]["position"] + 1).astype(int),
            )
            tokens, others = table[table["unit"] < len(held_out)], table[table["unit"] >= len(held_out)]
            others = others[["unit", "position", "loss", "kl", "gap"]].assign(probe=others["unit"].map(probe_of))
            stats = {"tokens": tokens, "probes": others.reset_index(drop=True)}
            stats["peak"] = probes.first_token_peak(model, rows["openings"][:_PEAK_ROWS])
            stats |= {"years": probes.probability_difference(model, years, signs)} if years else {}
            stats |= measurements.head_effects(model, pairs) if pairs else {}
            tables = {}
            if model is not original:
                moved = _moved(others[others["probe"] == "sample"], probed, original.encoder)
                tables = {"positions": _by_position(tokens, inputs, run.seed), "moved_most": moved}
                tables["kinds"] = _by_kind(others, rows["unlike"])
            parts[label] = Measurements(_provenance(model, run, notes) | sizes, inputs, stats, tables)
            bar.update(2)

    theirs, ours = (parts[label].stats for label in ("original", subject))
    before, after = (keeping_nan(stats["tokens"].groupby("length")["loss"], "mean") for stats in (theirs, ours))
    gaps = [{"length": n, "original": before[n], "twin": after[n], "gap": after[n] - before[n]} for n in before.index]
    record: dict[str, Any] = {
        "held_out": gaps,
        "probes": {"original": _probe_means(theirs), "twin": _probe_means(ours)},
    }
    every_row = pd.concat([ours["tokens"], ours["probes"].query("probe != 'facts'")]).groupby("unit")["kl"]
    record["worst_row_kl"] = keeping_nan(every_row, "mean").max(skipna=False)
    record["worst_kind"] = parts[subject].tables["kinds"].iloc[0].to_dict()
    if pairs:
        effects = [stats["heads"].groupby(["layer", "head"])["effect"].mean() for stats in (theirs, ours)]
        means = {"original": theirs["ioi"]["logit_diff"].mean(), "twin": ours["ioi"]["logit_diff"].mean()}
        record["ioi"] = {"pairs": len(pairs), **means, "head_correlation": effects[0].corr(effects[1])}
    return Result(_presentation(min(before.index), max(before.index), subject), {"seed": run.seed}, parts), record


def training_curve(histories: Mapping[str, History], models: Mapping[str, Model], run: TrainingRun) -> Result:
    presentation = Presentation(
        name="training",
        title="Training of the twin",
        measures="The loss of each step: the KL from the original, or the next-token loss in the paper's method.",
        reading="Each step has its own text, so read the trend. The fidelity card has the held-out figures.",
        metrics=[
            Metric(
                "final_loss",
                "Mean loss over the last tenth of the steps",
                stats="last",
                top="loss",
                unit="nats",
                range=ranges.NON_NEGATIVE,
            )
        ],
        labels=_LABELS,
        views=[
            Lines(
                name="curve",
                table="steps",
                title="Training",
                x="step",
                y=["loss", "gradient_norm"],
                log=["gradient_norm"],
            )
        ],
    )
    units, parts = pd.DataFrame([(0, run.text.digest, 0, "the run")], columns=["unit", "hash", "tokens", "text"]), {}
    for label, history in histories.items():
        steps = pd.DataFrame(history).rename_axis("step").reset_index()
        last = steps.tail(max(1, len(steps) // 10))[["loss"]].assign(unit=0)
        sizes = {"inputs": 1, "tokens": len(run.text.stream)}
        parts[label] = Measurements(
            _provenance(models[label], run, []) | sizes, units, {"last": last}, {"steps": steps}
        )
    return Result(presentation, {"seed": run.seed}, parts)
