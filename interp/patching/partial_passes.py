"""Patching that computes only what a patch can change.

- The tokens before a pair's first difference are run once, and only their keys and values are kept.
- A patched pass starts at its own position, on the keys and values of the unpatched run before it.
- Passes that start at one position share a batch, across cells and pairs. Each joins it at its own layer.
- The last block runs at the answer's position only.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.pairs import Pair
from interp.models.architecture.attention import AttentionInputs, Flat, KeyValues
from interp.models.architecture.block import Normalise, Residual, Step, Visitor
from interp.models.architecture.linear import LinearMap
from interp.models.lens.model import Model
from interp.patching.patcher import Final, Patcher, Patches, Run


@dataclass
class _Recorder(Visitor):
    run: Run
    sites: Collection[str]
    relevance: bool
    steps: bool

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
        return step.relevance(*inputs) if self.relevance else step(*inputs)


@dataclass
class _Editor(Visitor):
    base: Run
    source: Run
    patches: Patches
    linear: Collection[str]

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        return self.patches.apply(layer, self.source.sites[name, layer], x) if name == self.patches.site else x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        if step.kind not in self.linear:
            return step(*inputs)
        pair = self.patches.pair[: len(inputs[0])]
        about = tuple(x0[pair, -x.shape[1] :] for x0, x in zip(self.base.steps[name, layer], inputs, strict=True))
        value, change, *_ = torch.func.jvp(step, about, tuple(x - x0 for x0, x in zip(about, inputs, strict=True)))
        return value + change


def _before(past: KeyValues, rows: Tensor | slice, end: int) -> KeyValues:
    if past.keys is None or past.values is None or not end:
        return KeyValues()
    return KeyValues(past.keys[rows, :, :end], past.values[rows, :, :end])


class PartialPassPatcher(Patcher):
    causal = True

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        super().__init__(model, pairs)
        self.blocks = [model.block(layer) for layer in range(model.n_layers)]
        self.ln_final = Normalise(model.final_norm)
        self.length, self.width = self.tokens["clean"].shape[1], max(pair.changed for pair in pairs)
        self.first = torch.tensor([self.width - pair.changed for pair in pairs], device=model.device)

        # Padding moves to the left, so that every answer is in the last column.
        keys, rows = torch.arange(self.length, device=model.device), torch.arange(len(pairs), device=model.device)
        position = keys + torch.tensor([[len(pair.tokens) - self.length] for pair in pairs], device=model.device)
        hidden = ((keys > keys[:, None]) | (position[:, None] < 0))[:, None]
        position, shared = position.clamp(min=0), self.length - self.width
        embedded = {name: self.runner.embed(tokens) for name, tokens in self.tokens.items()}
        aligned = {name: x[rows[:, None], position] for name, (x, _) in embedded.items()}
        rotary = tuple(angles[0, position] for angles in embedded["clean"][1].rotary)
        self.embedded = {name: x[:, shared:] for name, x in aligned.items()}
        self.attention = AttentionInputs(hidden, rotary).part(slice(None), self.width)

        ids = self.tokens["clean"][rows[:, None], position].masked_fill(hidden[:, 0, -1], -1)[:, :shared]
        self.prefix = [KeyValues() for _ in self.blocks]
        if shared:  # Pairs that start alike share the work.
            kinds, kind = ids.unique(dim=0, return_inverse=True)
            one = rows.new_zeros(len(kinds)).scatter_reduce(0, kind, rows, "amax")
            x = aligned["clean"][one, :shared]
            attention = AttentionInputs(hidden[one, :, :shared, :shared], [angles[one, :shared] for angles in rotary])
            for block in self.blocks:
                past = KeyValues()
                x = block(x, attention, past, Visitor(), last_only=block is self.blocks[-1])
                self.prefix[block.layer] = _before(past, kind, shared)

    def run(self, embedded: Residual, sites: Collection[str], *, relevance: bool = False, steps: bool = False) -> Run:
        run = Run()
        recorder, x = _Recorder(run, sites, relevance, steps), embedded.clone().requires_grad_(torch.is_grad_enabled())
        for block, past in zip(self.blocks, map(copy.copy, self.prefix), strict=True):
            run.inputs.append(x.detach())
            x = block(x, self.attention, past, recorder)
            run.pasts.append(KeyValues(*(kept.detach() for kept in (past.keys, past.values) if kept is not None)))
        run.final = recorder.step("ln_final", 0, self.ln_final, x[:, -1:])[:, 0]
        return run

    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        starts = torch.maximum(patches.column, self.first[patches.pair])
        order = patches.first_layer.argsort(stable=True)
        for start in starts.unique().tolist():
            # Each row also holds a copy of its earlier keys and values, which bounds a batch of long prompts.
            most = max(1, min(self.budget // (self.width - start), 16 * self.budget // self.length))
            same = order[starts[order] == start]
            for rows in same.tensor_split(-(-len(same) // most)):
                yield rows, self._resume(_Editor(base, source, patches[rows], linear), self.width - start)

    def _resume(self, editor: _Editor, tokens: int) -> Final:
        """Run the last `tokens` of rows that are in the order of their first patched layer."""
        base, pair, first = editor.base, editor.patches.pair, editor.patches.first_layer
        x = base.inputs[0][:0, -tokens:]
        for block in self.blocks[int(first[0]) :]:
            active = pair[first <= block.layer]
            if len(active) > len(x):
                x = torch.cat([x, base.inputs[block.layer][active[len(x) :], -tokens:]])
            past = _before(base.pasts[block.layer], active, self.length - tokens)
            x = block(x, self.attention.part(active, tokens), past, editor, last_only=block is self.blocks[-1])
        return editor.step("ln_final", 0, self.ln_final, x)[:, 0]

    def through_softmax(
        self, base: Run, source: Run, site: str, layer: int, gradient: Flat, by_position: bool
    ) -> Float[Tensor, "pair column part"]:
        """The change in z when `q` or `k` is patched and the softmax is recomputed, times z's gradient."""
        attend, past = self.blocks[layer].attend(self.attention, KeyValues()), base.pasts[layer]
        assert past.keys is not None and past.values is not None
        q, keys, shared = base.sites["q", layer], past.keys, self.length - self.width
        heads = attend.heads(gradient)
        worth = heads @ past.values.repeat_interleave(heads.shape[1] // keys.shape[1], 1).mT
        scores = attend.scores(q, keys)
        pattern = scores.softmax(-1)

        def effect(patched: Float[Tensor, "pair head query key"]) -> Float[Tensor, "pair query head"]:
            return ((patched.softmax(-1) - pattern) * worth).sum(-1).mT

        if site == "q":
            effects = effect(attend.scores(source.sites["q", layer], keys))
            return effects if by_position else effects.sum(1, keepdim=True)
        new_keys = self.attention.rotate(attend.heads(source.sites["k", layer]))
        patched = attend.scores(q, torch.cat([keys[:, :, :shared], new_keys], 2))
        key = torch.arange(self.length, device=q.device)
        choices = [key == column for column in range(shared, self.length)] if by_position else [key >= shared]
        effects = torch.stack([effect(torch.where(chosen, patched, scores)).sum(1) for chosen in choices], 1)
        return reduce(effects, "pair column (kv group) -> pair column kv", "sum", kv=keys.shape[1])
