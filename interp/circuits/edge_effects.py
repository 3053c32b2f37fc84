"""The exact effect of replacing one edge, at every position: f(x + Δ) − f(x), where only one receiver reads the change.

Each row of a batch is one edge of one pair, and joins the batch at its receiver's layer. A few scattered edges
therefore cost no more each than a whole sweep's.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.graph import PARTS
from interp.circuits.runs import GraphRuns
from interp.models.architecture.attention import AttentionInputs, Flat, KeyValues
from interp.models.architecture.block import Block, Residual
from interp.models.architecture.changed_norms import ChangedPass
from interp.patching.metrics import Index, Score


@dataclass
class _OneEdgeEach(ChangedPass):
    """Each row has one edge replaced. The rows are in order of `stream`, their entry in `Graph.streams`."""

    rows: Index
    runs: GraphRuns
    sender: Index
    receiver: Index
    stream: Index

    def _joining(self, layer: int) -> tuple[int, int]:
        """The first row whose receiver is a head of this layer, and the first whose receiver is its MLP."""
        return int((self.stream < 2 * layer).sum()), int((self.stream <= 2 * layer).sum())

    def _z(self, block: Block, rows: slice) -> Flat:
        """The layer's z in rows whose receiver is one of its heads."""
        runs, layer, pair = self.runs, block.layer, self.rows[rows]
        reader, n_heads = self.receiver[rows] - runs.graph.readers_at(layer).start, runs.graph.n_heads
        z = runs.clean.sites["z", layer][pair, runs.needed(layer)].unflatten(-1, (n_heads, -1))
        for part in (reader // n_heads).unique().tolist():
            own = (reader // n_heads == part).nonzero()[:, 0]
            # Edges from one sender into several heads share the work.
            inputs, which = (self.sender[rows][own] * len(runs.pairs) + pair[own]).unique(return_inverse=True)
            senders, pairs, head = inputs // len(runs.pairs), inputs % len(runs.pairs), reader[own] % n_heads
            x = runs.clean.inputs[layer][pairs] + runs.changes[senders, pairs]
            (changed,) = runs.changed_z(block, pairs, x, PARTS[part])
            z[own, :, head] = changed.unflatten(-1, (n_heads, -1))[which, :, head]
        return z.flatten(2)

    def attention(self, block: Block, x: Residual, inputs: AttentionInputs, past: KeyValues, last: int) -> Residual:
        runs, (heads, mlps) = self.runs, self._joining(block.layer)
        if heads == len(x):
            return super().attention(block, x, inputs, past, last)
        outputs = []
        if heads:
            earlier = KeyValues(*(kept[:heads] for kept in (past.keys, past.values) if kept is not None))
            own, visitor = inputs.part(slice(heads), x.shape[1]), runs.visitor(self.rows[:heads])
            outputs.append(block.attention(x[:heads], own, earlier, visitor, last))
        if mlps > heads:
            z = self._z(block, slice(heads, mlps))
            outputs.append(block.attention_output(z, runs.visitor(self.rows[heads:mlps])))
        clean = runs.clean.sites["attn_out", block.layer][self.rows[mlps:], runs.needed(block.layer)]
        return torch.cat([*outputs, clean])

    def mlp(self, block: Block, x: Residual) -> Residual:
        runs, (heads, mlps), needed = self.runs, self._joining(block.layer), self.runs.needed(block.layer)
        if mlps < len(x):
            x = torch.cat([x[:mlps], x[mlps:] + runs.changes[self.sender[mlps:], self.rows[mlps:], needed]])
        if heads == mlps or not runs.graph.parallel:
            return super().mlp(block, x)
        # A parallel block's MLP does not read its own heads, so an edge into one of them leaves it clean.
        output, changed = runs.clean.sites["mlp_out", block.layer][self.rows, needed], self.stream != 2 * block.layer
        if changed.any():
            output[changed] = block.mlp(x[changed], runs.visitor(self.rows[changed]))
        return output


def _final_residual(runs: GraphRuns, pair: Index, sender: Index, receiver: Index, stream: Index) -> Residual:
    """What the logits read in each row, in the columns that the metric reads. The rows are in order of `stream`."""
    x, read = runs.clean.inputs[0][:0], slice(-runs.reads, None)
    for block in runs.blocks[int(stream[0]) // 2 :]:
        rows = slice(int((stream // 2 <= block.layer).sum()))
        if rows.stop > len(x):
            x = torch.cat([x, runs.clean.inputs[block.layer][pair[len(x) : rows.stop]]])
        visitor = _OneEdgeEach(runs.clean.record, pair[rows], runs, sender[rows], receiver[rows], stream[rows])
        x = runs.through([block], x, visitor)
    sender, pair = sender[len(x) :], pair[len(x) :]  # The edges into the logits.
    return torch.cat([x[:, read], runs.clean_streams[-1][pair, read] + runs.changes[sender, pair, read]])


def exact_effects(runs: GraphRuns, score: Score, pair: Index, edge: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
    """The effect of each row's edge in its pair."""
    graph, unpatched = runs.graph, score(runs.clean.final, runs.everyone)
    sender, receiver = (torch.as_tensor(ends, device=runs.device)[edge] for ends in graph.ends)
    stream = torch.as_tensor(graph.streams, device=runs.device)[receiver]
    order = ((stream * len(graph.senders) + sender) * len(runs.pairs) + pair).argsort(stable=True)
    effects = unpatched.new_empty(len(edge))
    for rows in runs.batched(order):
        residual = _final_residual(runs, pair[rows], sender[rows], receiver[rows], stream[rows])
        effects[rows] = score(runs.final(residual, runs.visitor(pair[rows])), pair[rows]) - unpatched[pair[rows]]
    return effects


def rounding_error(runs: GraphRuns, score: Score) -> Float[Tensor, " pair"]:
    """Roughly what rounding alone adds to Σ |effect|, when every edge is patched.

    A run whose embeddings differ in their last digits shows the error of a whole pass. An edge has a part of a pass.
    """
    start, visitor = runs.clean.inputs[0], runs.visitor(runs.everyone)
    nudged = (start * (1 + steps * torch.finfo(start.dtype).eps) for steps in (-4, -2, 2, 4))
    scores = [score(runs.final(runs.through(runs.blocks, x, visitor), visitor), runs.everyone) for x in nudged]
    changes = torch.stack(scores) - score(runs.clean.final, runs.everyone)
    return changes.abs().mean(0) * runs.graph.depth_after.sum()
