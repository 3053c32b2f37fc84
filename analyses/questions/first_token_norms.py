"""Does the first token's residual grow far larger than the others'?

At each site k of the residual stream, for each token: the norm |x_k|, the growth |x_k| / |x_(k−1)| and the
cosine between x_k and x_(k−1). Position 0 is reported apart from all later positions, which are pooled.
Under a LayerNorm the residual's mean is removed first, since nothing reads it (Baroni et al., arXiv 2507.02559).
"""

from dataclasses import dataclass
from typing import Unpack

import pandas as pd
import torch

from interp.data.batches import Batch
from interp.data.texts import Texts
from interp.models.lens.model import Activations, Model, Tap
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented

_BUILT_IN = "A twin's recipe takes the huge first-token vector out, so its first-token norms are built in."
_GROUPS = {"first": "position 0", "rest": "later positions"}
_AFTER_SUBLAYERS = {"kind": ["attention", "mlp"]}
_LABELS = {
    "depth": "Depth (layers completed)",
    "norm": "Mean residual norm (L2)",
    "growth": "Norm ÷ norm at the previous site",
    "cosine": "Cosine with the previous site",
}


@documented
def first_token_norms(models: Models, texts: Texts | None = None, **options: Unpack[Options]) -> Result:
    """The residual's norm, growth and turning at every site, for position 0 against the rest.

    Table: `sites`, with a row for each site and each of the two groups of positions.
    """
    settings = Settings.of(options)
    return answer(FirstTokenNorms(), models, settings.text(texts), settings)


@dataclass(frozen=True)
class FirstTokenNorms(Question):
    sharded = True

    @property
    def presentation(self) -> Presentation:
        def peak(name: str, label: str, top: list[str], bottom: list[str]) -> Metric:
            return Metric(name, label, "sites", top, bottom, ["index"], "max", _AFTER_SUBLAYERS)

        def view(column: str, title: str, kinds: list[str]) -> View:
            log = [column] if column != "cosine" else []
            return View(
                column, "line", "sites", title, "depth", column, _LABELS,
                panel="positions", where={"kind": kinds}, hover=["site"], log=log, twin_caveat=_BUILT_IN,
            )  # fmt: skip

        return Presentation(
            "first_token_norms",
            "First-token norms",
            "The length of the residual stream after every attention and MLP, at position 0 and at later positions.",
            "A first token far longer than the rest is a landmark that LayerNorm shrinks before anything reads it.",
            metrics=[
                peak("first_norm_peak", "Peak first-token norm", ["first_norm"], ["first_count"]),
                peak(
                    "first_to_rest_peak",
                    "Peak ratio of first-token norm to the rest",
                    ["first_norm", "rest_count"],
                    ["rest_norm", "first_count"],
                ),
            ],
            headline=["first_to_rest_peak"],
            components=[
                Metric(
                    "first_norm", "Sites' first-token norm", "sites", "first_norm", by=["index"], where=_AFTER_SUBLAYERS
                )
            ],
            views=[
                view("norm", "Residual norm through the model", ["embedding", "attention", "mlp"]),
                view("growth", "Growth of the residual at each sublayer", ["attention", "mlp"]),
                view("cosine", "How far each sublayer turns the residual", ["attention", "mlp"]),
            ],
            published="In Baroni et al.'s plots for GPT-2 small, position 0 peaks near 3,110 with LayerNorm, and stays "
            "under about 300, like the other positions, in their LN-free fine-tune.",
        )

    def probe(self, context: Context) -> Probe:
        if context.model.origin.twin:
            context.notes.append(f"{_BUILT_IN} They are no evidence about training without LayerNorm.")
        return _Norms(context.model)


def _sites(model: Model) -> pd.DataFrame:
    """In the order of the stream. A parallel block has no residual between its attention and its MLP."""
    rows: list[tuple[str, str, int | None, float]] = [("embedding", "embedding", None, 0)]
    for layer in range(model.n_layers):
        if not model.family.parallel:
            rows.append((f"attention {layer}", "attention", layer, layer + 0.5))
        rows.append((f"mlp {layer}", "mlp", layer, layer + 1))
    if model.family.norm_first:
        rows.append(("final norm", "final norm", None, model.n_layers + 0.5))
    sites = pd.DataFrame(rows, columns=["site", "kind", "layer", "depth"])
    return sites.astype({"layer": "Int64", "depth": float}).reset_index()


class _Norms(Probe):
    def __init__(self, model: Model) -> None:
        self.sites = _sites(model)
        self.final = model.norms["ln_final"] if model.family.norm_first else None
        self.taps = {"embedding": Tap("resid_pre", [0]), "mlp": Tap("resid_post")}
        if not model.family.parallel:
            self.taps = {**self.taps, "attention": Tap("resid_mid")}

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        measures, previous = [], None
        for kind, layer in zip(self.sites["kind"], self.sites["layer"].fillna(0), strict=True):
            if kind != "final norm":
                residual = activations[kind][layer]
            if self.final:  # In a post-norm model the skip connection does carry the mean.
                residual = self.final.normalise(residual) if kind == "final norm" else self.final.centre(residual)
            previous = residual if previous is None else previous
            norm, before = residual.norm(dim=-1), previous.norm(dim=-1)
            measures.append(torch.stack([norm, norm / before, (residual * previous).sum(-1) / (norm * before)]))
            previous = residual

        columns = {}
        first = batch.real & (batch.positions == 0)
        for group, where in (("first", first), ("rest", batch.real & ~first)):
            columns[f"{group}_count"] = where.sum(1, keepdim=True)
            for name, values in zip(("norm", "growth", "cosine"), torch.stack(measures, -1), strict=True):
                values = values[where].cpu().double()
                columns[f"{group}_{name}"] = batch.sum_rows(values, where)
                columns[f"{group}_{name}_squared"] = batch.sum_rows(values.square(), where)
        frame = batch.frame({"index": self.sites["index"].tolist()}, columns)
        return {"sites": frame.merge(self.sites[["index", "kind"]])}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tables = []
        for group, label in _GROUPS.items():
            sums = sample["sites"].groupby("index").sum(numeric_only=True, skipna=False)
            if not sums[f"{group}_count"].any():
                continue
            names = ("norm", "growth", "cosine")
            table = sample.table(
                "sites", ["index"], **{name: ratio(f"{group}_{name}", f"{group}_count") for name in names}
            )
            for name in names:
                variance = sums[f"{group}_{name}_squared"] / sums[f"{group}_count"] - table[name] ** 2
                table[f"{name}_sd"] = variance.clip(lower=0) ** 0.5
            table.loc[0, table.columns.str.startswith(("growth", "cosine"))] = float("nan")  # No site comes before.
            tables.append(self.sites.assign(positions=label).merge(table))
        return {"sites": pd.concat(tables, ignore_index=True)}
