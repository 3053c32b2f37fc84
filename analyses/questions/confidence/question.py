"""Each prediction's loss, entropy and calibration, and its divergence from the baseline's prediction."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.measures.distributions import LogProbs, entropy, jsd, kl
from interp.models.architecture.description import Architecture
from interp.models.architecture.readout import Readout
from interp.models.lens.model import Activations, Tap
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import AbsoluteSums, Depends, Metric, Presentation
from interp.results.views import Lines, Scatter
from interp.runner import Context, Probe, Question, Rows
from interp.runner.provenance import some
from interp.runner.twin_gap import loss_record

_BINS = 10
_EXPLODED = 100  # nats on one token. A uniform guess over GPT-2's vocabulary costs 10.8.


class Confidence(Question):
    sharded = reads_baseline = True
    needs_twin_gap = False  # It measures the loss on all the input itself.

    @property
    def presentation(self) -> Presentation:
        labels = {
            "confidence": "Mean top probability in the bin",
            "accuracy": "Top-1 accuracy (fraction)",
            "loss": "Mean loss (nats per token)",
            "unit": "Document or row",
        }
        return Presentation(
            name="confidence",
            title="Loss and confidence",
            measures="The loss and entropy of each next-token prediction, the gap between confidence and accuracy "
            "(expected calibration error, ECE), and the divergence from the baseline's predictions.",
            reading="Read the loss first, since every other difference may only reflect a worse model; points below "
            "the diagonal mean overconfidence.",
            metrics=[
                Metric(
                    "loss", "Loss", stats="totals", top="loss", bottom="count", unit="nats", range=ranges.NON_NEGATIVE
                ),
                Metric(
                    "median_loss",
                    "Median loss",
                    stats="tokens",
                    top="loss",
                    across="median",
                    unit="nats",
                    range=ranges.NON_NEGATIVE,
                ),
                Metric(
                    "entropy",
                    "Entropy",
                    stats="totals",
                    top="entropy",
                    bottom="count",
                    unit="nats",
                    range=ranges.NON_NEGATIVE,
                ),
                Metric(
                    "ece",
                    "Calibration error, ECE",
                    stats="bins",
                    top="excess",
                    bottom="count",
                    across=AbsoluteSums(["bin"], at_least=_BINS),
                    range=ranges.NON_NEGATIVE,
                ),
                Metric(
                    "kl",
                    "KL from the baseline",
                    stats="divergence",
                    top="kl",
                    bottom="count",
                    unit="nats",
                    depends=Depends(baseline=True),
                    range=ranges.NON_NEGATIVE,
                ),
                Metric(
                    "jsd",
                    "JSD from the baseline",
                    stats="divergence",
                    top="jsd",
                    bottom="count",
                    unit="nats",
                    depends=Depends(baseline=True),
                    range=ranges.NON_NEGATIVE,
                ),
            ],
            headline=["loss", "entropy", "ece", "kl"],
            labels=labels,
            views=[
                Lines(
                    name="calibration",
                    title="Reliability of the top prediction",
                    x="confidence",
                    y="accuracy",
                    hover=["count"],
                    metrics=["ece"],
                    diagonal=True,
                ),
                Scatter(
                    name="documents", title="Loss on each document", x="unit", y="loss", hover=["text", "worst_token"]
                ),
            ],
            published="On filtered Pile text, Baroni et al.'s GPT-2 small has loss 2.96, entropy 3.05 and ECE 0.019, "
            "against 3.05, 2.79 and 0.035 without LayerNorm. Fine-tuning alone gives 2.98, 2.80 and 0.026.",
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("The confidence analysis")

    def probe(self, context: Context) -> Probe:
        return _Confidence(context)


@dataclass(frozen=True)
class _Baseline:
    """What rebuilds the baseline's logits from its final residuals, which are kept in a temporary file."""

    readout: Readout
    vocabulary: str
    origin: dict[str, Any]
    width: int


def _log_probs(readout: Readout, residual: Float[Tensor, "token d_model"], rows: int) -> Iterator[LogProbs]:
    for logits in readout.logits_in_pieces(residual, rows):
        yield logits.log_softmax(-1)


