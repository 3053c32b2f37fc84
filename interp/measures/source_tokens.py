"""Split one block's vectors by source token (Kobayashi et al., arXiv 2302.00456).

With the attention pattern A, the norms' scales and the activation's slopes held at their true values, the vector at
query i is a sum of one part for each key j and a bias part. A map holds the parts' lengths. Off the diagonal, every
part before the MLP is Σ_h A[h,i,j]·f[j,h], a mix of one vector for each head. So:

- before the MLP, a part's length needs only the heads' Gram matrix for its key;
- the MLP's first matrix is applied to each f[j,h], and only its second to each pair.

A norm that follows a branch is held at its true scale too, and counts as a part of that branch.

Keys are taken a few at a time and only lengths are kept, so nothing of size query × key × width is ever held.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.measures.activation_slopes import slopes
from interp.models.architecture.kernels import product
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm, precise
from interp.models.lens.block_activations import BlockActivations, Vectors
from interp.models.lens.model import Model

Map = Float[Tensor, "query key"]
HeadValues = Float[Tensor, "key head width"]

KEYS = 64  # Keys whose vectors are held at once.
PAIRS = 1024  # Pairs that go through the MLP at once.


def length(x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape"]:
    return torch.linalg.vector_norm(x, dim=-1)


def is_uniform(norm: Norm) -> bool:
    """Whether a norm has the same gain in every dimension."""
    return bool(torch.allclose(norm.gain, norm.gain[0], atol=0))


def ordinary_dimensions(norm: Norm) -> Float[Tensor, " d_model"]:
    """0 for the outliers, which are the 1% of dimensions that a norm shrinks most, and 1 for the rest."""
    count = 0 if is_uniform(norm) else max(1, round(len(norm.gain) / 100))
    return torch.ones_like(norm.gain).index_fill_(0, norm.gain.abs().argsort(stable=True)[:count], 0)


@dataclass(frozen=True)
class SourceSplit:
    """A vector at each query as its own token's part, the sum of the other tokens' parts, and the bias part."""

    own: Vectors
    context: Vectors
    bias: Vectors
    true: Vectors  # What the model computed.

    def normed(self, norm: Norm, true: Vectors) -> "SourceSplit":
        factor = norm.gain / norm.scale(self.true)
        own, context, bias = (norm.centre(part) * factor for part in (self.own, self.context, self.bias))
        return SourceSplit(own, context, bias + norm.bias, true)

    def plus(self, other: "SourceSplit", true: Vectors) -> "SourceSplit":
        return SourceSplit(self.own + other.own, self.context + other.context, self.bias + other.bias, true)


@dataclass
class Parts:
    """One block and one sequence, by stage.

    The stages are attention, residual, normed, ff, ff_residual and ff_normed, as far as the block has them. Beside
    those, `maps` holds the head-mean `weights`, `residual_weights`, and normed_trimmed and ff_trimmed, which are
    measured without the outlier dimensions. `output` adds up to the block's output.
    """

    output: SourceSplit
    splits: dict[str, SourceSplit] = field(default_factory=dict)
    maps: dict[str, Map] = field(default_factory=dict)


@dataclass(frozen=True)
class _Keys:
    """A run of keys, and the queries from `first` on, which are all that can attend to them."""

    keys: slice
    first: int
    weights: Float[Tensor, "key head query"]  # Zero where the query is the key.
    values: Float[Tensor, "head key d_head"]

    def through(self, matrices: Float[Tensor, "head d_head width"]) -> HeadValues:
        """Each key's value in each head, times that head's matrix."""
        return (self.values @ matrices).transpose(0, 1)

    def lengths(self, vectors: HeadValues) -> Map:
        """The length of each query's mix of a key's vectors, from their Gram matrix."""
        return ((vectors @ vectors.mT) @ self.weights).mul_(self.weights).sum(1).clamp_(min=0).sqrt_().T


class SourceSplitter:
    """Splits any number of sequences in one block. With no `activation` it stops before the MLP.

    It holds float32 copies of the block's weights, so keep one at a time. `tokens` is how many it will be given.
    """

    def __init__(self, model: Model, layer: int, activation: str | None, tokens: float = math.inf) -> None:
        self.block, self.architecture = model.block(layer), model.architecture
        self.activation = None if self.architecture.parallel else activation
        self.joins_matrices = (
            tokens > self.architecture.d_head
        )  # For fewer, making `to_neurons` costs more than it saves.
        self.W_O = self.block.landed_W_O.contiguous()
        before, after = self.architecture.norms_around_mlp(layer)
        self.norm_after = model.norms[after]
        self.others = ordinary_dimensions(self.norm_after)
        self.outliers = (self.others == 0).nonzero()[:, 0]
        self.norm_before = model.norms[before] if before else Norm.absent(torch.ones_like(self.others))

    @cached_property
    def readers(self) -> list[LinearMap]:
        return [reader.precise() for reader in self.block.mlp_readers]

    @cached_property
    def to_neurons(self) -> list[Float[Tensor, "head d_head neuron"]]:
        """From a head's value to each of the MLP's inputs, but for the norm's scale."""
        norm = self.norm_before
        return [(norm.centre(self.W_O) * norm.gain) @ reader.weight for reader in self.readers]

    @cached_property
    def from_neurons(self) -> Callable[[Tensor], Tensor]:
        """The MLP's second matrix, with the gain of a norm that follows it."""
        norm, weight = self.block.norm_after("mlp"), precise(self.block.mlp_writer.weight)
        return product(norm.centre(weight) * norm.gain if norm else weight)

    def _runs(self, pattern: Float[Tensor, "head query key"], values: Tensor) -> Iterator[_Keys]:
        for start in range(0, pattern.shape[2], KEYS):
            keys, first = slice(start, start + KEYS), start if self.architecture.causal else 0
            weights = pattern[:, first:, keys].permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
            weights.diagonal(start - first, 0, 2).zero_()
            yield _Keys(keys, first, weights, values[:, keys])

    def __call__(self, seen: BlockActivations) -> Parts:
        size, norm = len(seen.resid_pre), self.norm_before
        scale, z = norm.scale(seen.resid_pre + seen.attn_out), (seen.pattern @ seen.values).transpose(0, 1)
        pattern = seen.pattern / self.block.attention_scale(z) if self.architecture.normed_outputs else seen.pattern
        maps: dict[str, Map] = defaultdict(lambda: seen.resid_pre.new_zeros(size, size))
        mlp = _MLP(self, seen, scale, maps) if self.activation else None
        owns, mixed = [], torch.zeros_like(seen.values)
        for run in self._runs(pattern, seen.values):
            cells, written = (slice(run.first, None), run.keys), run.through(self.W_O)
            owns.append((pattern.diagonal(0, 1, 2)[:, run.keys].T[:, None] @ written)[:, 0])
            mixed[:, run.first :] += run.weights.permute(1, 2, 0) @ run.values
            maps["attention"][cells] = run.lengths(written)
            if self.architecture.parallel:
                continue
            normed = norm.centre(written) * norm.gain
            maps["normed"][cells] = run.lengths(normed) / scale[run.first :]
            if mlp:
                maps["normed_trimmed"][cells] = run.lengths(normed * self.others) / scale[run.first :]
                mlp.add(run, normed, normed if self.architecture.post_norm else written)

        own, context = torch.cat(owns), mixed.transpose(0, 1).flatten(1) @ self.W_O.flatten(0, 1)
        bias = self.block.attention_bias(z)
        splits = {
            "attention": SourceSplit(own, context, bias, seen.attn_out),
            "residual": SourceSplit(own + seen.resid_pre, context, bias, seen.resid_pre + seen.attn_out),
        }
        maps["residual"] = maps["attention"].clone()
        if not self.architecture.parallel:
            splits["normed"] = splits["residual"].normed(norm, seen.mlp_in)
        # An MLP that is not split is a constant, so that the sum can still be checked at the block's output.
        ff = mlp.split(splits["normed"]) if mlp else SourceSplit(0 * own, 0 * own, seen.mlp_out, seen.mlp_out)
        later = self._finish(ff, splits["residual" if not self.architecture.post_norm else "normed"], seen)
        if mlp:
            splits |= later
            for stage in ("normed", "ff"):
                maps[f"{stage}_trimmed"].diagonal().copy_(length(splits[stage].own * self.others))
        for stage, split in splits.items():
            maps[stage].diagonal().copy_(length(split.own))
        maps["weights"] = seen.pattern.mean(0)
        maps["residual_weights"] = maps["weights"] / 2
        maps["residual_weights"].diagonal().add_(0.5)
        return Parts([*later.values()][-1], splits, dict(maps))

    def _finish(self, ff: SourceSplit, skip: SourceSplit, seen: BlockActivations) -> dict[str, SourceSplit]:
        if not self.architecture.post_norm:
            return {"ff": ff, "ff_residual": ff.plus(skip, seen.resid_post)}
        added = ff.plus(skip, ff.true + skip.true)
        return {"ff": ff, "ff_residual": added, "ff_normed": added.normed(self.norm_after, seen.resid_post)}


