"""Path patching, as Wang et al. define it (arXiv 2211.00593).

1. Replace one sender's output, and hold every other head at its clean output. MLPs and norms are computed again.
2. Record what the receivers read in that run.
3. Run the clean prompt with only those inputs replaced.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.runs import GraphRuns, Rows
from interp.circuits.split_layers import ByHead, mlp_output
from interp.models.architecture.block import Residual
from interp.patching.metrics import Score


def _recorded(runs: GraphRuns, first: int, last: int, pair: Rows, sender: Rows) -> dict[int, Residual]:
    """Entries `first` to `last` of the streams, with the heads held. The senders all reach entry `first` first."""
    columns = runs.needed(last // 2 - 1)  # MLPs mix no positions, so the logits need only those that are read.
    change, visitor, streams = runs.changes[sender, pair, columns], runs.visitor(pair), {}
    for entry in range(first, last + 1):
        streams[entry] = runs.clean_streams[entry][pair, columns] + change
        if entry % 2 and entry < last:
            layer = entry // 2
            output = mlp_output(runs.blocks[layer], streams[entry], visitor)
            change = change + output - runs.clean.sites["mlp_out", layer][pair, columns]
    return streams


def _patched(runs: GraphRuns, pair: Rows, recorded: dict[int, Residual]) -> Residual:
    """The final residual, when each receiver in `recorded` reads that in place of the stream."""
    graph = runs.graph
    if len(graph.receivers) - 1 in recorded:
        return recorded[len(graph.receivers) - 1]

    def read(receivers: slice, x: ByHead) -> ByHead:
        numbers = range(receivers.start, receivers.stop)
        return torch.stack([recorded.get(number, x[0]) for number in numbers]) if recorded.keys() & numbers else x

    layers = {int(graph.streams[receiver]) // 2 for receiver in recorded}
    return runs.resume(min(layers), runs.clean.inputs[min(layers)][pair], runs.visitor(pair), layers, read)


def path_effects(runs: GraphRuns, score: Score, receivers: Sequence[int]) -> Float[Tensor, "pair sender"]:
    """Each sender's effect through the receivers. It is zero for a sender that comes after them all."""
    graph, unpatched = runs.graph, score(runs.clean.final, runs.everyone)
    effects = unpatched.new_zeros(len(runs.pairs), len(graph.senders))
    entries = {receiver: int(graph.streams[receiver]) for receiver in receivers}
    reached = torch.as_tensor(graph.streams[graph.exists.argmax(0)], device=runs.device)  # By each sender, first.
    last = max(entries.values())
    for first in reached[reached <= last].unique().tolist():
        every = torch.cartesian_prod(runs.everyone, (reached == first).nonzero()[:, 0])
        for pair, sender in (rows.T for rows in runs.batched(every)):
            streams = _recorded(runs, first, last, pair, sender)
            residual = _patched(runs, pair, {number: streams[at] for number, at in entries.items() if at >= first})
            effects[pair, sender] = score(runs.final(residual, runs.visitor(pair)), pair) - unpatched[pair]
    return effects
