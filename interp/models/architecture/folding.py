"""A block's matrices with its norms folded in, so that they act on the residual stream itself.

A norm is x ↦ γ ⊙ Cx / σ(x) + β, where C centres (RMSNorm has no C). A matrix W with bias b that reads it folds to

    W′ = C · diag(γ) · W        b′ = b + β · W        so that it gives (x / σ(x)) · W′ + b′

Where σ is a constant it goes into W′ too, and x · W′ + b′ is exact.
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture.block import Block
from interp.models.architecture.families import Place
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm, precise


def norm_at(block: Block, branch: str, place: Place) -> Norm | None:
    name = block.architecture.norm_at(branch, place)
    return block.norms[name] if name else None


def folded(norm: Norm | None, reader: LinearMap) -> LinearMap:
    """W′ and b′ of a matrix that reads a norm, as new tensors. The norm's `factor` is left out."""
    weight, bias = precise(reader.weight), precise(reader.bias)
    if norm is None:
        return LinearMap(weight.clone(), bias.clone())
    return LinearMap(norm.centre(weight.T * norm.gain).T, bias + norm.bias @ weight)


def constant_factor(norm: Norm | None) -> float:
    """What a norm multiplies every token by, beside its gain. Only a DyT without a squash has one that is not 1."""
    return norm.alpha if norm else 1.0


def require_foldable(norms: dict[str, Norm], owner: str) -> None:
    for name, norm in norms.items():
        if norm.saturates:
            what = "a clamp" if norm.limits else "a Dynamic Tanh"
            raise UnsupportedError(
                f"{owner} has {what} at {name}. What that passes on depends on each channel's value, so it cannot be "
                "folded into a matrix, and weights alone do not say what the model reads. analyses.attention_scores "
                "and analyses.writes, which run on text, do work on it."
            )


@dataclass(frozen=True)
class PerHeadMap:
    weight: Float[Tensor, "head d_model d_head"]
    bias: Float[Tensor, "head d_head"]


@dataclass(frozen=True)
class FoldedBlock:
    """Each method folds its matrix anew, and returns tensors that share no memory with the model."""

    block: Block
    centres: bool  # Whether every reader of the stream centres it, so that what writes to it may be centred too.

    def _reading(self, branch: str, reader: LinearMap) -> LinearMap:
        norm = norm_at(self.block, branch, "before")
        found = folded(norm, reader)
        return LinearMap(found.weight * constant_factor(norm), found.bias)

    def attention_reader(self, part: str) -> PerHeadMap:
        """`part` is q, k or v. A norm on q or k gives its gain, and keeps its σ."""
        found, d_head = self._reading("attention", getattr(self.block, part)), self.block.architecture.d_head
        weight, bias = found.weight, found.bias
        if norm := part != "v" and norm_at(self.block, "attention", "q" if part == "q" else "k"):
            copies = len(bias) // len(norm.gain)
            gain = norm.gain.repeat(copies) * constant_factor(norm)
            weight, bias = weight * gain, bias * gain + norm.bias.repeat(copies)
        return PerHeadMap(rearrange(weight, "model (head d) -> head model d", d=d_head), bias.view(-1, d_head))

    def for_each_query_head(self, part: str) -> Float[Tensor, "head d_model d_head"]:
        """`attention_reader`'s weight, with a key or value head repeated for each query head that shares it."""
        weight = self.attention_reader(part).weight
        return weight.repeat_interleave(self.block.architecture.n_heads // len(weight), 0)

    def mlp_reader(self, index: int) -> LinearMap:
        return self._reading("mlp", self.block.mlp_readers[index])

    def writer(self, branch: str) -> LinearMap:
        """The matrix by which a branch adds to the stream. A norm after the branch gives its gain, and keeps its σ."""
        stored = (self.block.o if branch == "attention" else self.block.mlp_writer).precise()
        rows = torch.cat([stored.weight, stored.bias[None]])
        if norm := norm_at(self.block, branch, "after"):
            rows = norm.centre(rows) * (norm.gain * constant_factor(norm))
            rows[-1] += norm.bias
        rows = rows - rows.mean(-1, keepdim=True) if self.centres else rows
        return LinearMap(rows[:-1], rows[-1])

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self.writer("attention").weight.unflatten(0, (self.block.architecture.n_heads, -1))
