"""The clean run of a group of pairs and its replacement, with the steps that every pass over the graph shares."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.by_head import ByHead, HeadIndex, head_changes, normed, read_by_heads, shared_heads
from interp.circuits.graph import PARTS, Graph
from interp.models.architecture.attention import AttentionInputs, Flat, KeyValues
from interp.models.architecture.block import Block, Residual, Visitor
from interp.models.architecture.changed_norms import ChangedPass, Key, NormRecord
from interp.patching.metrics import Final, Index, MetricFunction, Score
from interp.patching.partial_passes import PartialPasses

#: The sites whose replacements give every sender's.
SENDING = ("resid_pre", "z", "mlp_out")
#: Given some receivers' numbers and a copy of the stream for each, returns what they read.
ReceiverInputs = Callable[[slice, ByHead], ByHead]


@dataclass
class KnownOutputs(ChangedPass):
    """A pass in which some branches are not computed, because their `attn_out` or `mlp_out` is known.

    `streams` has what each branch would read, by its entry in `Graph.streams`.
    """

    known: Mapping[Key, Residual] = field(default_factory=dict)
    streams: dict[int, Residual] | None = None

    def _known(self, site: str, layer: int, x: Residual, last: int) -> Residual | None:
        if self.streams is not None:
            self.streams[2 * layer + (site == "mlp_out")] = x
        return self.known[site, layer][:, -(last or x.shape[1]) :] if (site, layer) in self.known else None

    def attention(self, block: Block, x: Residual, inputs: AttentionInputs, past: KeyValues, last: int) -> Residual:
        known = self._known("attn_out", block.layer, x, last)
        return super().attention(block, x, inputs, past, last) if known is None else known

    def mlp(self, block: Block, x: Residual) -> Residual:
        known = self._known("mlp_out", block.layer, x, 0)
        return super().mlp(block, x) if known is None else known


@dataclass
class SplitReceivers(ChangedPass):
    """A pass in which, in some layers, each receiver's input goes through `read`."""

    runs: "GraphRuns"
    layers: Container[int]
    read: ReceiverInputs

    def attention(self, block: Block, x: Residual, inputs: AttentionInputs, past: KeyValues, last: int) -> Residual:
        if block.layer not in self.layers:
            return super().attention(block, x, inputs, past, last)
        readers, heads, projected = self.runs.graph.readers_at(block.layer), self.runs.all_heads, []
        for part, start in zip(PARTS, range(readers.start, readers.stop, len(heads)), strict=True):
            own = self.read(slice(start, start + len(heads)), x.expand(len(heads), *x.shape))
            projected.append(read_by_heads(block, part, own, heads, self))
        return block.attention_output(self.runs.attend(block, self.rows, heads, *projected)[:, -last:], self)

    def mlp(self, block: Block, x: Residual) -> Residual:
        number = self.runs.graph.readers_at(block.layer).stop
        return super().mlp(block, self.read(slice(number, number + 1), x[None])[0] if block.layer in self.layers else x)


