"""One pass with any set of edges kept and all the others replaced.

With z a sender's output in this pass and r its replacement, a receiver reads the stream of replacements plus z − r for
each edge that is kept. A sender with no kept edge is read by nothing, and so is not computed.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.by_head import ByHead, HeadIndex, head_changes, read_by_heads, through_W_O
from interp.circuits.graph import PARTS
from interp.circuits.runs import GraphRuns
from interp.models.architecture.attention import AttentionInputs, KeyValues
from interp.models.architecture.block import Block, Residual
from interp.models.architecture.changed_norms import ChangedPass
from interp.patching.metrics import Final

Kept = Bool[Tensor, "#pair receiver sender"]
KeptColumns = Bool[Tensor, "sender pair column"]


class _Masked(ChangedPass):
    """Each branch adds its replacement to the stream, and what its kept senders differ by goes to `sent`."""

    def __init__(self, runs: GraphRuns, keep: Kept, at: KeptColumns | None) -> None:
        super().__init__(runs.clean.record, slice(None))
        self.runs, self.graph, self.at, self.wanted = runs, runs.graph, at, keep.any(0).any(0)
        self.senders, self.slots = self.wanted.nonzero()[:, 0], [0, *self.wanted.cumsum(0).tolist()]
        like = runs.clean.inputs[0]
        self.keep, self.sent = keep[:, :, self.senders].to(like), like.new_empty(len(self.senders), *like.shape)

    def send(self, first: int, last: int, changes: Float[Tensor, "sender pair column d_model"]) -> None:
        own = slice(self.slots[first], self.slots[last])
        self.sent[own] = changes if self.at is None else changes * self.at[self.senders[own], :, :, None]

    def read(self, stream: Residual, first: int, offsets: HeadIndex | None = None) -> ByHead:
        """What the receivers `first + offsets` read, or the one receiver `first`."""
        count = self.slots[self.graph.upstream[first]]
        kept = self.keep[:, [first] if offsets is None else first + offsets, :count].expand(len(stream), -1, -1)
        total = torch.baddbmm(stream.flatten(1)[:, None], kept, self.sent[:count].flatten(2).transpose(0, 1))
        return total.transpose(0, 1).unflatten(2, stream.shape[1:])

    def attention(self, block: Block, x: Residual, inputs: AttentionInputs, past: KeyValues, last: int) -> Residual:
        runs, graph, normed = self.runs, self.graph, block.architecture.normed_outputs
        own, readers = graph.heads_at(block.layer), graph.readers_at(block.layer)
        if len(kept := runs.all_heads[self.wanted[own]]):
            heads = runs.all_heads if normed else kept  # A norm after attention divides each head by the σ of them all.
            starts = zip(PARTS, range(readers.start, readers.stop, graph.n_heads), strict=True)
            projected = (read_by_heads(block, part, self.read(x, start, heads), heads, self) for part, start in starts)
            z, replaced = runs.attend(block, self.rows, heads, *projected), runs.source.sites["z", block.layer]
            if normed:
                changes = head_changes(block, z, replaced, self)[kept]
            else:
                by_head = z.unflatten(-1, (len(heads), -1)) - replaced.unflatten(-1, (graph.n_heads, -1))[:, :, heads]
                changes = through_W_O(block, by_head, heads)
            self.send(own.start, own.stop, changes)
        return runs.replaced_outputs["attn_out", block.layer]

    def mlp(self, block: Block, x: Residual) -> Residual:
        sender, replaced = self.graph.heads_at(block.layer).stop, self.runs.replaced_outputs["mlp_out", block.layer]
        if self.wanted[sender]:
            output = block.mlp(self.read(x, self.graph.readers_at(block.layer).stop)[0], self)
            self.send(sender, sender + 1, (output - replaced)[None])
        return replaced


def masked_final(runs: GraphRuns, keep: Kept, at: KeptColumns | None = None) -> Final:
    """The final norm's output. With `at`, a sender is kept only in those columns."""
    visitor, start = _Masked(runs, keep, at), runs.source.sites["resid_pre", 0]
    if visitor.wanted[0]:
        visitor.send(0, 1, (runs.clean.inputs[0] - start)[None])
    end = runs.through(runs.blocks, start, visitor, whole=True)
    return runs.final(visitor.read(end, len(runs.graph.receivers) - 1)[0], visitor)
