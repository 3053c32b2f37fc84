"""Attention as plain tensor operations, with its mask, its rotary angles and its key-value cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import soft_cap

Flat = Float[Tensor, "row position heads_times_d_head"]
PerHead = Float[Tensor, "row head position d_head"]


@dataclass
class KeyValues:
    """One block call's keys and values. Extending them makes new tensors, so a shallow copy shares a prefix safely."""

    keys: Float[Tensor, "row kv_head position d_head"] | None = None
    values: Float[Tensor, "row kv_head position d_head"] | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The part of transformers' cache interface that the bridge's attention calls."""
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values

    def of_rows(self, rows: Int[Tensor, " chosen"]) -> "KeyValues":
        return KeyValues(*(x.index_select(0, rows) for x in (self.keys, self.values) if x is not None))


@dataclass
class RerunKeyValues(KeyValues):
    """A finished pass's keys and values, for a batch that runs the last tokens of some of its `rows` again."""

    rows: Int[Tensor, " rerun"] = field(kw_only=True)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Whole rows are copied several times faster than their starts can be gathered and then joined to the new ends.
        whole, last = self.of_rows(self.rows), slice(-keys.shape[2], None)
        assert whole.keys is not None and whole.values is not None
        whole.keys[:, :, last], whole.values[:, :, last] = keys, values
        return whole.keys, whole.values


@dataclass(frozen=True)
class AttentionInputs:
    """The attention mask and rotary angles for a batch. The queries are the last of each row's keys."""

    hidden: Bool[Tensor, "#row 1 query key"]  # True where a query may not see a key.
    #: Cosines and then sines, for each set of angles that the model has. Empty without rotary positions.
    rotary: Sequence[Float[Tensor, "#row query d_rotary"]]
    #: Each key's position in its text, for a sliding window, where that is not its index (as in a tree of phrases).
    positions: Int[Tensor, "#row key"] | None = None

    def part(self, rows: Tensor | slice, queries: int) -> "AttentionInputs":
        """The mask and angles for some of the rows, and their last `queries` tokens."""
        rotary = [angles[rows, -queries:] for angles in self.rotary]
        positions = None if self.positions is None else self.positions[rows]
        return AttentionInputs(self.hidden[rows, :, -queries:], rotary, positions)

    def of_layer(self, architecture: Architecture, layer: int) -> "AttentionInputs":
        """The mask under one layer's sliding window, and that layer's rotary angles."""
        first = 2 * architecture.rotary_index(layer)
        return replace(self.within(architecture.window(layer)), rotary=self.rotary[first : first + 2])

    def within(self, window: int | None) -> "AttentionInputs":
        """Also hide the keys outside a sliding window. Padding still sees itself, or it would be NaN."""
        if window is None:
            return self
        keys = torch.arange(self.hidden.shape[3], device=self.hidden.device)
        at, queries = keys[None] if self.positions is None else self.positions, self.hidden.shape[2]
        outside = at[:, None, None] <= at[:, None, -queries:, None] - window
        return replace(self, hidden=(self.hidden | outside) & (keys != keys[-queries:, None]))

    def rotate(self, x: PerHead) -> PerHead:
        """Turn queries or keys by one layer's angles."""
        if not self.rotary:
            return x
        cos, sin = (angles[:, None, -x.shape[2] :] for angles in self.rotary)
        turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


@dataclass(frozen=True)
class Attend:
    """Attention from q, k and v to z, after any norms on q and k. It extends `past` with the new keys and values."""

    inputs: AttentionInputs
    past: KeyValues
    d_head: int
    scale: float
    cap: float | None = None  # The soft cap on the scores.
    kind = "attention"

    def heads(self, x: Flat) -> PerHead:
        return rearrange(x, "row position (head d) -> row head position d", d=self.d_head)

    def keys(self, k: Flat) -> PerHead:
        """Keys as the cache holds them: split into heads, and rotated."""
        return self.inputs.rotate(self.heads(k))

    def scores(self, q: Flat, keys: PerHead) -> Float[Tensor, "row head query key"]:
        queries = self.inputs.rotate(self.heads(q))
        grouped = rearrange(queries, "row (kv group) query d -> row kv (group query) d", kv=keys.shape[1])
        scores = soft_cap((grouped @ keys.mT).view(*queries.shape[:3], -1) * self.scale, self.cap)
        return scores.masked_fill(self.inputs.hidden[:, :, -q.shape[1] :], torch.finfo(scores.dtype).min)

    def __call__(self, q: Flat, k: Flat, v: Flat) -> Flat:
        keys, values = self.past.update(self.keys(k), self.heads(v))
        z = self.scores(q, keys).softmax(-1).view(*keys.shape[:2], -1, keys.shape[2]) @ values
        return rearrange(z, "row kv (group query) d -> row query (kv group d)", query=q.shape[1])

    relevance = __call__  # RelP leaves attention's gradient as it is.
