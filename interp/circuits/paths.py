"""Path patching, as Wang et al. define it (arXiv 2211.00593).

1. Replace one sender's output, and hold every other head at its clean output. MLPs and norms are computed again.
2. Record what the receivers read in that run.
3. Run the clean prompt with only those inputs replaced.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.by_head import ByHead
from interp.circuits.runs import GraphRuns, KnownOutputs, SplitReceivers
from interp.models.architecture.block import Residual
from interp.patching.metrics import Index, Score


def _recorded(runs: GraphRuns, branch: int, last: int, pair: Index, sender: Index) -> dict[int, Residual]:
    """The streams up to entry `last`, with the heads held. The senders' branch reads the entry `branch`, or is -1."""
    columns = runs.needed(last // 2 - 1)  # MLPs mix no positions, so the logits need only those that are read.
    (layer, is_mlp), sites, change = divmod(max(branch, 0), 2), runs.clean.sites, runs.changes[sender, pair, columns]
    blocks, x, streams = (
        runs.blocks[layer : last // 2 + 1],
        runs.clean.inputs[layer][pair, columns],
        dict[int, Residual](),
    )
    held = [("attn_out", block.layer) for block in blocks] + [("mlp_out", last // 2)] * (last < 2 * runs.graph.n_layers)
    known = {key: sites[key][pair, columns] for key in held}
    if branch < 0:
        x = x + change
    else:
        key = ("mlp_out" if is_mlp else "attn_out", layer)
        known[key] = sites[key][pair, columns] + change
    end = runs.through(blocks, x, KnownOutputs(runs.clean.record, pair, known, streams), whole=True)
    return streams | {2 * runs.graph.n_layers: end}


def _patched(runs: GraphRuns, pair: Index, recorded: dict[int, Residual]) -> Residual:
    """The final residual, when each receiver in `recorded` reads that in place of the stream."""
    graph = runs.graph
    if len(graph.receivers) - 1 in recorded:
        return recorded[len(graph.receivers) - 1]

    def read(receivers: slice, x: ByHead) -> ByHead:
        numbers = range(receivers.start, receivers.stop)
        if not recorded.keys() & numbers:
            return x
        return torch.stack([recorded.get(number, x[0])[:, -x.shape[2] :] for number in numbers])

    layers = {int(graph.streams[receiver]) // 2 for receiver in recorded}
    return runs.resume(min(layers), SplitReceivers(runs.clean.record, pair, runs, layers, read))


def path_effects(runs: GraphRuns, score: Score, receivers: Sequence[int]) -> Float[Tensor, "pair sender"]:
    """Each sender's effect through the receivers. It is zero for a sender that comes after them all."""
    graph, unpatched = runs.graph, score(runs.clean.final, runs.everyone)
    effects = unpatched.new_zeros(len(runs.pairs), len(graph.senders))
    entries = {receiver: int(graph.streams[receiver]) for receiver in receivers}
    branches = torch.as_tensor(
        [-1, *graph.streams[np.unique(graph.owners, return_index=True)[1][:-1]]], device=runs.device
    )
    for branch in branches.unique().tolist():
        senders = (branches == branch).nonzero()[:, 0]
        reached = {number: entry for number, entry in entries.items() if graph.exists[number, int(senders[0])]}
        for pair, sender in (rows.T for rows in runs.batched(torch.cartesian_prod(runs.everyone, senders)) if reached):
            streams = _recorded(runs, branch, max(reached.values()), pair, sender)
            residual = _patched(runs, pair, {number: streams[entry] for number, entry in reached.items()})
            effects[pair, sender] = score(runs.final(residual, runs.visitor(pair)), pair) - unpatched[pair]
    return effects
