"""How wrong is direct logit attribution (DLA)?

DLA projects a component's output c onto a logit direction u and divides by the final norm's scale. The direct
effect takes c out of the final residual r and applies the final norm again, which changes that scale:

    DLA = u·c / σ(r)        direct effect = u·r / σ(r) − u·(r − c) / σ(r − c)
    NMAE = 100 · Σ |DLA − direct effect| / Σ |direct effect|

The two agree exactly when σ is a constant (Baroni et al., arXiv 2507.02559).
"""

from dataclasses import dataclass
from typing import Any, Literal, Unpack

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.data.pairs import Pairs
from interp.data.texts import Texts
from interp.errors import NormscopeError, check_choice
from interp.measures.direct_effect import Effects, HeadWriter, logit_under
from interp.models.architecture.families import Family
from interp.models.lens.model import Activations, Model, Tap, require_next_token
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented

_PARTS = ["embedding", "heads", "mlps", "bias"]
_NMAE = ratio("abs_error", "abs_effect", 100)
_HEADS = ["layer", "head"]


@documented
def direct_effect(
    models: Models,
    texts: Texts | None = None,
    *,
    target: Literal["next", "current"] = "next",
    positions: Literal["all", "last"] = "all",
    pairs: Pairs | None = None,
    **options: Unpack[Options],
) -> Result:
    """Direct logit attribution and the true direct effect of every head and MLP, and the error between them.

    Args:
        target: Whose logit to explain: the next token's, or the current token's, as the paper's code does.
        positions: Every position that has a target, or only the last that does.
        pairs: In place of `texts`, prompts with `clean`, `answer` and `wrong`. The logit is then answer minus
            wrong, at each prompt's last token.

    Tables: `heads`, `mlps`, `layers`, and `parts`, whose rows add up to the logit.
    """
    settings, question = Settings.of(options), DirectEffect(target, positions)
    if pairs is None:
        return answer(question, models, settings.text(texts), settings)
    if texts is not None or target != "next":
        raise NormscopeError("pairs= brings its own prompts and targets, so leave out texts and target.")
    return answer(DirectEffect(target, "last", on_pairs=True), models, settings.prompts(pairs), settings)


@dataclass(frozen=True)
class DirectEffect(Question):
    target: str = "next"
    positions: str = "all"
    on_pairs: bool = False
    sharded = True

    def __post_init__(self) -> None:
        check_choice("target", self.target, ("next", "current"))
        check_choice("positions", self.positions, ("all", "last"))

    @property
    def options(self) -> dict[str, Any]:
        return {"target": "answer − wrong" if self.on_pairs else self.target, "positions": self.positions}

    @property
    def presentation(self) -> Presentation:
        def nmae(name: str, label: str, stats: str, **rest: Any) -> Metric:
            return Metric(name, label, stats, _NMAE.top, _NMAE.bottom, scale=100, unit="%", **rest)

        score = [Metric("logit", f"Logit of the {self.target} token", "totals", "logit", "count")]
        if self.on_pairs:
            score = [
                Metric("logit_difference", "Logit difference", "totals", "logit", "count"),
                Metric("accuracy", "Answer above wrong", "totals", "positive", "count"),
            ]
        labels = {
            "nmae": "DLA error, NMAE (%)",
            "dla": "Mean DLA (logits)",
            "direct_effect": "Mean direct effect (logits)",
            "value": "Logits",
        }
        error = View(
            "nmae",
            "heatmap",
            "heads",
            "Error of direct logit attribution, by head",
            "head",
            "layer",
            labels,
            "nmae",
            floor=1,
        )
        effects = View(
            "effects",
            "heatmap",
            "heads",
            "What each head adds to the logit",
            "head",
            "layer",
            labels,
            ["dla", "direct_effect"],
            diverging=True,
            clip=not self.on_pairs,
        )
        return Presentation(
            "direct_effect",
            "Direct effect",
            "Direct logit attribution (DLA) credits each head with its projection onto the target's logit, while its "
            "direct effect is how far that logit falls when the head's output is taken out before the final norm.",
            "NMAE is their disagreement as a share of the true effect, so 0% means that DLA can be trusted exactly.",
            metrics=[
                *score,
                nmae("nmae", "DLA error over all heads, NMAE", "heads"),
                nmae("nmae_head_mean", "Mean of each head's NMAE", "heads", by=_HEADS, across="mean"),
                nmae("nmae_mlps", "DLA error over all MLPs, NMAE", "mlps"),
            ],
            headline=["nmae"],
            components=[
                Metric(
                    "direct_effect", "Heads' direct effect", "heads", "direct_effect", "count", _HEADS, unit="logits"
                ),
                Metric("dla", "Heads' DLA", "heads", "dla", "count", _HEADS, unit="logits"),
            ],
            views=[
                *([effects, error] if self.on_pairs else [error, effects]),
                View(
                    "layers",
                    "line",
                    "layers",
                    "Error of direct logit attribution, by layer",
                    "layer",
                    "nmae",
                    labels,
                    panel="component",
                ),
                View(
                    "scatter",
                    "scatter",
                    "heads",
                    "Each head's DLA against its direct effect",
                    "direct_effect",
                    "dla",
                    labels,
                    hover=_HEADS,
                    diagonal=True,
                ),
            ],
            published="Baroni et al. report a pooled NMAE of 49.07% [29.92, 66.10] for GPT-2 small and 0.00% without "
            "LayerNorm. Their code scores the current token at the last position of 512-token Pile rows, and their "
            "interval resamples heads too.",
        )

    def check(self, family: Family, config: Any) -> None:
        require_next_token(family, "Direct logit attribution")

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
        self.writers = [HeadWriter.of(model.W_O(layer), self.readout.norm) for layer in layers]
        self.attention_bias = torch.stack([model.b_O(layer) for layer in layers]).sum(0, keepdim=True)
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