class _MLP:
    """Takes the parts off the diagonal through the MLP, and adds them up as they go, for the check of the sum."""

    def __init__(
        self, splitter: SourceSplitter, seen: BlockActivations, scale: Float[Tensor, "query 1"], maps: dict[str, Map]
    ) -> None:
        self.splitter, self.seen, self.scale, self.maps = splitter, seen, scale, maps
        inputs = seen.mlp_pre
        self.slopes = slopes(str(splitter.activation), inputs)
        self.bias = precise(splitter.block.mlp_writer.bias)
        if norm := splitter.block.norm_after("mlp"):
            output_scale = norm.scale(splitter.block.mlp_writer.precise()(splitter.block.activate(*inputs)))
            self.slopes = [slope / output_scale for slope in self.slopes]
            self.bias = norm.centre(self.bias) * norm.gain / output_scale + norm.bias
        self.scaled = [slope / scale for slope in self.slopes]
        self.context = torch.zeros_like(seen.mlp_out)
        self.last_scale = splitter.norm_after.scale(seen.mlp_in + seen.mlp_out)
        size = len(self.context)
        self.neurons = scale.new_empty(min(max(PAIRS, size), size**2), inputs[0].shape[1])  # Reused by every tile.

    def _first_query(self, key: int) -> int:
        return key + 1 if self.splitter.architecture.causal else 0

    def _tiles(self, keys: range) -> Iterator[range]:
        """Runs of keys whose pairs fit in `neurons`. In a causal model, later keys have fewer pairs."""
        start, pairs = keys.start, 0
        for key in keys:
            pairs += (own := len(self.context) - self._first_query(key))
            if pairs > len(self.neurons):
                yield range(start, key)
                start, pairs = key, own
        yield range(start, keys.stop)

    def _lengths(self, parts: Float[Tensor, "pair d_model"]) -> dict[str, Float[Tensor, " pair"]]:
        """The parts' lengths with and without the outlier dimensions, in one pass and with no subtraction."""
        outliers = self.splitter.outliers
        aside = parts[:, outliers]
        trimmed = length(parts.index_fill_(1, outliers, 0))
        parts.index_copy_(1, outliers, aside)
        return {"ff": trimmed.hypot(length(aside)), "ff_trimmed": trimmed}

    def add(self, run: _Keys, normed: HeadValues, skip: HeadValues) -> None:
        """Fill in the maps' columns for a run of keys. The MLP reads `normed`, over σ, and `skip` bypasses it."""
        post_norm, size, offset = self.splitter.architecture.post_norm, len(self.context), run.keys.start
        if self.splitter.joins_matrices:
            tables = [run.through(matrices) for matrices in self.splitter.to_neurons]
        else:
            tables = [normed.contiguous() @ reader.weight for reader in self.splitter.readers]
        found: dict[str, list[Tensor]] = defaultdict(list)
        for tile in self._tiles(range(offset, offset + len(skip))):
            keys = [(key - offset, self._first_query(key)) for key in tile]
            weights = [run.weights[at, :, first - run.first :].T for at, first in keys]
            counts = [size - first for _, first in keys]
            neurons = self.neurons[: sum(counts)]
            for (at, first), mix, rows in zip(keys, weights, neurons.split(counts), strict=True):
                torch.mm(mix, tables[0][at], out=rows).mul_(self.scaled[0][first:])
                for table, slope in zip(tables[1:], self.scaled[1:], strict=True):
                    rows.addcmul_(mix @ table[at], slope[first:])
            parts = self.splitter.from_neurons(neurons)
            lengths = self._lengths(parts)
            for (at, first), mix, rows in zip(keys, weights, parts.split(counts), strict=True):
                self.context[first:].add_(rows)
                rows.addmm_(mix / self.scale[first:] if post_norm else mix, skip[at])
            lengths["ff_residual"] = length(parts)
            if post_norm:
                norm, scales = self.splitter.norm_after, torch.cat([self.last_scale[first:, 0] for _, first in keys])
                lengths["ff_normed"] = length(norm.centre(parts) * norm.gain) / scales
            for stage, own in lengths.items():
                found[stage].append(own)
        pairs = skip.new_ones(len(skip), size, dtype=torch.bool).triu_(self._first_query(offset) or -size)
        for stage, tiles in found.items():
            self.maps[stage][:, run.keys] = skip.new_zeros(pairs.shape).masked_scatter_(pairs, torch.cat(tiles)).T

    def split(self, normed: SourceSplit) -> SourceSplit:
        """The MLP's output, once every run of keys has been added."""
        parts = torch.stack([normed.own, normed.bias])
        neurons = parts.new_zeros(2, *self.slopes[0].shape)
        for reader, slope in zip(self.splitter.readers, self.slopes, strict=True):
            inputs = parts @ reader.weight
            inputs[1] += reader.bias
            neurons.addcmul_(inputs, slope)
        own, bias = self.splitter.from_neurons(neurons)
        return SourceSplit(own, self.context, bias + self.bias, self.seen.mlp_out)
