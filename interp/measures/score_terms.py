"""A head's attention score, split over the pairs of senders that wrote its query and its key.

At each token the stream is a sum of senders: the embedding, and the heads and MLPs of earlier layers. With every norm's
σ held as it is, the query and the key are sums too, and so is the score before any soft cap:

    term(u, v) = (out_u · W′_Q / σ_query) · (out_v · W′_K / σ_key) · scale

W′ has the norm folded in, and rotary positions turn both sides first. The sender `bias` is whatever is left of a side.
Holding σ is a shortcut. A sender's exact effect takes its output out of one side's stream, and computes σ again.
A clamp or a DyT has no σ: the shortcut then holds the factor by which it shrinks each channel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.components import head_name, mlp_name
from interp.models.architecture import kernels
from interp.models.architecture.attention import AttentionInputs, KeyValues
from interp.models.architecture.block import Block, Normalise, Residual, Visitor
from interp.models.architecture.changed_norms import ChangedNorm, NormMode
from interp.models.architecture.folding import folded, norm_at
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm
from interp.models.placement import rounding

BIAS, OTHER = "bias", "other"  # The second names the sum of the terms that a table leaves out.
BySender = Float[Tensor, "token sender head d_head"]


def sender_names(layer: int, heads: int) -> list[str]:
    """The senders that a layer's attention reads, in the order of the stream, and then `bias`."""
    names = ["input"]
    for earlier in range(layer):
        names += [*(head_name(earlier, head) for head in range(heads)), mlp_name(earlier)]
    return [*names, BIAS]


def block_scores(block: Block, x: Residual, inputs: AttentionInputs) -> Float[Tensor, "row head query key"]:
    """What a block's weights give the softmax, on the stream `x`."""
    plain, attend = Visitor(), block.attend(inputs, KeyValues())
    read = block.norm("attention", "before", x, plain)
    q = block.norm("attention", "q", plain.project(block.q, read), plain)
    k = block.norm("attention", "k", plain.project(block.k, read), plain)
    return attend.scores(q, attend.keys(k))


def gives_pattern(scores: Float[Tensor, "*queries key"], pattern: Float[Tensor, "*queries key"]) -> bool:
    """Whether the scores give that attention. Their rounding grows with their size, which in Pythia passes 10,000."""
    allowed = 1e-3 + 10 * rounding(scores.dtype, scores.device) * scores.amax(-1, keepdim=True).abs()
    return bool(((scores.softmax(-1) - pattern).abs() <= allowed).all())


@dataclass(frozen=True)
class Senders:
    """What each sender wrote at some tokens."""

    outputs: Float[Tensor, "token sender d_model"]
    residuals: list[Float[Tensor, "token d_model"]]  # What each layer reads.
    inputs: AttentionInputs  # With each token as a row of its own, for its rotary angles.

    @classmethod
    def at(
        cls,
        blocks: Sequence[Block],
        activations: Mapping[str, Sequence[Tensor]],
        inputs: AttentionInputs,
        rows: Int[Tensor, " token"],
        positions: Int[Tensor, " token"],
    ) -> "Senders":
        """`activations` has `resid_pre` up to the last layer that will be read, and `z` and `mlp_out` before it."""
        residuals = [x[rows, positions] for x in activations["resid_pre"]]
        outputs = [residuals[0][:, None]]
        for block in blocks[: len(residuals) - 1]:
            z = activations["z"][block.layer][rows, positions].reshape(len(rows), block.architecture.n_heads, -1)
            outputs += [block.head_outputs(z), activations["mlp_out"][block.layer][rows, positions, None]]
        rotary = [angles[0, positions, None] for angles in inputs.rotary]
        return cls(torch.cat(outputs, 1), residuals, AttentionInputs(inputs.hidden[..., :1, :1], rotary))

    def select(self, tokens: Int[Tensor, " some"]) -> "Senders":
        inputs = AttentionInputs(self.inputs.hidden, [angles[tokens] for angles in self.inputs.rotary])
        return Senders(self.outputs[tokens], [x[tokens] for x in self.residuals], inputs)

    def before(self, block: Block) -> Float[Tensor, "token sender d_model"]:
        return self.outputs[:, : 1 + block.layer * (block.architecture.n_heads + 1)]


@dataclass(frozen=True)
class Side:
    """Queries or keys, as they enter the score."""

    whole: Float[Tensor, "token head d_head"]
    parts: BySender  # They add up to `whole`. The last is `bias`.
    changes: BySender | None  # `whole` minus what it would be without each sender. `bias` has none.


