"""The clean run of a group of pairs and its replacement, with the steps that every pass over the graph shares."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.graph import PARTS, Graph
from interp.circuits.split_layers import (
    ByHead,
    ChangedPass,
    Heads,
    attention_output,
    head_changes,
    mlp_output,
    read_by_heads,
    shared_heads,
)
from interp.models.architecture.attention import Flat, KeyValues
from interp.models.architecture.block import Block, Residual, Visitor
from interp.patching.metrics import Final, MetricFunction, Score
from interp.patching.partial_passes import PartialPassPatcher

Rows = Int[Tensor, " row"]
#: The sites whose replacements give every sender's.
SENDING = ("resid_pre", "z", "mlp_out")
#: Given some receivers' numbers and a copy of the stream for each, returns what they read.
Reader = Callable[[slice, ByHead], ByHead]


class GraphRuns:
    """A row of a changed pass is a run of one of the patcher's pairs, and `pair` says which."""

    def __init__(self, patcher: PartialPassPatcher, graph: Graph) -> None:
        self.patcher, self.graph, self.blocks, self.pairs = patcher, graph, patcher.blocks, patcher.pairs
        self.device, self.reads = patcher.model.device, patcher.layout.reads
        self.everyone = torch.arange(len(self.pairs), device=self.device)
        self.all_heads = torch.arange(graph.n_heads, device=self.device)
        self.clean = patcher.run(patcher.embedded["clean"], (*SENDING, *PARTS, "attn_out", "resid_post"))
        self.source = patcher.replacing(self.clean, SENDING)

    def score(self, metric: str | MetricFunction, reference: Final) -> Score:
        """The metric for these pairs. `kl` is measured from `reference`."""
        return Score(metric, self.patcher.model.unembed, self.pairs, reference)

    def visitor(self, pair: Rows | slice = slice(None)) -> ChangedPass:
        return ChangedPass(self.clean.scales, pair)

    def batched(self, rows: Rows) -> tuple[Rows, ...]:
        """Rows in batches of the patcher's size. Each row also copies its earlier keys, which bounds long prompts."""
        most = max(1, min(self.patcher.budget // self.patcher.width, 16 * self.patcher.budget // self.patcher.length))
        return rows.tensor_split(-(-len(rows) // most)) if len(rows) else ()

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

    def _streams(self, start: Residual, branches: Iterator[Residual]) -> list[Residual]:
        """What each layer's heads and MLP read, in turn, and then the logits."""
        streams = [start]
        for attn_out, mlp_out in zip(branches, branches, strict=True):
            pre, mid = streams[-1], streams[-1] + attn_out
            streams += [pre if self.graph.parallel else mid, mid + mlp_out]
        return streams

    @cached_property
    def clean_streams(self) -> list[Residual]:
        """Layer n's heads read entry 2n, its MLP entry 2n + 1, and the logits the last."""
        sites, layers = self.clean.sites, range(self.graph.n_layers)
        return self._streams(sites["resid_pre", 0], (sites[s, n] for n in layers for s in ("attn_out", "mlp_out")))

    @cached_property
    def replaced_streams(self) -> list[Residual]:
        """The same entries as `clean_streams`, with every sender replaced."""
        sites = self.source.sites
        by_layer = (
            (attention_output(b, sites["z", b.layer], Visitor()), sites["mlp_out", b.layer]) for b in self.blocks
        )
        return self._streams(sites["resid_pre", 0], (output for outputs in by_layer for output in outputs))

    @property
    def replaced_final(self) -> Final:
        """The final norm's output in the corrupt run, or with every sender replaced by a constant."""
        if self.patcher.replacement.from_prompt:
            return self.source.final
        return self.patcher.ln_final(self.replaced_streams[-1][:, -self.reads :])

    def final(self, x: Residual, visitor: Visitor) -> Final:
        return visitor.step("ln_final", 0, self.patcher.ln_final, x[:, -self.reads :])

    def _past(self, layer: int, pair: Rows | slice, heads: Heads | slice = slice(None)) -> KeyValues:
        prefix = self.patcher.prefix[layer]
        return KeyValues(*(kept[:, heads][pair] for kept in (prefix.keys, prefix.values) if kept is not None))

    def attend(self, block: Block, pair: Rows | slice, heads: Heads, q: Flat, k: Flat, v: Flat) -> Flat:
        """Some heads' z, from their own q, k and v."""
        past = self._past(block.layer, pair, shared_heads(block, "k", heads))
        return block.attend(self.patcher.attention.part(pair, self.patcher.width), past)(q, k, v)

    def _split_layer(self, block: Block, x: Residual, visitor: ChangedPass, read: Reader) -> Residual:
        readers, heads, projected = self.graph.readers_at(block.layer), self.all_heads, []
        for part, start in zip(PARTS, range(readers.start, readers.stop, len(heads)), strict=True):
            own = read(slice(start, start + len(heads)), x.expand(len(heads), *x.shape))
            projected.append(read_by_heads(block, part, own, heads, visitor))
        mid = x + attention_output(block, self.attend(block, visitor.rows, heads, *projected), visitor)
        own = read(slice(readers.stop, readers.stop + 1), (x if self.graph.parallel else mid)[None])[0]
        return mid + mlp_output(block, own, visitor)

    def resume(
        self, layer: int, x: Residual, visitor: ChangedPass, split: Container[int] = (), read: Reader = lambda _, x: x
    ) -> Residual:
        """Run from `layer` to the final residual. In the layers of `split`, receivers' inputs go through `read`."""
        inputs = self.patcher.attention.part(visitor.rows, self.patcher.width)
        for block in self.blocks[layer:]:
            if block.layer in split:
                x = self._split_layer(block, x, visitor, read)
            else:
                x = block(
                    x, inputs, self._past(block.layer, visitor.rows), visitor, self.reads * (block is self.blocks[-1])
                )
        return x[:, -self.reads :]

    def after_attention(self, layer: int, attn_out: Residual, visitor: ChangedPass) -> Residual:
        """The final residual, when a layer's attention adds `attn_out`, in the `needed` columns, to a clean stream."""
        block, rows, columns = self.blocks[layer], visitor.rows, attn_out.shape[1]
        mid = self.clean.inputs[layer][rows, -columns:] + attn_out
        if self.graph.parallel:
            mlp_out = self.clean.sites["mlp_out", layer][rows, -columns:]
        else:
            mlp_out = mlp_output(block, mid, visitor)
        return self.resume(layer + 1, mid + visitor.site("mlp_out", layer, mlp_out), visitor)

    def needed(self, layer: int) -> slice:
        """The columns of a layer's output that can reach the metric."""
        return slice(-self.reads, None) if layer == self.graph.n_layers - 1 else slice(None)
