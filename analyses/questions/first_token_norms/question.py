"""How `first_token_norms` is measured and presented."""

import pandas as pd
import torch

from interp.data.batches import Batch
from interp.models.architecture.families import Place
from interp.models.lens.model import Activations, Model, Tap
from interp.results import ranges
from interp.results.groupwise import keeping_nan
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Lines, View
from interp.runner import Context, Probe, Question, Rows

_BUILT_IN = "A twin's recipe takes the huge first-token vector out, so its first-token norms are built in."
_GROUPS = {"first": "position 0", "rest": "later positions"}
_AFTER_SUBLAYERS = {"kind": ["attention", "mlp"]}
#: For each place inside a branch that can have a norm, the site that it reads, and that site in words.
_INSIDE_BRANCHES: dict[tuple[str, Place], tuple[str, str]] = {
    ("attention", "q"): ("q", "Queries"),
    ("attention", "k"): ("k", "Keys"),
    ("attention", "after"): ("attn_unnormed", "Attention output"),
    ("mlp", "after"): ("mlp_unnormed", "MLP output"),
}
_LABELS = {
    "length": "Mean length before the norm (L2)",
    "depth": "Depth (layers completed)",
    "norm": "Mean residual norm (L2)",
    "growth": "Norm ÷ norm at the previous site",
    "cosine": "Cosine with the previous site",
}


class FirstTokenNorms(Question):
    sharded = True

    @property
    def presentation(self) -> Presentation:
        def peak(name: str, label: str, top: list[str], bottom: list[str]) -> Metric:
            return Metric(
                name,
                label,
                stats="sites",
                top=top,
                bottom=bottom,
                by=["index"],
                across="max",
                where=_AFTER_SUBLAYERS,
                range=ranges.NON_NEGATIVE,
            )

        def view(column: str, title: str, kinds: list[str]) -> View:
            log = [column] if column != "cosine" else []
            return Lines(
                name=column,
                table="sites",
                title=title,
                x="depth",
                y=column,
                panel="positions",
                where={"kind": kinds},
                hover=["site"],
                log=log,
            )

        return Presentation(
            name="first_token_norms",
            title="First-token norms",
            measures="The length of the residual stream after every attention and MLP, at position 0 and at later "
            "positions.",
            reading="A first token far longer than the rest is a landmark that LayerNorm shrinks before anything reads "
            "it.",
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
                    "first_norm",
                    "Sites' first-token norm",
                    stats="sites",
                    top="first_norm",
                    by=["index"],
                    where=_AFTER_SUBLAYERS,
                    range=ranges.NON_NEGATIVE,
                )
            ],
            labels=_LABELS,
            views=[
                view("norm", "Residual norm through the model", ["embedding", "attention", "mlp"]),
                view("growth", "Growth of the residual at each sublayer", ["attention", "mlp"]),
                view("cosine", "How far each sublayer turns the residual", ["attention", "mlp"]),
                Lines(
                    name="branches",
                    title="What the norms inside attention and the MLP read",
                    x="layer",
                    y="length",
                    panel="site",
                    series="positions",
                    log=["length"],
                ),
            ],
            published="In Baroni et al.'s plots for GPT-2 small, position 0 peaks near 3,110 with LayerNorm, and stays "
            "under about 300, like the other positions, in their LN-free fine-tune.",
        )

    def probe(self, context: Context) -> Probe:
        if (twin := context.model.origin.twin) and not twin.get("control") and "marks" not in twin:
            context.notes.append(f"{_BUILT_IN} They are no evidence about training without LayerNorm.")
        return _Norms(context.model)


def _sites(model: Model) -> pd.DataFrame:
    """The residual stream's sites, in order. A parallel block has none between its attention and its MLP."""
    rows: list[tuple[str, str, int | None, float]] = [("embedding", "embedding", None, 0)]
    for layer in range(model.n_layers):
        if "resid_mid" in model.architecture.sites:
            rows.append((f"attention {layer}", "attention", layer, layer + 0.5))
        rows.append((f"mlp {layer}", "mlp", layer, layer + 1))
    if not model.architecture.post_norm:
        rows.append(("final norm", "final norm", None, model.n_layers + 0.5))
    sites = pd.DataFrame(rows, columns=["site", "kind", "layer", "depth"])
    return sites.astype({"layer": "Int64", "depth": float}).reset_index()


class _Norms(Probe):
    def __init__(self, model: Model) -> None:
        self.sites = _sites(model)
        self.final = model.norms["ln_final"] if not model.architecture.post_norm else None
        self.taps = {"embedding": Tap("resid_pre", [0]), "mlp": Tap("resid_post")}
        if "resid_mid" in model.architecture.sites:
            self.taps = {**self.taps, "attention": Tap("resid_mid")}
        self.inner = dict(site for at, site in _INSIDE_BRANCHES.items() if model.architecture.norm_at(*at))
        lengths = {site: Tap(site, keep=lambda x: x.flatten(2).norm(dim=-1)) for site in self.inner}
        self.taps = {**self.taps, **lengths}

    def _branches(self, batch: Batch, activations: Activations, groups: dict[str, torch.Tensor]) -> pd.DataFrame:
        """Each document's summed lengths of what the norms on q and k, and after a branch, read."""
        lengths = torch.stack([torch.stack(activations[site], -1) for site in self.inner], 2)
        columns = {}
        for group, where in groups.items():
            columns[f"{group}_count"] = where.sum(1)[:, None, None]
            columns[f"{group}_length"] = batch.sum_rows(lengths[where].cpu().double(), where)
        return batch.frame({"site": list(self.inner.values()), "layer": range(lengths.shape[3])}, columns)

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
        groups = {"first": first, "rest": batch.real & ~first}
        for group, where in groups.items():
            columns[f"{group}_count"] = where.sum(1, keepdim=True)
            for name, values in zip(("norm", "growth", "cosine"), torch.stack(measures, -1), strict=True):
                values = values[where].cpu().double()
                columns[f"{group}_{name}"] = batch.sum_rows(values, where)
                columns[f"{group}_{name}_squared"] = batch.sum_rows(values.square(), where)
        frame = batch.frame({"index": self.sites["index"].tolist()}, columns)
        branches = {"branches": self._branches(batch, activations, groups)} if self.inner else {}
        return {"sites": frame.merge(self.sites[["index", "kind"]]), **branches}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tables, branches = [], []
        for group, label in _GROUPS.items():
            sums = keeping_nan(sample["sites"].groupby("index"), "sum", numeric_only=True)
            if not sums[f"{group}_count"].any():
                continue
            names = {"norm": ranges.NON_NEGATIVE, "growth": ranges.NON_NEGATIVE, "cosine": ranges.MINUS_ONE_TO_ONE}
            table = sample.table(
                "sites",
                ["index"],
                **{name: ratio(f"{group}_{name}", f"{group}_count", range=names[name]) for name in names},
            )
            for name in names:
                variance = sums[f"{group}_{name}_squared"] / sums[f"{group}_count"] - table[name] ** 2
                table[f"{name}_sd"] = variance.clip(lower=0) ** 0.5
            table.loc[0, table.columns.str.startswith(("growth", "cosine"))] = float("nan")  # No site comes before.
            tables.append(self.sites.assign(positions=label).merge(table))
            if self.inner:
                table = sample.table(
                    "branches",
                    ["layer", "site"],
                    length=ratio(f"{group}_length", f"{group}_count", range=ranges.NON_NEGATIVE),
                )
                branches.append(table.assign(positions=label))
        found = {"sites": tables, "branches": branches}
        return {name: pd.concat(parts, ignore_index=True) for name, parts in found.items() if parts}