def _through_matrix(
    norm: Norm | None, matrix: LinearMap, outputs: Tensor, x: Float[Tensor, "token 1 d_model"], norms: NormMode | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The whole, the senders' parts and their changes, after the norm on the stream and the matrix that reads it."""
    reader = folded(norm, matrix)
    weight = reader.weight.T.contiguous()

    def project(vectors: Tensor) -> Tensor:
        return kernels.linear(vectors, weight, None)

    if norm is None:
        parts = project(outputs)
        return project(x) + reader.bias, parts, parts if norms else None
    normalised, squared, factor = norm.normalise(x), norm.squared_length(x), norm.factor(x)
    linear, changed = project(normalised), ChangedNorm(norm, norms or "live", squared)
    if norm.saturates:
        changes = project(normalised - changed.normalise(x - outputs)) if norms else None
        return linear + reader.bias, project(outputs * factor), changes
    parts = project(outputs).mul_(factor)
    if not norms:
        return linear + reader.bias, parts, None
    # Without a sender, what is left of `linear` is multiplied by the old σ over the new one.
    growth = norm.scale_from(squared) / changed.scale_from(norm.squared_length(x - outputs))
    return linear + reader.bias, parts, torch.addcmul(parts * growth, linear, 1 - growth)


def _through_norm(
    norm: Norm, whole: Tensor, parts: Tensor, changes: Tensor | None, norms: NormMode | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same three after a norm on q or k, which is as wide as one head or as all of them."""
    shape = (-1, len(norm.gain))
    whole, parts = whole.unflatten(-1, shape), parts.unflatten(-1, shape)
    normalised = Normalise(norm)(whole)
    if changes is not None and norms:
        changed = ChangedNorm(norm, norms, norm.squared_length(whole))
        changes = (normalised - changed(whole - changes.unflatten(-1, shape))).flatten(-2)
    return normalised.flatten(-2), (norm.centre(parts) * norm.factor(whole) * norm.gain).flatten(-2), changes


def read_side(
    block: Block, part: Literal["q", "k"], heads: Sequence[int], senders: Senders, norms: NormMode | None = None
) -> Side:
    """Some heads' queries or keys, by sender. With `norms`, also each sender's exact change under those norms."""
    architecture, matrix, own_norm = block.architecture, getattr(block, part), norm_at(block, "attention", part)
    d_head, sharing = architecture.d_head, architecture.n_heads // architecture.n_kv_heads if part == "k" else 1
    wanted, computed = [head // sharing for head in heads], list(range(len(matrix.bias) // d_head))
    if not own_norm and len(set(wanted)) < len(computed):  # A norm on q or k may need every head for its σ.
        computed = sorted(set(wanted))
        columns = [head * d_head + column for head in computed for column in range(d_head)]
        matrix = LinearMap(matrix.weight[:, columns], matrix.bias[columns])
    x = senders.residuals[block.layer][:, None]
    found = _through_matrix(norm_at(block, "attention", "before"), matrix, senders.before(block), x, norms)
    whole, parts, changes = _through_norm(own_norm, *found, norms) if own_norm else found
    inputs = senders.inputs.of_layer(architecture, block.layer)

    def turned(flat: Float[Tensor, "token sender width"]) -> BySender:
        each = inputs.rotate(flat.reshape(len(flat), -1, 1, d_head)).view(*flat.shape[:2], -1, d_head)
        return each if wanted == computed else each[:, :, [computed.index(head) for head in wanted]]

    parts = torch.cat([parts, whole - parts.sum(1, keepdim=True)], 1)
    return Side(turned(whole)[:, 0], turned(parts), None if changes is None else turned(changes))


@dataclass(frozen=True)
class ScorePairs:
    """The scores of one layer between some queries and keys of each row. Every result is summed over those pairs.

    Each row's keys may end with further ones. The mean score of those is then subtracted from each of the others'.
    """

    queries: Side
    keys: Side
    counted: Bool[Tensor, "row query key"]  # Which pairs to sum, without the further keys.
    scale: float

    def _rows(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(self.counted), -1))

    def _summed_keys(self) -> Float[Tensor, "row query sender head d_head"]:
        keys, weights = self._rows(self.keys.parts), self.counted.to(self.keys.parts.dtype) * self.scale
        if further := keys.shape[1] - weights.shape[2]:
            weights = torch.cat([weights, (-weights.sum(2, keepdim=True) / further).expand(-1, -1, further)], 2)
        return (weights @ keys.flatten(2)).unflatten(2, keys.shape[2:])

    def terms(self) -> Float[Tensor, "row head query_sender key_sender"]:
        queries = rearrange(self._rows(self.queries.parts), "row query u head d -> row head u (query d)")
        return queries @ rearrange(self._summed_keys(), "row query v head d -> row head v (query d)").mT

    def total_terms(self) -> Float[Tensor, "head query_sender key_sender"]:
        """`terms` summed over the rows, without holding each row's."""
        queries, keys = (
            rearrange(x, "row query sender head d -> head sender (row query d)")
            for x in (self._rows(self.queries.parts), self._summed_keys())
        )
        return queries @ keys.mT

    def _each_pair(self, side: str, vectors: BySender) -> Float[Tensor, "row head sender pair"]:
        if side == "query":
            pattern, other = "row query sender head d, row key head d", self.keys.whole
        else:
            pattern, other = "row key sender head d, row query head d", self.queries.whole
        scores = einsum(self._rows(vectors), self._rows(other), f"{pattern} -> row head sender query key")
        count = self.counted.shape[2]
        if scores.shape[-1] > count:
            scores = scores[..., :count] - scores[..., count:].mean(-1, keepdim=True)
        return (scores * self.scale).where(self.counted[:, None, None], 0).flatten(3)

    def effects(self, side: str) -> tuple[Float[Tensor, "row head sender"], ...]:
        """For the senders of the `query` or the `key`: the exact effect, its size, and the attribution's error."""
        own = self.queries if side == "query" else self.keys
        assert own.changes is not None
        attribution, exact = self._each_pair(side, own.parts)[:, :, :-1], self._each_pair(side, own.changes)
        return exact.sum(-1), exact.abs().sum(-1), (attribution - exact).abs().sum(-1)
