"""Attention head by head, for passes in which each receiver reads its own copy of the residual stream.

Under grouped-query attention each query head gets its own keys and values. A norm on q or k that spans all the heads
is copied too, so a head's output depends on its own three inputs alone.
"""

from dataclasses import dataclass

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.architecture.attention import Flat
from interp.models.architecture.block import Block, Normalise, Step, Visitor
from interp.models.architecture.changed_norms import ChangedNorm, ChangedPass

HeadIndex = Int[Tensor, " head"]
ByHead = Float[Tensor, "head row column d_model"]


@dataclass
class _HeadsApart(ChangedPass):
    """For inputs that have a first axis of `heads`."""

    heads: HeadIndex

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        step = self.record.changed((name, layer), step, self.rows, inputs[0].shape[2])
        if isinstance(step, ChangedNorm) and step.untouched.ndim == 4:  # A norm on each head's q or k.
            step = ChangedNorm(step.norm, step.norms, step.untouched[:, :, self.heads].movedim(2, 0))
        return step(*inputs)


def shared_heads(block: Block, part: str, heads: HeadIndex) -> HeadIndex:
    """The heads of `q`, `k` or `v` that serve some query heads."""
    return heads if part == "q" else heads // (block.architecture.n_heads // block.architecture.n_kv_heads)


def normed(block: Block, part: str, x: Flat, visitor: Visitor) -> Flat:
    """`q`, `k` or `v` after any norm on it."""
    return x if part == "v" else block.norm("attention", "q" if part == "q" else "k", x, visitor)


def read_by_heads(block: Block, part: str, x: ByHead, heads: HeadIndex, visitor: ChangedPass) -> Flat:
    """Some heads' `q`, `k` or `v`, after any norm on it, each from its own copy of the stream."""
    linear, d_head, own = getattr(block, part), block.architecture.d_head, shared_heads(block, part, heads)
    visitor = _HeadsApart(visitor.record, visitor.rows, own)
    read = block.norm("attention", "before", x, visitor)
    name = None if part == "v" else block.architecture.norm_at("attention", "q" if part == "q" else "k")
    if name and len(block.norms[name].weight) > d_head:
        whole = normed(block, part, visitor.project(linear, read), visitor).unflatten(-1, (-1, d_head))
        y = whole[torch.arange(len(own), device=own.device), :, :, own]
    else:
        weight, bias = linear.weight.unflatten(1, (-1, d_head)).movedim(1, 0), linear.bias.view(-1, 1, d_head)
        if not len(own) == len(weight) == block.architecture.n_heads:  # Indexing copies the weights.
            weight, bias = weight[own], bias[own]
        y = torch.baddbmm(bias.to(read), read.flatten(1, 2), weight.to(read)).unflatten(1, x.shape[1:3])
        y = normed(block, part, y, visitor)
    return rearrange(y, "head row column d -> row column (head d)")


def head_outputs(block: Block, z: Flat, visitor: ChangedPass | None = None) -> ByHead:
    """Every head's output as it lands in the stream, under the visitor's norms.

    A norm after attention makes the shared bias depend on the heads, so there each head takes an equal part of it.
    """
    by_head = z.unflatten(-1, (block.architecture.n_heads, -1))
    outputs = through_W_O(block, block.landed_z(by_head))
    if not (name := block.architecture.norm_at("attention", "after")):
        return outputs
    outputs = outputs + block.attention_bias(by_head) / len(outputs)
    norm = block.norms[name]
    step = visitor and visitor.record.changed((name, block.layer), Normalise(norm), visitor.rows, z.shape[1])
    if isinstance(step, ChangedNorm):
        squared = norm.squared_length(block.o(z))
        outputs *= norm.scale_from(squared) / step.scale_from(squared)
    return outputs


def through_W_O(block: Block, z: Float[Tensor, "row column head d_head"], heads: HeadIndex | None = None) -> ByHead:
    W_O = block.landed_W_O if heads is None else block.landed_W_O[heads]
    return einsum(z, W_O, "row column head d, head d model -> head row column model")


def head_changes(block: Block, z: Flat, before: Flat, visitor: ChangedPass | None = None) -> ByHead:
    """Each head's output for `z`, minus its output for `before`."""
    if block.architecture.normed_outputs:
        return head_outputs(block, z, visitor) - head_outputs(block, before)
    return through_W_O(block, (z - before).unflatten(-1, (block.architecture.n_heads, -1)))
