"""Patching that computes only what a patch can change.

- The tokens before a pair's first difference are run once, and only their keys and values are kept.
- A patched pass starts at its own position, on the keys and values of the unpatched run before it.
- Tokens at which a patched stream equals the source run's take that run's keys and values, and are not run again.
- Passes that start at one position share a batch, across cells and pairs. Each joins it at its own layer.
- The last block runs only at the positions that the metric reads.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Unit
from interp.models.architecture.attention import AttentionInputs, Flat, KeyValues, RerunKeyValues
from interp.models.architecture.block import Block, Normalise, Residual, Step, Visitor
from interp.models.architecture.changed_norms import ChangedPass, NormMode, NormRecord
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import LinearMap
from interp.models.lens.model import Model
from interp.models.lens.packed_blocks import blocks_of
from interp.patching.metrics import Final
from interp.patching.passes import ChangedRows, Passes, Recording
from interp.patching.replacement import Replacement
from interp.patching.sites import Patches

_PADDING = -1


@dataclass
class _Recorder(Visitor):
    run: Recording
    sites: Collection[str]
    relevance: bool
    steps: bool
    untouched: Recording | None

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map(x)  # One kernel with and without gradients, so that equal inputs give equal activations.

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        if name in self.sites:
            self.run.sites[name, layer] = x.detach()
            if x.requires_grad:
                self.run.handles[name, layer] = x
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        if self.steps:
            self.run.steps[name, layer] = tuple(x.detach() for x in inputs)
        if self.untouched:
            step = self.untouched.record.changed((name, layer), step, slice(None), inputs[0].shape[1])
        else:
            step = self.run.record.recording((name, layer), step, inputs[0])
        return step.relevance(*inputs) if self.relevance else step(*inputs)


@dataclass
class _Editor(Visitor):
    base: Recording
    source: Recording
    patches: ChangedRows
    linear: Collection[str]
    architecture: Architecture

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        return self.patches.apply(self.architecture, (name, layer), self.source, x)

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        pair = self.patches.pair[: len(inputs[0])]
        step = self.base.record.changed((name, layer), step, pair, inputs[0].shape[1])
        if step.kind not in self.linear:
            return step(*inputs)
        about = tuple(x0[pair, -x.shape[1] :] for x0, x in zip(self.base.steps[name, layer], inputs, strict=True))
        value, change, *_ = torch.func.jvp(step, about, tuple(x - x0 for x0, x in zip(about, inputs, strict=True)))
        return value + change


class _SharedStarts(Visitor):
    """Runs a token through the matrices once, however many rows agree up to it. Rows are padded on the left."""

    def __init__(self, starts: Sequence[Sequence[int]], columns: int, device: torch.device) -> None:
        nodes: dict[tuple[int, int], int] = {}  # A tree: from a token and the node before it, to the token's node.
        places, paths = dict[int, int](), list[int]()
        for start in starts:
            node = _PADDING
            for token in [_PADDING] * (columns - len(start)) + [*start]:
                node = nodes.setdefault((node, token), len(nodes))
                places.setdefault(node, len(paths))
                paths.append(node)
                node = _PADDING if token == _PADDING else node
        self.node, self.place = (torch.tensor(x, device=device) for x in (paths, [*places.values()]))

    def _once(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if x.shape[:2].numel() != len(self.node):  # The last block's last column.
            return function(x)
        distinct = function(x.flatten(0, 1).index_select(0, self.place)[None])[0]
        return distinct.index_select(0, self.node).unflatten(0, x.shape[:2])

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return self._once(linear_map.without_gradient, x)

    def mlp(self, block: Block, x: Residual) -> Residual:
        return self._once(lambda distinct: block.mlp(distinct, Visitor()), x)


class PartialPasses(Passes):
    causal = True

    def __init__(
        self,
        model: Model,
        pairs: Sequence[Unit],
        metric: object = "logit_difference",
        replacement: Replacement | None = None,
        norms: NormMode = "live",
    ) -> None:
        super().__init__(model, pairs, metric, replacement, norms)
        self.blocks, self.ln_final = blocks_of(model), Normalise(model.final_norm)
        changed = torch.tensor([self.replacement.changed(pair) for pair in pairs], device=model.device)
        self.length, self.width = self.layout.length, int(changed.max()) + self.layout.tail
        self.first, shared = changed.max() - changed, self.length - self.width
        self.prefix = self._prefix(shared) if shared else [KeyValues() for _ in self.blocks]
        self.embedded = {name: x[:, shared:] for name, x in self.embedded.items()}
        self.attention = self.attention.part(slice(None), self.width)

    def _prefix(self, shared: int) -> list[KeyValues]:
        """Each layer's keys and values in the first `shared` columns. Pairs that start alike share the work."""
        starts = [tuple(pair.tokens[: max(0, len(pair.tokens) - self.layout.prompt + shared)]) for pair in self.pairs]
        example = {start: row for row, start in enumerate(starts)}
        number = {start: index for index, start in enumerate(example)}
        rows, kind = (self.first.new_tensor(x) for x in (list(example.values()), [number[x] for x in starts]))
        x, hidden, positions = self.embedded["clean"][rows, :shared], self.layout.hidden, self.layout.positions
        rotary = [angles[rows, :shared] for angles in self.attention.rotary]
        attention = AttentionInputs(hidden[rows, :, :shared, :shared], rotary, positions[rows, :shared])
        pasts = [KeyValues() for _ in self.blocks]
        visitor = _SharedStarts(list(example), shared, x.device)
        for block, past in zip(self.blocks, pasts, strict=True):
            x = block(x, attention, past, visitor, last_only=block is self.blocks[-1])
        return [past.of_rows(kind) for past in pasts]

    def run(
        self,
        embedded: Residual,
        sites: Collection[str],
        *,
        relevance: bool = False,
        steps: bool = False,
        untouched: Recording | None = None,
    ) -> Recording:
        run, x = Recording(record=NormRecord(self.norms)), embedded.clone().requires_grad_(torch.is_grad_enabled())
        recorder = _Recorder(run, sites, relevance, steps, untouched)
        for block, past in zip(self.blocks, map(copy.copy, self.prefix), strict=True):
            run.inputs.append(x.detach())
            x = block(x, self.attention, past, recorder)
            run.pasts.append(KeyValues(*(kept.detach() for kept in (past.keys, past.values) if kept is not None)))
        run.final = recorder.step("ln_final", 0, self.ln_final, x[:, -self.layout.reads :])
        return run

    def patched(
        self, base: Recording, source: Recording, patches: ChangedRows, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        starts = torch.maximum(patches.column, self.first[patches.pair])
        known = starts if linear else self._known_columns(base, source, patches)
        kinds = torch.stack([torch.maximum(starts, known), known > starts], 1)
        order = patches.first_layer.argsort(stable=True)
        for start, follows_source in kinds.unique(dim=0).tolist():
            # Each row also holds a copy of its earlier keys and values, which bounds a batch of long prompts.
            most = max(1, min(self.budget // (self.width - start), 16 * self.budget // self.length))
            same = order[(kinds[order, 0] == start) & (kinds[order, 1] == follows_source)]
            for rows in same.tensor_split(-(-len(same) // most)):
                editor = _Editor(base, source, patches[rows], linear, self.model.architecture)
                yield rows, self._resume(editor, self.width - start, source if follows_source else base)

    def _known_columns(self, base: Recording, source: Recording, patches: ChangedRows) -> Int[Tensor, " row"]:
        """How many of each row's first columns are the source run's, in every layer from its patch on.

        If a patch makes the stream equal to the source's up to some column, it stays so, as nothing reads ahead.
        """
        on_stream = isinstance(patches, Patches) and patches.site.name == "resid_pre" and patches.layer.shape[1] == 1
        if not (on_stream and source.pasts and self.norms == "live"):
            return torch.zeros_like(patches.column)
        unequal = torch.stack([(own != other).any(-1) for own, other in zip(base.inputs, source.inputs, strict=True)])
        columns = torch.arange(self.width, device=unequal.device)
        unpatched = unequal[patches.first_layer, patches.pair] & (columns != patches.column[:, None])
        needed = unpatched | (columns >= self.width - self.layout.reads)
        return needed.int().argmax(1).where(patches.column >= 0, 0)

    def _resume(self, editor: _Editor, tokens: int, earlier: Recording) -> Final:
        """Run the last `tokens` of rows that are in the order of their first layer. `earlier` has the other keys."""
        base, pair, first = editor.base, editor.patches.pair, editor.patches.first_layer
        x, reads = base.inputs[0][:0, -tokens:], self.layout.reads
        for block in self.blocks[int(first[0]) :]:
            active = pair[first <= block.layer]
            if len(active) > len(x):
                x = torch.cat([x, base.inputs[block.layer][active[len(x) :], -tokens:]])
            past = RerunKeyValues(**vars(earlier.pasts[block.layer]), rows=active)
            x = block(x, self.attention.part(active, tokens), past, editor, reads if block is self.blocks[-1] else 0)
        final = editor.step("ln_final", 0, self.ln_final, x)
        return final if tokens >= reads else torch.cat([base.final[pair, :-tokens], final], 1)

    def through_softmax(
        self, base: Recording, source: Recording, site: Literal["q", "k"], layer: int, gradient: Flat, by_position: bool
    ) -> Float[Tensor, "pair column part"]:
        """The change in z when `q` or `k` is patched and the softmax is recomputed, times z's gradient."""
        block, past, architecture = self.blocks[layer], base.pasts[layer], self.model.architecture
        attend, norms = block.attend(self.attention, KeyValues()), ChangedPass(base.record, slice(None))
        assert past.keys is not None and past.values is not None
        q, keys = block.norm("attention", "q", base.sites["q", layer], norms), past.keys
        heads, shared = attend.heads(gradient), self.length - self.width
        worth = heads @ past.values.repeat_interleave(heads.shape[1] // keys.shape[1], 1).mT
        scores = attend.scores(q, keys)
        pattern = scores.softmax(-1)

        def by_query(patched: Float[Tensor, "pair head query key"]) -> Float[Tensor, "pair query head"]:
            return ((patched.softmax(-1) - pattern) * worth).sum(-1).mT

        def by_cell(replaced: Flat) -> Float[Tensor, "pair column part"]:
            new = block.norm("attention", site, replaced, norms)
            if site == "q":
                effects = by_query(attend.scores(new, keys))
                return effects if by_position else effects.sum(1, keepdim=True)
            patched = attend.scores(q, torch.cat([keys[:, :, :shared], attend.keys(new)], 2))
            key = torch.arange(self.length, device=q.device)
            choices = [key == column for column in range(shared, self.length)] if by_position else [key >= shared]
            effects = torch.stack([by_query(torch.where(chosen, patched, scores)).sum(1) for chosen in choices], 1)
            return reduce(effects, "pair column (kv group) -> pair column kv", "sum", kv=keys.shape[1])

        own, other, name = base.sites[site, layer], source.sites[site, layer], architecture.norm_at("attention", site)
        if not name or len(block.norms[name].weight) == architecture.d_head:
            return by_cell(other)
        # One norm spans all heads, so patching one of them moves every head's attention.
        part = torch.arange(own.shape[-1], device=own.device) // architecture.d_head
        return torch.stack([by_cell(torch.where(part == one, other, own)).sum(-1) for one in part.unique()], -1)
