"""One pass with any set of edges kept and all the others replaced.

With z a sender's output in this pass and r its replacement, a receiver reads the stream of replacements plus z − r for
each edge that is kept. A sender with no kept edge is read by nothing, and so is not computed.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.graph import PARTS
from interp.circuits.runs import GraphRuns
from interp.circuits.split_layers import ByHead, Heads, head_changes, mlp_output, read_by_heads, through_W_O
from interp.patching.metrics import Final


def masked_final(
    runs: GraphRuns,
    keep: Bool[Tensor, "#pair receiver sender"],
    at: Bool[Tensor, "sender pair column"] | None = None,
) -> Final:
    """The final norm's output. With `at`, a sender is kept only in those columns."""
    graph, visitor, streams, source = runs.graph, runs.visitor(), runs.replaced_streams, runs.source.sites
    wanted = keep.any(0).any(0)
    senders = wanted.nonzero()[:, 0]
    keep, slots = keep[:, :, senders].to(streams[0]), [0, *wanted.cumsum(0).tolist()]
    sent = streams[0].new_empty(len(senders), *streams[0].shape)  # z − r

    def send(first: int, last: int, changes: Float[Tensor, "sender pair column d_model"]) -> None:
        own = slice(slots[first], slots[last])
        sent[own] = changes if at is None else changes * at[senders[own], :, :, None]

    def read(first: int, offsets: Heads) -> ByHead:
        count, stream = slots[graph.upstream[first]], streams[graph.streams[first]]
        kept = keep[:, first + offsets, :count].expand(len(stream), -1, -1)
        total = torch.baddbmm(stream.flatten(1)[:, None], kept, sent[:count].flatten(2).transpose(0, 1))
        return total.transpose(0, 1).unflatten(2, stream.shape[1:])

    one = runs.all_heads[:1]
    if wanted[0]:
        send(0, 1, (runs.clean.inputs[0] - source["resid_pre", 0])[None])
    for block in runs.blocks:
        own, readers = graph.heads_at(block.layer), graph.readers_at(block.layer)
        if len(kept_heads := runs.all_heads[wanted[own]]):
            # A norm after attention divides each head by the σ of them all.
            heads = runs.all_heads if block.architecture.normed_outputs else kept_heads
            starts = zip(PARTS, range(readers.start, readers.stop, graph.n_heads), strict=True)
            inputs = (read_by_heads(block, part, read(start, heads), heads, visitor) for part, start in starts)
            z, replaced = runs.attend(block, visitor.rows, heads, *inputs), source["z", block.layer]
            if block.architecture.normed_outputs:
                changes = head_changes(block, z, replaced, visitor)[kept_heads]
            else:
                by_head = z.unflatten(-1, (len(heads), -1)) - replaced.unflatten(-1, (graph.n_heads, -1))[:, :, heads]
                changes = through_W_O(block, by_head, heads)
            send(own.start, own.stop, changes)
        if wanted[own.stop]:
            output = mlp_output(block, read(readers.stop, one)[0], visitor)
            send(own.stop, own.stop + 1, (output - source["mlp_out", block.layer])[None])
    return runs.final(read(len(graph.receivers) - 1, one)[0], visitor)
