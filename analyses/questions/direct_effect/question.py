"""How `direct_effect` is measured and presented."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import Batch, Source
from interp.errors import NormscopeError
from interp.measures.direct_effect import Effects, HeadWriter, logit_under
from interp.models.architecture.description import Architecture
from interp.models.architecture.norms import precise
from interp.models.lens.model import Activations, Model, Tap
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines, Scatter
from interp.runner import Context, Options, Probe, Question, Rows

_PARTS = ["embedding", "heads", "mlps", "bias"]
_NMAE = ratio("abs_error", "abs_effect", 100)
_HEADS = ["layer", "head"]


class DirectEffect(Question):
    sharded = True

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.on_pairs = options.pairs is not None
        self.target, self.positions = options.target, "last" if self.on_pairs else options.positions
        if self.on_pairs and (options.texts is not None or self.target != "next"):
            raise NormscopeError("pairs= brings its own prompts and targets, so leave out texts and target.")

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | ({"target": "answer − wrong", "positions": "last"} if self.on_pairs else {})

    def source(self) -> Source:
        return self.options.prompts(self.options.pairs) if self.on_pairs else self.options.corpus()

    @property
    def presentation(self) -> Presentation:
        def nmae(name: str, label: str, stats: str, **rest: Any) -> Metric:
            return Metric(name, label, stats=stats, top=_NMAE.top, bottom=_NMAE.bottom, scale=100, unit="%", **rest)

        score = [Metric("logit", f"Logit of the {self.target} token", stats="totals", top="logit", bottom="count")]
        if self.on_pairs:
            score = [
                Metric("logit_difference", "Logit difference", stats="totals", top="logit", bottom="count"),
                Metric("accuracy", "Answer above wrong", stats="totals", top="positive", bottom="count"),
            ]
        labels = {
            "nmae": "DLA error, NMAE (%)",
            "dla": "Mean DLA (logits)",
            "direct_effect": "Mean direct effect (logits)",
            "value": "Logits",
        }
        error = Heatmap(
            name="nmae",
            table="heads",
            title="Error of direct logit attribution, by head",
            x="head",
            y="layer",
            value="nmae",
            floor=1,
        )
        effects = Heatmap(
            name="effects",
            table="heads",
            title="What each head adds to the logit",
            x="head",
            y="layer",
            value=["dla", "direct_effect"],
            diverging=True,
            clip=not self.on_pairs,
        )
        return Presentation(
            name="direct_effect",
            title="Direct effect",
            measures="Direct logit attribution (DLA) credits each head with its projection onto the target's logit, "
            "while its direct effect is how far that logit falls when the head's output is taken out before the final "
            "norm.",
            reading="NMAE is their disagreement as a share of the true effect, so 0% means that DLA can be trusted "
            "exactly.",
            metrics=[
                *score,
                nmae("nmae", "DLA error over all heads, NMAE", "heads"),
                nmae("nmae_head_mean", "Mean of each head's NMAE", "heads", by=_HEADS, across="mean"),
                nmae("nmae_mlps", "DLA error over all MLPs, NMAE", "mlps"),
            ],
            headline=["nmae"],
            components=[
                Metric(
                    "direct_effect",
                    "Heads' direct effect",
                    stats="heads",
                    top="direct_effect",
                    bottom="count",
                    by=_HEADS,
                    unit="logits",
                ),
                Metric("dla", "Heads' DLA", stats="heads", top="dla", bottom="count", by=_HEADS, unit="logits"),
            ],
            labels=labels,
            views=[
                *([effects, error] if self.on_pairs else [error, effects]),
                Lines(
                    name="layers",
                    title="Error of direct logit attribution, by layer",
                    x="layer",
                    y="nmae",
                    panel="component",
                ),
                Scatter(
                    name="scatter",
                    table="heads",
                    title="Each head's DLA against its direct effect",
                    x="direct_effect",
                    y="dla",
                    hover=_HEADS,
                    diagonal=True,
                ),
            ],
            published="Baroni et al. report a pooled NMAE of 49.07% [29.92, 66.10] for GPT-2 small and 0.00% without "
            "LayerNorm. Their code scores the current token at the last position of 512-token Pile rows, and their "
            "interval resamples heads too.",
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Direct logit attribution")

    def probe(self, context: Context) -> Probe:
        if context.model.final_norm.saturates:
            context.notes.append(
                "The final norm is a DyT, so DLA holds each channel's tanh(αx)/x fixed in place of 1/σ."
            )
        return _Effects(self, context.model)


def _sums(batch: Batch, where: Bool[Tensor, "row position"], dla: Tensor, effect: Tensor) -> dict[str, Tensor]:
    columns = {"dla": dla, "direct_effect": effect, "abs_error": (dla - effect).abs(), "abs_effect": effect.abs()}
    return {name: batch.sum_rows(values, where) for name, values in (columns | {"count": torch.ones_like(dla)}).items()}


def _stack(layers: list[Effects]) -> tuple[Tensor, Tensor]:
    return torch.stack([dla for dla, _ in layers], 1), torch.stack([effect for _, effect in layers], 1)


class _Effects(Probe):
    def __init__(self, question: DirectEffect, model: Model) -> None:
        self.question, self.model, self.readout = question, model, model.readout
        layers = range(model.n_layers)
        written = [(block.W_O, precise(block.o.bias)) for block in map(model.block, layers)]
        self.writers = [HeadWriter.of(W_O, self.readout.norm) for W_O, _ in written]
        self.attention_bias = torch.stack([bias for _, bias in written]).sum(0, keepdim=True)
        self.taps = {
            "embedding": Tap("resid_pre", [0]),
            "z": Tap("z"),
            "mlp": Tap("mlp_out"),
            "final": Tap("resid_post", layers[-1:]),
        }

    def _targets(self, batch: Batch) -> tuple[Bool[Tensor, "row position"], Tensor, Float[Tensor, " token"]]:
        """The positions to read, and the direction and the bias of the logit at each."""
        question, directions, bias = self.question, self.readout.directions, self.readout.bias
        ahead = question.target == "next" and not question.on_pairs
        where = batch.predicting if ahead else batch.real
        if question.positions == "last":
            where = where & (batch.positions == where.sum(1, keepdim=True) - 1)
        if question.on_pairs:
            right, wrong = ([getattr(pair, key) for pair in batch.units] for key in ("answer", "wrong"))
            return where, directions[right] - directions[wrong], bias[right] - bias[wrong]
        tokens: Int[Tensor, " token"] = (batch.next_tokens if ahead else batch.tokens)[where]
        return where, directions[tokens], bias[tokens]

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        where, direction, bias = self._targets(batch)
        logit = logit_under(self.readout.norm, activations["final"][0][where], direction)
        heads = _stack([logit.of_heads(z[where], w) for z, w in zip(activations["z"], self.writers, strict=True)])
        mlps = _stack([logit.of_vector(out[where]) for out in activations["mlp"]])
        embedding, biases = (logit.of_vector(c)[0] for c in (activations["embedding"][0][where], self.attention_bias))
        parts = torch.stack([dla.flatten(1).sum(1) for dla in (embedding, heads[0], mlps[0], biases)], 1)
        self._check_sum(parts, logit.value)
        parts[:, -1] += bias.cpu()
        total = logit.value + bias.cpu()

        keep, layers = where.any(1), {"layer": range(self.model.n_layers)}
        totals = {"logit": total, "positive": total.sign().clamp(min=0) + 0 * total, "count": torch.ones_like(total)}
        count = where.sum(1, keepdim=True)
        return {
            "heads": batch.frame(layers | {"head": range(self.model.n_heads)}, _sums(batch, where, *heads), keep),
            "mlps": batch.frame(layers, _sums(batch, where, *(x[..., 0] for x in mlps)), keep),
            "parts": batch.frame({"part": _PARTS}, {"dla": batch.sum_rows(parts, where), "count": count}, keep),
            "totals": batch.frame({}, {name: batch.sum_rows(x, where) for name, x in totals.items()}, keep),
        }

    def _check_sum(self, parts: Float[Tensor, "token part"], logit: Float[Tensor, " token"]) -> None:
        """A hook that writes into the stream would leave heads credited with output that never arrived."""
        miss = (parts.sum(1) - logit).abs().nansum()
        if miss > max(1e-4, 8 * torch.finfo(self.model.dtype).eps) * parts.abs().nansum():
            hooks = ", ".join(self.model.hooked) or "a module"
            raise NormscopeError(
                f"The heads, MLPs and embedding do not add up to the logit, so a hook on {hooks} changes the residual "
                "stream outside them. Remove it, or move it to attn.hook_z or hook_mlp_out."
            )

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        columns = {"nmae": _NMAE, "dla": ratio("dla", "count"), "direct_effect": ratio("direct_effect", "count")}
        parts = sample.table("parts", ["part"], dla=columns["dla"]).set_index("part").loc[_PARTS].reset_index()
        layers = [
            sample.table(stats, ["layer"], nmae=_NMAE).assign(component=label)
            for stats, label in (("heads", "Heads"), ("mlps", "MLPs"))
        ]
        return {
            "heads": sample.table("heads", _HEADS, **columns),
            "mlps": sample.table("mlps", ["layer"], **columns),
            "layers": pd.concat(layers, ignore_index=True),
            "parts": parts,
        }