class _Confidence(Probe):
    def __init__(self, context: Context) -> None:
        model = context.model
        self.context, self.readout, self.encoder = context, model.readout, model.encoder
        self.taps = {"final": Tap("resid_post", [model.n_layers - 1])}
        self.baseline: _Baseline | None = None
        if context.has_others:
            if context.is_baseline:
                origin = {"label": context.label, "identity": context.identity}
                context.memo["baseline"] = _Baseline(
                    self.readout, self.encoder.vocabulary_digest, origin, model.d_model
                )
            baseline = context.memo["baseline"]
            if baseline.vocabulary == self.encoder.vocabulary_digest:
                self.baseline, context.provenance["measured_from"] = baseline, baseline.origin
            else:
                context.notes.append(f"Its vocabulary is not {baseline.origin['label']}'s, so it has no KL or JSD.")

    def _measure(
        self, targets: Int[Tensor, " token"], log_p: LogProbs, base: LogProbs | None = None
    ) -> dict[str, Tensor]:
        best, guess = log_p.max(-1)
        found = {
            "loss": -log_p.gather(1, targets[:, None])[:, 0],
            "entropy": entropy(log_p),
            "confidence": best.exp(),
            "correct": (guess == targets).to(best),
        }
        if self.baseline and self.context.is_baseline:
            found |= dict.fromkeys(("kl", "jsd"), 0 * found["loss"])  # From itself; an overflow still shows.
        elif base is not None:
            base = base.to(log_p)
            found |= {"kl": kl(base, log_p), "jsd": jsd(base, log_p)}
        return found

    def _baseline_residuals(
        self, batch: Batch, residual: Float[Tensor, "token d_model"]
    ) -> tuple[Tensor | None, list[bool]]:
        """The baseline's final residuals, and the rows that it read too. Zeros stand in for the other rows."""
        spill, sizes = self.context.spill, batch.predicting.sum(1).tolist()
        if not self.baseline:
            return None, []
        if self.context.is_baseline:
            for unit, rows in zip(batch.units, residual.split(sizes), strict=True):
                spill.put(unit.digest, final=rows)
        like = self.baseline.readout.bias
        shared = [unit.digest in spill for unit in batch.units]
        rows = [
            spill.get(unit.digest, like.device)["final"] if known else like.new_zeros(size, self.baseline.width)
            for unit, size, known in zip(batch.units, sizes, shared, strict=True)
        ]
        return torch.cat(rows), shared

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        where = batch.predicting
        if not where.any():
            return {}
        residual, targets = activations["final"][0][where], batch.next_tokens[where]
        theirs, shared = self._baseline_residuals(batch, residual)
        few = max(1, self.readout.chunk // (16 if residual.is_cpu else 1))
        predictions = [_log_probs(self.readout, residual, few)]
        if self.baseline and theirs is not None and not self.context.is_baseline:
            predictions.append(_log_probs(self.baseline.readout, theirs, few))
        chunks = [self._measure(*parts) for parts in zip(targets.split(few), *predictions, strict=True)]
        found = {name: torch.cat([chunk[name] for chunk in chunks]).cpu().double() for name in chunks[0]}
        found |= {"count": torch.ones_like(found["loss"]), "excess": found["confidence"] - found["correct"]}

        def totals(*names: str, weights: Tensor | None = None) -> dict[str, Tensor]:
            return {
                name: batch.sum_rows(found[name] if weights is None else found[name][:, None] * weights, where)
                for name in names
            }

        keep = where.any(1).cpu()
        bins = torch.nn.functional.one_hot(
            (found["confidence"].nan_to_num() * _BINS).long().clamp(max=_BINS - 1), _BINS
        )
        row, position = where.nonzero().cpu().T
        numbers = torch.tensor([unit.number for unit in batch.units])
        # Only each document's worst token is kept. With every id, a saved result would hold the whole corpus.
        tokens = pd.DataFrame({"unit": numbers[row].numpy(), "loss": found["loss"].numpy()})
        worst = tokens.assign(position=position.numpy() + 1, token=targets.cpu().numpy())
        rows = {
            "totals": batch.frame({}, totals("loss", "entropy", "count"), keep),
            "bins": batch.frame(
                {"bin": range(_BINS)}, totals("confidence", "correct", "excess", "count", weights=bins), keep
            ),
            "tokens": tokens,
            "worst": worst.sort_values("loss", kind="stable").drop_duplicates("unit", keep="last"),
        }
        if theirs is not None:
            rows["divergence"] = batch.frame({}, totals("kl", "jsd", "count"), keep & torch.tensor(shared))
        return rows

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        calibration = sample.table(
            "bins",
            ["bin"],
            confidence=ratio("confidence", "count", range=ranges.PROPORTION),
            accuracy=ratio("correct", "count", range=ranges.PROPORTION),
        )
        calibration["count"] = sample["bins"].groupby("bin")["count"].sum().astype(int)

        totals = sample["totals"].set_index("unit")
        worst = sample["worst"].set_index("unit").loc[totals.index]
        whole = loss_record(
            self.context.units, float(totals["loss"].sum(skipna=False)), int(totals["count"].sum()), True
        )
        self.context.provenance["input_loss"] = whole if math.isfinite(whole["loss"]) else None
        texts = {unit.number: unit.text[:80] for unit in self.context.units}
        documents = pd.DataFrame(
            {
                "text": totals.index.map(texts),
                "predictions": totals["count"].astype(int),
                "loss": totals["loss"] / totals["count"],
                "entropy": totals["entropy"] / totals["count"],
                "worst_loss": worst["loss"],
                "worst_position": worst["position"],
                "worst_token": self.encoder.pieces(worst["token"].tolist()),
            }
        ).reset_index()
        if exploded := documents["unit"][documents["worst_loss"] > _EXPLODED].tolist():
            self.context.notes.append(
                f"A token's loss passes {_EXPLODED} nats in document {some(exploded)} (see the `documents` table). "
                "That can dominate the mean, so read the median beside it."
            )
        if "divergence" in sample.stats and len(sample["divergence"]) < len(totals):
            self.context.notes.append(
                f"KL and JSD cover only the {len(sample['divergence'])} inputs that the baseline shares."
            )
        return {"calibration": calibration[calibration["count"] > 0].reset_index(drop=True), "documents": documents}
