"""Each head's and MLP's DLA and direct effect, from the shared pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.neurons import ADDED_NEURONS, ADDED_NOTE
from analyses.questions.direct_effect.neurons import NeuronEffects
from interp.components import added_name
from interp.data.batches import Batch
from interp.data.pairs import Pair, Phrases
from interp.errors import NormscopeError
from interp.measures.direct_effect import Effects, HeadWriter, logit_of, logit_under
from interp.measures.written import added_neurons, neurons_output
from interp.models.architecture.block import Block
from interp.models.lens.model import Activations, Tap
from interp.models.lens.packed_blocks import blocks_of
from interp.models.placement import rounding
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows

DLA_ERROR = ratio("abs_error", "abs_effect", 100, range=ranges.NON_NEGATIVE)
BY_HEAD = ["layer", "head"]
_PARTS = ["embedding", "heads", "mlps", "bias"]
_MOST_KEPT = 2**24  # Entries of W_O, over all layers.


def _sums(batch: Batch, where: Bool[Tensor, "row position"], dla: Tensor, effect: Tensor) -> dict[str, Tensor]:
    columns = {"dla": dla, "direct_effect": effect, "abs_error": (dla - effect).abs(), "abs_effect": effect.abs()}
    return {name: batch.sum_rows(values, where) for name, values in (columns | {"count": torch.ones_like(dla)}).items()}


def _stack(layers: list[Effects]) -> tuple[Tensor, Tensor]:
    return torch.stack([dla for dla, _ in layers], 1), torch.stack([effect for _, effect in layers], 1)


class DirectEffects(Probe):
    """`target` is "next", "current" or "answer". With `last`, only a row's last position with a target is read."""

    def __init__(self, context: Context, target: str, last: bool, split: NeuronEffects | None = None) -> None:
        self.model, self.readout, self.norms = context.model, context.model.readout, context.norms
        self.target, self.last, self.blocks = target, last, blocks_of(self.model)
        self._writers: dict[int, HeadWriter] = {}
        self.taps = {
            "embedding": Tap("resid_pre", [0]),
            "z": Tap("z"),
            "mlp": Tap("mlp_out"),
            "final": Tap("resid_post", [self.model.n_layers - 1]),
        }
        self.split, self.added = split, added_neurons(self.model.origin.twin)
        if split:
            self.taps["neurons"] = Tap("mlp_post", split.layers)
        if self.added:
            for block in self.blocks:
                output = partial(self._added_output, block)
                self.taps[added_name(block.layer)] = Tap("mlp_post", [block.layer], output)
            context.notes.append(ADDED_NOTE)

    def _added_output(self, block: Block, x: Float[Tensor, "row position neuron"]) -> Tensor:
        assert self.added
        return neurons_output(block, x.flatten(0, 1), self.added).unflatten(0, x.shape[:2])

    def _writer(self, block: Block) -> HeadWriter:
        """A layer's W_O in float32. Only a small model's are kept from one batch to the next."""
        writer = self._writers.get(block.layer) or HeadWriter.of(block.landed_W_O, self.readout.norm)
        if self.model.n_layers * writer.weight.numel() <= _MOST_KEPT:
            self._writers[block.layer] = writer
        return writer

    def _mean_of(self, answers: Phrases) -> Float[Tensor, " d_model+1"]:
        """The direction of a set's mean logit, and then its bias."""
        tokens = torch.tensor([token for (token,) in answers], device=self.model.device)
        return torch.cat([self.readout.directions_of(tokens), self.readout.bias[tokens, None]], 1).mean(0)

    def _of_answers(self, pairs: Sequence[Pair], final: Float[Tensor, "pair d_model"]) -> tuple[Any, Tensor]:
        if self.readout.cap:
            ids = torch.tensor([[token for (token,) in pair.answers + pair.wrongs] for pair in pairs]).to(final.device)
            return logit_of(self.readout, final, ids[:, 0], ids[:, 1] if ids.shape[1] > 1 else None, self.norms)
        both = torch.stack([self._mean_of(x.answers) - (self._mean_of(x.wrongs) if x.wrongs else 0) for x in pairs])
        return logit_under(self.readout.norm, final, both[:, :-1], self.norms), both[:, -1].cpu().double()

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        where = batch.predicting if self.target == "next" else batch.real
        if self.last:
            where = where & (batch.positions == (where * batch.positions).amax(1, keepdim=True))
        final = activations["final"][0][where]
        if self.target == "answer":
            logit, bias = self._of_answers(batch.units, final)
        else:
            tokens = batch.next_tokens if self.target == "next" else batch.tokens
            logit, bias = logit_of(self.readout, final, tokens[where], norms=self.norms)

        by_layer, attention_bias = [], torch.zeros_like(final)
        for block, z in zip(self.blocks, activations["z"], strict=True):
            read = z[where].flatten(1).unflatten(1, (self.model.n_heads, -1))
            by_layer.append(logit.of_heads(block.landed_z(read), self._writer(block)))
            attention_bias += block.attention_bias(read)
        heads, mlps = _stack(by_layer), _stack([logit.of_vector(out[where]) for out in activations["mlp"]])
        embedding, biases = (logit.of_vector(c)[0] for c in (activations["embedding"][0][where], attention_bias))
        parts = torch.stack([dla.flatten(1).sum(1) for dla in (embedding, heads[0], mlps[0], biases)], 1)
        self._check_sum(parts, logit.value)
        parts[:, -1] += bias.cpu()
        total = logit.value + bias.cpu()

        keep, layers = where.any(1), {"layer": range(self.model.n_layers)}
        totals = {"logit": total, "positive": total.sign().clamp(min=0) + 0 * total, "count": torch.ones_like(total)}
        count = where.sum(1, keepdim=True)
        if self.split:
            blocks = [self.blocks[layer] for layer in self.split.layers]
            self.split.observe(batch, where, logit, list(zip(blocks, activations["neurons"], strict=True)))
        rows = {}
        if self.added:
            added = _stack([logit.of_vector(activations[added_name(block.layer)][0][where]) for block in self.blocks])
            rows[ADDED_NEURONS] = batch.frame(layers, _sums(batch, where, *(x[..., 0] for x in added)), keep)
        return rows | {
            "heads": batch.frame(layers | {"head": range(self.model.n_heads)}, _sums(batch, where, *heads), keep),
            "mlps": batch.frame(layers, _sums(batch, where, *(x[..., 0] for x in mlps)), keep),
            "parts": batch.frame({"part": _PARTS}, {"dla": batch.sum_rows(parts, where), "count": count}, keep),
            "totals": batch.frame({}, {name: batch.sum_rows(x, where) for name, x in totals.items()}, keep),
        }

    def revisit(self) -> Iterable[Rows]:
        for means in self.split.means.values() if self.split else ():
            means.finish()
        return ()

    def _check_sum(self, parts: Float[Tensor, "token part"], logit: Float[Tensor, " token"]) -> None:
        """Refuse a hook that writes into the stream: heads would be credited with output that never arrived."""
        finite = logit.isfinite()  # A token at which the model itself overflows is reported, not refused.
        miss, size = ((parts.sum(1) - logit).abs().where(finite, 0).sum(), parts.abs().sum(1).where(finite, 0).sum())
        if not miss <= max(1e-4, 8 * rounding(torch.float32, self.model.device)) * size:
            hooks = ", ".join(self.model.hooked) or "a module"
            raise NormscopeError(
                f"The heads, MLPs and embedding do not add up to the logit, so a hook on {hooks} changes the residual "
                "stream outside them. Remove it, or move it to attn.hook_z or hook_mlp_out."
            )

    def _each_prompt(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        parts = [sample.restrict(sample[f"{kind}s"]).assign(component=kind) for kind in ("head", "mlp")]
        effects = pd.concat(parts).sort_values("unit", kind="stable", ignore_index=True).astype({"head": "Int64"})
        tables = {
            "effects": effects[["unit", "component", *BY_HEAD, "dla", "direct_effect"]],
            "pairs": sample.restrict(sample["totals"])[["unit", "logit"]],
        }
        return {name: table.rename(columns={"unit": "pair"}) for name, table in tables.items()}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        columns = {"nmae": DLA_ERROR, "dla": ratio("dla", "count"), "direct_effect": ratio("direct_effect", "count")}
        parts = sample.table("parts", ["part"], dla=columns["dla"]).set_index("part").loc[_PARTS].reset_index()
        layers = [
            sample.table(stats, ["layer"], nmae=DLA_ERROR).assign(component=label)
            for stats, label in (("heads", "Heads"), ("mlps", "MLPs"))
        ]
        tables = self._each_prompt(sample) if self.target == "answer" else {}
        tables |= self.split.tables(sample) if self.split else {}
        if self.added:
            tables[ADDED_NEURONS] = sample.table(ADDED_NEURONS, ["layer"], **columns).assign(basis="built in")
        return tables | {
            "heads": sample.table("heads", BY_HEAD, **columns),
            "mlps": sample.table("mlps", ["layer"], **columns),
            "layers": pd.concat(layers, ignore_index=True),
            "parts": parts,
        }
