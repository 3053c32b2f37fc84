"""The local estimate of every edge's effect: the receiver is computed exactly, and the gradient is used from there.

    local(u → v) = (out_v(x + Δ_u) − out_v(x)) · ∂f/∂out_v

Most of the plain gradient's error arises in the receiver's own norm, softmax or activation. An edge into the logits is
exact. Where a branch writes straight to the stream, its last matrix is linear, so the gradient is taken before it: at a
head's z and at an MLP's neurons.

The estimate is a sum of many terms that largely cancel, and its error follows their size much better than it follows
the sum. An edge's risk (see `audit`) is therefore made from the terms' root sum of squares.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.circuits.graph import PARTS
from interp.circuits.linearised import linearised
from interp.circuits.runs import GraphRuns
from interp.models.architecture.attention import Flat
from interp.models.architecture.block import Block, Residual
from interp.models.architecture.changed_norms import ChangedPass, Key
from interp.patching.metrics import Index, Score

#: For each of `Linearised`'s quantities, its change through each of some receivers: the terms' sum, and their size.
Changes = Float[Tensor, "2 quantity sender pair receiver"]
#: An error is of second order in the receiver's change, and levels off where that is large.
_RISK_POWER = 1.5


@dataclass(frozen=True)
class _Output:
    """A branch's output in the clean run, with the gradient there of each of the metric's quantities."""

    clean: Float[Tensor, "pair column width"]
    slopes: Float[Tensor, "quantity pair column width"]

    def response(self, changed: Float[Tensor, "row column width"], parts: int = 1) -> Changes:
        """The first-order response to each of `parts` equal slices of `changed`, whose rows go by sender and pair."""
        change = (changed.unflatten(0, (-1, len(self.clean))) - self.clean).unflatten(-1, (parts, -1))
        found = change.new_empty(2, len(self.slopes), *change.shape[:2], parts)
        for quantity, slope in enumerate(self.slopes.unflatten(-1, (parts, -1))):
            terms = change * slope
            found[0, quantity], found[1, quantity] = terms.sum(-1).sum(2), terms.norm(dim=-1).norm(dim=2)
        return found


@dataclass
class _Handles(ChangedPass):
    sites: tuple[str, str]
    kept: dict[Key, Tensor]

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        if name in self.sites:
            self.kept[name, layer] = x
        return x


def _outputs(runs: GraphRuns, slopes: Float[Tensor, "quantity pair read d_model"]) -> dict[Key, _Output]:
    sites = ("attn_out", "mlp_out") if runs.blocks[0].architecture.normed_outputs else ("z", "mlp_post")
    visitor = _Handles(runs.clean.record, slice(None), sites, {})
    with torch.enable_grad():
        start = runs.clean.inputs[0].detach().requires_grad_()
        final = runs.final(runs.through(runs.blocks, start, visitor), visitor)
    handles = list(visitor.kept.values())
    gradients = zip(*(torch.autograd.grad(final, handles, slope, retain_graph=True) for slope in slopes), strict=True)
    return {
        key: _Output(handle.detach(), torch.stack(own))
        for key, handle, own in zip(visitor.kept, handles, gradients, strict=True)
    }


def _normed_one_head_at_a_time(runs: GraphRuns, block: Block, pair: Index, z: Flat) -> Iterator[Residual]:
    """For each head, what attention adds to the stream after its norm, when that head alone has its part of `z`."""
    clean = runs.clean.sites["z", block.layer][:, runs.needed(block.layer)]
    written, changes = block.o(clean)[pair], (z - clean[pair]).chunk(runs.graph.n_heads, -1)
    for change, W_O in zip(changes, block.W_O, strict=True):
        yield block.norm("attention", "after", written + change @ W_O, runs.visitor(pair))


def _into_heads(runs: GraphRuns, block: Block, outputs: dict[Key, _Output], pair: Index, x: Residual) -> Changes:
    changes: list[Changes] = []
    for z in runs.changed_z(block, pair, x, PARTS):
        if block.architecture.normed_outputs:
            changes += map(outputs["attn_out", block.layer].response, _normed_one_head_at_a_time(runs, block, pair, z))
        else:
            changes.append(outputs["z", block.layer].response(z, runs.graph.n_heads))
    return torch.cat(changes, -1)


def _into_mlp(runs: GraphRuns, block: Block, outputs: dict[Key, _Output], pair: Index, x: Residual) -> Changes:
    x, visitor = x[:, runs.needed(block.layer)], runs.visitor(pair)
    if block.architecture.normed_outputs:
        return outputs["mlp_out", block.layer].response(block.mlp(x, visitor))
    return outputs["mlp_post", block.layer].response(block.neurons(x, visitor))


def _changed_inputs(runs: GraphRuns, receiver: int) -> Iterator[tuple[Index, Residual]]:
    """What a receiver reads with each of its senders replaced, some senders at a time, and each row's pair."""
    stream, count = runs.clean_streams[runs.graph.streams[receiver]], len(runs.pairs)
    for changes in runs.changes[: runs.graph.upstream[receiver]].split(max(1, runs.batch_rows // count)):
        yield runs.everyone.repeat(len(changes)), (stream + changes).flatten(0, 1)


def local_estimates(runs: GraphRuns, score: Score) -> tuple[Float[Tensor, "pair edge"], Float[Tensor, "pair edge"]]:
    """Each edge's estimate, and its risk."""
    graph, metric = runs.graph, linearised(score, runs.clean.final)
    outputs, effects, sizes = _outputs(runs, metric.slopes), [], []
    for block in runs.blocks:
        readers = graph.readers_at(block.layer)
        for first, into in ((readers.start, _into_heads), (readers.stop, _into_mlp)):
            changes = torch.cat([into(runs, block, outputs, *inputs) for inputs in _changed_inputs(runs, first)], 2)
            change, size = rearrange(changes, "kind q sender pair receiver -> kind q pair (receiver sender)")
            effects.append(metric.effect(change))
            sizes.append(metric.size(size))
    last = _changed_inputs(runs, len(graph.receivers) - 1)
    patched = torch.cat([score(runs.final(x, runs.visitor(pair)), pair) for pair, x in last])
    into_logits = (patched.unflatten(0, (-1, len(runs.pairs))) - score(runs.clean.final, runs.everyone)).T
    size = torch.cat([*sizes, torch.zeros_like(into_logits)], 1)
    return torch.cat([*effects, into_logits], 1), size**_RISK_POWER * size.new_tensor(graph.depth_after)
