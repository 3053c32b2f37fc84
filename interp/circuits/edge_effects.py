"""The effect of replacing one edge, at every position: exactly, and by two estimates.

With Δ a sender's replacement minus its clean output, x a receiver's input and f the metric:

    exact        f(x + Δ) − f(x), where only that receiver reads the change
    gradient     Δ · ∂f/∂x in the clean run (EAP, arXiv 2310.10348)
    integrated   Δ · the mean of ∂f/∂x at midpoints between the two prompts' embeddings (EAP-IG, arXiv 2403.17806)

An exact pass starts at the receiver, where only that one head or MLP is computed again.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.by_head import ByHead, read_by_heads, shared_heads
from interp.circuits.graph import PARTS
from interp.circuits.runs import GraphRuns, KnownOutputs, SplitReceivers
from interp.models.architecture.attention import Flat
from interp.models.architecture.block import Residual
from interp.patching.metrics import Index, Score


def estimates(runs: GraphRuns, score: Score, estimator: str, steps: int) -> Float[Tensor, "pair edge"]:
    graph, start, changes = runs.graph, runs.passes.embedded["clean"], runs.changes
    points = [0.0] if estimator == "gradient" else [(step + 0.5) / steps for step in range(steps)]
    gradients = start.new_zeros(len(graph.receivers), *start.shape)

    def read(receivers: slice, x: ByHead) -> ByHead:
        def add(gradient: ByHead) -> None:
            gradients[receivers, :, -gradient.shape[2] :] += gradient

        x.register_hook(add)
        return x

    for along in points:
        with torch.enable_grad():
            x = (start + along * changes[0]).requires_grad_()
            visitor = SplitReceivers(runs.clean.record, slice(None), runs, range(graph.n_layers), read)
            residual = runs.through(runs.blocks, x, visitor)
            final = runs.final(residual, visitor)
            gradients[-1, :, -runs.reads :] += torch.autograd.grad(final, [residual, x], score.slope(final))[0]

    # Neighbouring receivers that read the same senders share one product.
    upstream, counts = torch.tensor(graph.upstream).unique_consecutive(return_counts=True)
    by_pair = changes.flatten(2).permute(1, 2, 0)
    products = [
        (own.flatten(2).transpose(0, 1) @ by_pair[:, :, :senders]).flatten(1)
        for senders, own in zip(upstream.tolist(), gradients.split(counts.tolist()), strict=True)
    ]
    return torch.cat(products, 1) / len(points)


def _clean_inputs(runs: GraphRuns, layer: int) -> dict[str, Float[Tensor, "pair column head d_head"]]:
    """A layer's q, k and v as attention takes them."""
    block, sites, visitor = runs.blocks[layer], runs.clean.sites, runs.visitor()
    q, k = (block.norm("attention", part, sites[part, layer], visitor) for part in ("q", "k"))
    flat = {"q": q, "k": k, "v": sites["v", layer]}
    return {part: x.unflatten(-1, (-1, block.architecture.d_head)) for part, x in flat.items()}


def _changed_z(runs: GraphRuns, layer: int, pair: Index, reader: Index, x: Residual) -> Flat:
    """A layer's z, when in each row one of its q, k and v receivers reads `x`. The rows are in order of `reader`."""
    block, clean, start = runs.blocks[layer], _clean_inputs(runs, layer), 0
    z = runs.clean.sites["z", layer][pair].unflatten(-1, (runs.graph.n_heads, -1))
    readers, counts = reader.unique_consecutive(return_counts=True)
    for number, count in zip(readers.tolist(), counts.tolist(), strict=True):
        rows, start = slice(start, start + count), start + count
        index, head = divmod(number, runs.graph.n_heads)
        heads = runs.all_heads[head : head + 1]
        inputs = {part: clean[part][:, :, shared_heads(block, part, heads)][pair[rows], :, 0] for part in PARTS}
        inputs[PARTS[index]] = read_by_heads(block, PARTS[index], x[None, rows], heads, runs.visitor(pair[rows]))
        z[rows, :, head] = runs.attend(block, pair[rows], heads, **inputs)
    return z.flatten(2)


def _final_residual(runs: GraphRuns, stream: int, pair: Index, sender: Index, receiver: Index) -> Residual:
    """`stream` is the entry of `GraphRuns.clean_streams` that all these receivers read."""
    (layer, is_mlp), visitor = divmod(stream, 2), runs.visitor(pair)
    x = runs.clean_streams[stream][pair] + runs.changes[sender, pair]
    if layer == runs.graph.n_layers:
        return x
    block, needed = runs.blocks[layer], runs.needed(layer)
    if is_mlp:
        known = runs.with_outputs(layer, pair, mlp_out=block.mlp(x[:, needed], visitor))
    else:
        z = _changed_z(runs, layer, pair, receiver - runs.graph.readers_at(layer).start, x)
        known = runs.with_outputs(layer, pair, attn_out=block.attention_output(z[:, needed], visitor))
    return runs.resume(layer, KnownOutputs(visitor.record, pair, known))


def exact_effects(runs: GraphRuns, score: Score, pair: Index, edge: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
    """The effect of each row's edge in its pair."""
    graph, unpatched = runs.graph, score(runs.clean.final, runs.everyone)
    sender, receiver = (torch.as_tensor(ends, device=runs.device)[edge] for ends in graph.ends)
    stream, order = torch.as_tensor(graph.streams, device=runs.device)[receiver], edge.argsort(stable=True)
    effects = unpatched.new_empty(len(edge))
    for entry in stream.unique().tolist():
        for rows in runs.batched(order[stream[order] == entry]):
            residual = _final_residual(runs, entry, pair[rows], sender[rows], receiver[rows])
            effects[rows] = score(runs.final(residual, runs.visitor(pair[rows])), pair[rows]) - unpatched[pair[rows]]
    return effects