class GraphRuns:
    """A row of a changed pass is a run of one of the group's pairs, and `pair` says which."""

    def __init__(self, passes: PartialPasses, graph: Graph) -> None:
        self.passes, self.graph, self.blocks, self.pairs = passes, graph, passes.blocks, passes.pairs
        self.device, self.reads = passes.model.device, passes.layout.reads
        self.everyone = torch.arange(len(self.pairs), device=self.device)
        self.all_heads = torch.arange(graph.n_heads, device=self.device)
        self.clean = passes.run(passes.embedded["clean"], (*SENDING, *PARTS, "attn_out", "resid_post"))
        self.source = passes.replacing(self.clean, SENDING)

    def score(self, metric: str | MetricFunction, reference: Final) -> Score:
        """The metric for these pairs. `kl` is measured from `reference`."""
        return Score(metric, self.passes.model.unembed, self.pairs, reference)

    def visitor(self, pair: Index | slice = slice(None)) -> ChangedPass:
        return ChangedPass(self.clean.record, pair)

    @property
    def batch_rows(self) -> int:
        """The most rows in a batch. Each row also copies its earlier keys, which bounds long prompts."""
        return max(1, min(self.passes.budget // self.passes.width, 16 * self.passes.budget // self.passes.length))

    def batched(self, rows: Index) -> tuple[Index, ...]:
        return rows.tensor_split(-(-len(rows) // self.batch_rows)) if len(rows) else ()

    def head_changes(self, layer: int) -> ByHead:
        """Each head's replacement minus its clean output."""
        return head_changes(self.blocks[layer], self.source.sites["z", layer], self.clean.sites["z", layer])

    @cached_property
    def changes(self) -> Float[Tensor, "sender pair column d_model"]:
        """Each sender's replacement minus its clean output."""
        clean, source = self.clean.sites, self.source.sites
        changes = clean["resid_pre", 0].new_empty(len(self.graph.senders), *clean["resid_pre", 0].shape)
        changes[0] = source["resid_pre", 0] - clean["resid_pre", 0]
        for layer in range(self.graph.n_layers):
            heads = self.graph.heads_at(layer)
            changes[heads] = self.head_changes(layer)
            changes[heads.stop] = source["mlp_out", layer] - clean["mlp_out", layer]
        return changes

    def _streams(self, start: Residual, outputs: Mapping[Key, Residual]) -> list[Residual]:
        """What each layer's heads and MLP read, in turn, and then the logits, when every branch's output is known."""
        streams: dict[int, Residual] = {}
        end = self.through(self.blocks, start, KnownOutputs(NormRecord(), slice(None), outputs, streams), whole=True)
        return [*streams.values(), end]

    @cached_property
    def clean_streams(self) -> list[Residual]:
        """Layer n's heads read entry 2n, its MLP entry 2n + 1, and the logits the last."""
        return self._streams(self.clean.sites["resid_pre", 0], self.clean.sites)

    @cached_property
    def replaced_outputs(self) -> dict[Key, Residual]:
        """Each branch's output, with every sender replaced."""
        sites = self.source.sites
        return sites | {("attn_out", b.layer): b.attention_output(sites["z", b.layer], Visitor()) for b in self.blocks}

    @cached_property
    def replaced_residual(self) -> Residual:
        """The final residual, with every sender replaced."""
        return self._streams(self.source.sites["resid_pre", 0], self.replaced_outputs)[-1]

    @property
    def replaced_final(self) -> Final:
        """The final norm's output in the corrupt run, or with every sender replaced by a constant."""
        if self.passes.replacement.from_prompt:
            return self.source.final
        return self.passes.ln_final(self.replaced_residual[:, -self.reads :])

    def final(self, x: Residual, visitor: Visitor) -> Final:
        return visitor.step("ln_final", 0, self.passes.ln_final, x[:, -self.reads :])

    def _past(self, layer: int, pair: Index | slice, heads: HeadIndex | slice = slice(None)) -> KeyValues:
        prefix = self.passes.prefix[layer]
        return KeyValues(*(kept[:, heads][pair] for kept in (prefix.keys, prefix.values) if kept is not None))

    def attend(self, block: Block, pair: Index | slice, heads: HeadIndex, q: Flat, k: Flat, v: Flat) -> Flat:
        """Some heads' z, from their own q, k and v."""
        past = self._past(block.layer, pair, shared_heads(block, "k", heads))
        return block.attend(self.passes.attention.part(pair, self.passes.width), past)(q, k, v)

    @cached_property
    def _attended(self) -> dict[Key, Flat]:
        """The clean run's q, k and v as attention takes them."""
        sites = self.clean.sites
        return {
            (part, b.layer): normed(b, part, sites[part, b.layer], Visitor()) for b in self.blocks for part in PARTS
        }

    def changed_z(self, block: Block, pair: Index, x: Residual, parts: str) -> Iterator[Flat]:
        """For each of `parts`, a layer's z in the `needed` columns when every head's q, k or v alone reads `x`.

        A head's z depends on no other head's inputs, so this serves one edge into each of the heads.
        """
        layer, visitor, inputs = block.layer, self.visitor(pair), self.passes.attention.part(pair, self.passes.width)
        read, past = block.norm("attention", "before", x, visitor), self._past(layer, pair)
        for part in parts:
            changed = normed(block, part, visitor.project(getattr(block, part), read), visitor)
            q, k, v = (changed if other == part else self._attended[other, layer][pair] for other in PARTS)
            yield block.attend(inputs, copy.copy(past))(q[:, self.needed(layer)], k, v)

    def through(self, blocks: list[Block], x: Residual, visitor: ChangedPass, *, whole: bool = False) -> Residual:
        """The stream after `blocks`. Unless `whole`, the model's last block gives only the columns that are read."""
        inputs = self.passes.attention.part(visitor.rows, self.passes.width)
        for block in blocks:
            last = self.reads * (block is self.blocks[-1] and not whole)
            x = block(x, inputs, self._past(block.layer, visitor.rows), visitor, last)
        return x

    def resume(self, layer: int, visitor: ChangedPass) -> Residual:
        """The final residual of a pass that is the clean run's up to `layer`."""
        return self.through(self.blocks[layer:], self.clean.inputs[layer][visitor.rows], visitor)

    def needed(self, layer: int) -> slice:
        """The columns of a layer's output that can reach the metric."""
        return slice(-self.reads, None) if layer == self.graph.n_layers - 1 else slice(None)
