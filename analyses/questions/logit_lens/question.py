"""How `logit_lens` is measured and presented."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.data.batches import Batch, Source
from interp.data.pairs import Phrases
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Activations, Model, Tap
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Lines
from interp.runner import Context, Options, Probe, Question, Rows

_PERCENT = ("accuracy", "agreement")
_LABELS = {
    "depth": "Depth (layers completed)",
    "loss": "Loss (nats)",
    "accuracy": "Top prediction is right (%)",
    "agreement": "Top prediction is the final one (%)",
    "kl": "KL from the final prediction (nats)",
    "logit_difference": "Logit of answer minus wrong",
}


def _range(name: str) -> ranges.Range:
    return ranges.ANY if name == "logit_difference" else ranges.NON_NEGATIVE


class LogitLens(Question):
    sharded = True

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.prompts = None if options.pairs is None else options.prompts(options.pairs)
        self.has_wrong = (
            any({"wrong", "wrong_id"} & set(pair) for pair in self.prompts.pairs) if self.prompts else False
        )

    def source(self) -> Source:
        if self.prompts is None:
            return self.options.corpus()
        return self.prompts.needing("logit_lens", answer=True, wrong=self.has_wrong, single_tokens=True)

    @property
    def presentation(self) -> Presentation:
        def mean(name: str, label: str, unit: str = "") -> Metric:
            return Metric(name, label, stats="totals", top=name, bottom="count", unit=unit, range=_range(name))

        views = [
            Lines(name="loss", table="depths", title="The loss if the model ended at each depth", x="depth", y="loss"),
            Lines(
                name="settling",
                table="depths",
                title="How near each depth's prediction is to the final one",
                x="depth",
                y=["agreement", "kl"],
            ),
            Lines(name="accuracy", table="depths", title="Accuracy at each depth", x="depth", y="accuracy"),
        ]
        title = "The answer's lead at each depth"
        lead = Lines(name="logit_difference", table="depths", title=title, x="depth", y="logit_difference")
        return Presentation(
            name="logit_lens",
            title="Logit lens",
            measures="The logit lens passes the residual at each depth through the final norm and the unembedding, as "
            "if the model ended there.",
            reading="The settling depth is the first from which the top prediction no longer changes, so a lower one "
            "means that the answer can be read earlier.",
            metrics=[
                mean("loss", "Loss at the last depth", "nats"),
                *[mean("logit_difference", "Logit difference at the last depth")] * self.has_wrong,
                mean("settling_depth", "Depth at which the top prediction settles"),
                mean("mean_kl", "KL from the final prediction, mean over earlier depths", "nats"),
            ],
            headline=["settling_depth"],
            labels=_LABELS,
            views=[*[lead] * self.has_wrong, *views],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("The logit lens")

    def probe(self, context: Context) -> Probe:
        if context.model.final_norm.state != "live":
            context.notes.append(
                "The final norm does not rescale each residual, so a short early one gives flatter predictions than it "
                "would under a live norm. That moves the lens's loss and KL, whatever the residual holds."
            )
        return _Lens(context.model, on_pairs=self.prompts is not None)


def _marked(sets: Sequence[Phrases], vocabulary: int, device: torch.device) -> Bool[Tensor, "row vocab"]:
    """For each row, which tokens are in its set of one-token answers."""
    marks = torch.zeros(len(sets), vocabulary, dtype=torch.bool, device=device)
    for row, phrases in enumerate(sets):
        marks[row, [token for (token,) in phrases]] = True
    return marks


def _mean_over(values: Float[Tensor, "token vocab"], marks: Bool[Tensor, "token vocab"]) -> Float[Tensor, " token"]:
    return values.where(marks, 0).sum(-1) / marks.sum(-1)


class _Lens(Probe):
    def __init__(self, model: Model, on_pairs: bool) -> None:
        self.readout, self.on_pairs = model.readout, on_pairs
        self.taps = {"embedding": Tap("resid_pre", [0]), "blocks": Tap("resid_post")}

    def _scores(
        self,
        residuals: Float[Tensor, "depth token d_model"],
        targets: Tensor,
        wrongs: Bool[Tensor, "token vocab"] | None,
    ) -> dict[str, Float[Tensor, "token depth"]]:
        """`targets` has each token's next token, or for pairs marks its answers among the vocabulary."""

        def log_probability(everything: Float[Tensor, "token vocab"], of: Tensor) -> Float[Tensor, " token"]:
            return everything.where(of, -torch.inf).logsumexp(-1) if self.on_pairs else everything.gather(1, of)[:, 0]

        final = self.readout.logits(residuals[-1]).log_softmax(-1)
        probabilities, last, rows = final.exp(), final.argmax(-1), []
        for depth, residual in enumerate(residuals, 1):
            own = final if depth == len(residuals) else self.readout.logits(residual).log_softmax(-1)
            best, top = own.max(-1)
            is_right = targets.gather(1, top[:, None])[:, 0] if self.on_pairs else top == targets[:, 0]
            scores = {"loss": -log_probability(own, targets), "kl": torch.linalg.vecdot(probabilities, final - own)}
            # Adding 0 · best keeps an overflow's NaN, which a comparison would turn into a plain miss.
            scores |= {"accuracy": is_right + 0 * best, "agreement": (top == last) + 0 * best}
            if wrongs is not None:
                scores["logit_difference"] = _mean_over(own, targets) - _mean_over(own, wrongs)
            rows.append(scores)
        return {name: torch.stack([row[name] for row in rows], 1) for name in rows[0]}

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        where = batch.positions == batch.lengths[:, None] - 1 if self.on_pairs else batch.predicting
        if not where.any():
            return {}
        residuals = torch.stack([x[where] for x in (*activations["embedding"], *activations["blocks"])])
        targets, wrongs, chunk = batch.next_tokens[where][:, None], None, self.readout.chunk
        if self.on_pairs:
            size = len(self.readout.bias), residuals.device
            targets = _marked([pair.answers for pair in batch.units], *size)
            wrongs = _marked([pair.wrongs for pair in batch.units], *size) if batch.units[0].wrongs else None
        pieces = [
            self._scores(residuals[:, rows], targets[rows], None if wrongs is None else wrongs[rows])
            for rows in (slice(start, start + chunk) for start in range(0, len(targets), chunk))
        ]
        scores = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        settled = scores["agreement"].flip(1).cumprod(1).sum(1)  # The last depths that all agree with the final one.
        totals: dict[str, Tensor] = {
            name: scores[name][:, -1] for name in ("loss", "logit_difference") if name in scores
        }
        totals |= {"settling_depth": len(residuals) - settled, "mean_kl": scores["kl"][:, :-1].mean(1)}

        def frame(axes: dict[str, range], columns: dict[str, Tensor]) -> pd.DataFrame:
            columns = columns | {"count": torch.ones_like(columns["loss"])}
            return batch.frame(axes, {name: batch.sum_rows(x, where) for name, x in columns.items()}, where.any(1))

        return {"depths": frame({"depth": range(len(residuals))}, scores), "totals": frame({}, totals)}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        names = [name for name in _LABELS if name != "depth" and name in sample["depths"]]
        columns = {name: ratio(name, "count", range=_range(name)) for name in names}
        columns |= {name: ratio(name, "count", 100, range=ranges.PROPORTION) for name in _PERCENT}
        depths = sample.table("depths", ["depth"], **columns)
        last = depths.index[-1]  # It agrees with itself on any input.
        depths.loc[last, ["agreement_low", "agreement_high"]] = depths.loc[last, "agreement"]
        return {"depths": depths}
