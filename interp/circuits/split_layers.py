"""The parts of a layer, for passes in which each receiver reads its own copy of the residual stream.

Under grouped-query attention each query head gets its own keys and values. A norm on q or k that spans all the heads
is copied too, so a head's output depends on its own three inputs alone.
"""

from dataclasses import dataclass, replace

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.architecture.attention import Flat
from interp.models.architecture.block import Block, Residual, Step, Visitor
from interp.models.architecture.linear import LinearMap
from interp.patching.frozen_norms import NormScales, held

Heads = Int[Tensor, " head"]
ByHead = Float[Tensor, "head row column d_model"]


@dataclass
class ChangedPass(Visitor):
    """A changed run of the pairs in `rows`. Each norm that has a σ in `scales` divides by that."""

    scales: NormScales
    rows: Tensor | slice
    heads: Heads | None = None  # Given if the inputs have a first axis of heads.

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map(x) if x.requires_grad else linear_map.without_gradient(x)

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        if (name, layer) not in self.scales.scales:
            return step(*inputs)
        if self.heads is None:
            return self.scales.holding(name, layer, step, self.rows)(*inputs)
        scale = self.scales.scales[name, layer][self.rows, -inputs[0].shape[2] :]
        scale = scale[:, :, self.heads].movedim(2, 0) if scale.ndim == 4 else scale
        return held(vars(step)["norm"], inputs[0], scale)


def shared_heads(block: Block, part: str, heads: Heads) -> Heads:
    """The heads of `q`, `k` or `v` that serve some query heads."""
    return heads if part == "q" else heads // (block.architecture.n_heads // block.architecture.n_kv_heads)


def read_by_heads(block: Block, part: str, x: ByHead, heads: Heads, visitor: ChangedPass) -> Flat:
    """Some heads' `q`, `k` or `v`, after any norm on it, each from its own copy of the stream."""
    linear, d_head, own = getattr(block, part), block.architecture.d_head, shared_heads(block, part, heads)
    visitor = replace(visitor, heads=own)
    read = block.norm("attention", "before", x, visitor)
    name = None if part == "v" else block.architecture.norm_at("attention", "q" if part == "q" else "k")

    def normed(y: Tensor) -> Tensor:
        return block.norm("attention", "q" if part == "q" else "k", y, visitor) if name else y

    if name and len(block.norms[name].weight) > d_head:
        whole = normed(visitor.project(linear, read)).unflatten(-1, (-1, d_head))
        y = whole[torch.arange(len(own), device=own.device), :, :, own]
    else:
        weight, bias = linear.weight.unflatten(1, (-1, d_head)).movedim(1, 0), linear.bias.view(-1, 1, d_head)
        if not len(own) == len(weight) == block.architecture.n_heads:  # Indexing copies the weights.
            weight, bias = weight[own], bias[own]
        y = normed(torch.baddbmm(bias.to(read), read.flatten(1, 2), weight.to(read)).unflatten(1, x.shape[1:3]))
    return rearrange(y, "head row column d -> row column (head d)")


def attention_output(block: Block, z: Flat, visitor: Visitor) -> Residual:
    return block.norm("attention", "after", visitor.project(block.o, z), visitor)


def mlp_output(block: Block, x: Residual, visitor: Visitor) -> Residual:
    read = block.norm("mlp", "before", x, visitor)
    neurons = block.activate(*(visitor.project(reader, read) for reader in block.mlp_readers))
    return block.norm("mlp", "after", visitor.project(block.mlp_writer, neurons), visitor)


def head_outputs(block: Block, z: Flat, visitor: ChangedPass | None = None) -> ByHead:
    """Every head's output as it lands in the stream, with σ held if the visitor holds it.

    A norm after attention makes the shared bias depend on the heads, so there each head takes an equal part of it.
    """
    by_head = z.unflatten(-1, (block.architecture.n_heads, -1))
    outputs = through_W_O(block, block.landed_z(by_head))
    if not (name := block.architecture.norm_at("attention", "after")):
        return outputs
    outputs = outputs + block.attention_bias(by_head) / len(outputs)
    if visitor and (kept := visitor.scales.scales.get((name, block.layer))) is not None:
        outputs *= block.norms[name].scale(block.o(z)) / kept[visitor.rows, -z.shape[1] :]
    return outputs


def through_W_O(block: Block, z: Float[Tensor, "row column head d_head"], heads: Heads | None = None) -> ByHead:
    W_O = block.landed_W_O if heads is None else block.landed_W_O[heads]
    return einsum(z, W_O, "row column head d, head d model -> head row column model")


def head_changes(block: Block, z: Flat, before: Flat, visitor: ChangedPass | None = None) -> ByHead:
    """Each head's output for `z`, minus its output for `before`."""
    if block.architecture.normed_outputs:
        return head_outputs(block, z, visitor) - head_outputs(block, before)
    return through_W_O(block, (z - before).unflatten(-1, (block.architecture.n_heads, -1)))
