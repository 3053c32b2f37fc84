"""Split one block's vectors by source token (Kobayashi et al., arXiv 2302.00456).

With the attention pattern A, the norms' scales and the activation's slopes held at their true values, the vector at
query i is a sum of one part for each key j and a bias part. A map holds the parts' lengths. Off the diagonal, every
part before the MLP is Σ_h A[h,i,j]·f[j,h], a mix of one vector for each head. So:

- before the MLP, a part's length needs only the heads' Gram matrix for its key;
- the MLP's first matrix is applied to each f[j,h], and only its second to each pair.

Keys are taken a few at a time and only lengths are kept, so nothing of size query × key × width is ever held.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.measures.activation_slopes import slopes
from interp.models.architecture.kernels import product
from interp.models.architecture.norms import Norm, precise
from interp.models.lens.block_activations import BlockActivations, Vectors
from interp.models.lens.model import Model

Map = Float[Tensor, "query key"]
PerHead = Float[Tensor, "key head width"]

KEYS = 64  # Keys whose vectors are held at once.
PAIRS = 1024  # Pairs that go through the MLP at once.
_CAUSAL_KEYS = 8  # A tile is a rectangle, so a wide one would waste work above the diagonal.


def length(x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape"]:
    return torch.linalg.vector_norm(x, dim=-1)


def is_uniform(norm: Norm) -> bool:
    return bool(torch.allclose(norm.gain, norm.gain[0], atol=0))


@dataclass(frozen=True)
class Split:
    """A vector at each query as its own token's part, the sum of the other tokens' parts, and the bias part."""

    own: Vectors
    context: Vectors
    bias: Vectors
    true: Vectors  # What the model computed.

    def normed(self, norm: Norm, true: Vectors) -> "Split":
        factor = norm.gain / norm.scale(self.true)
        own, context, bias = (norm.centre(part) * factor for part in (self.own, self.context, self.bias))
        return Split(own, context, bias + norm.bias, true)

    def plus(self, other: "Split", true: Vectors) -> "Split":
        return Split(self.own + other.own, self.context + other.context, self.bias + other.bias, true)


@dataclass
class Parts:
    """One block and one sequence, by stage.

    The stages are attention, residual, normed, ff, ff_residual and ff_normed, as far as the block has them. Beside
    those, `maps` holds the head-mean `weights`, `residual_weights`, and normed_trimmed and ff_trimmed, which are
    measured without the outlier dimensions. `output` adds up to the block's output.
    """

    output: Split
    splits: dict[str, Split] = field(default_factory=dict)
    maps: dict[str, Map] = field(default_factory=dict)


@dataclass(frozen=True)
class _Keys:
    """A run of keys, and the queries from `first` on, which are all that can attend to them."""

    keys: slice
    first: int
    weights: Float[Tensor, "key head query"]  # Zero where the query is the key.
    values: Float[Tensor, "head key d_head"]

    def through(self, matrices: Float[Tensor, "head d_head width"]) -> PerHead:
        return (self.values @ matrices).transpose(0, 1)

    def lengths(self, vectors: PerHead) -> Map:
        return ((vectors @ vectors.mT) @ self.weights).mul_(self.weights).sum(1).clamp_(min=0).sqrt_().T


class SourceSplitter:
    """Splits any number of sequences in one block. With no `activation` it stops before the MLP."""

    def __init__(self, model: Model, layer: int, activation: str | None) -> None:
        block, self.architecture = model.block(layer), model.architecture
        self.activation = None if self.architecture.parallel else activation
        self.W_O, self.b_O = block.W_O.contiguous(), precise(block.o.bias)
        self.readers, self.writer = [reader.precise() for reader in block.mlp_readers], block.mlp_writer.precise()
        self.norm_before, self.norm_after = (model.norms[name] for name in self.architecture.norms_around_mlp(layer))

    @cached_property
    def outliers(self) -> Int[Tensor, " outlier"]:
        """The 1% of dimensions that the norm after the MLP shrinks most. None, if it shrinks them all alike."""
        norm = self.norm_after
        return norm.gain.abs().argsort(stable=True)[: 0 if is_uniform(norm) else max(1, round(len(norm.gain) / 100))]

    @cached_property
    def others(self) -> Float[Tensor, " d_model"]:
        return torch.ones_like(self.b_O).index_fill_(0, self.outliers, 0)

    @cached_property
    def to_neurons(self) -> list[Float[Tensor, "head d_head neuron"]]:
        norm = self.norm_before
        return [(norm.centre(self.W_O) * norm.gain) @ reader.weight for reader in self.readers]

    @cached_property
    def from_neurons(self) -> Callable[[Tensor], Tensor]:
        return product(self.writer.weight)

    def _runs(self, seen: BlockActivations) -> Iterator[_Keys]:
        for start in range(0, len(seen.resid_pre), KEYS):
            keys, first = slice(start, start + KEYS), start if self.architecture.causal else 0
            weights = seen.pattern[:, first:, keys].permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
            weights.diagonal(start - first, 0, 2).zero_()
            yield _Keys(keys, first, weights, seen.values[:, keys])

    def __call__(self, seen: BlockActivations) -> Parts:
        size, norm = len(seen.resid_pre), self.norm_before
        scale = norm.scale(seen.resid_pre + seen.attn_out)
        maps: dict[str, Map] = defaultdict(lambda: seen.resid_pre.new_zeros(size, size))
        mlp = _MLP(self, seen, scale, maps) if self.activation else None
        owns, mixed = [], torch.zeros_like(seen.values)
        for run in self._runs(seen):
            cells, written = (slice(run.first, None), run.keys), run.through(self.W_O)
            owns.append((seen.pattern.diagonal(0, 1, 2)[:, run.keys].T[:, None] @ written)[:, 0])
            mixed[:, run.first :] += run.weights.permute(1, 2, 0) @ run.values
            maps["attention"][cells] = run.lengths(written)
            if self.architecture.parallel:
                continue
            normed = norm.centre(written) * norm.gain
            maps["normed"][cells] = run.lengths(normed) / scale[run.first :]
            if mlp:
                maps["normed_trimmed"][cells] = run.lengths(normed * self.others) / scale[run.first :]
                mlp.add(run, written if not self.architecture.post_norm else normed)

        own, context = torch.cat(owns), mixed.transpose(0, 1).flatten(1) @ self.W_O.flatten(0, 1)
        bias = self.b_O.expand_as(own)
        splits = {
            "attention": Split(own, context, bias, seen.attn_out),
            "residual": Split(own + seen.resid_pre, context, bias, seen.resid_pre + seen.attn_out),
        }
        maps["residual"] = maps["attention"].clone()
        if not self.architecture.parallel:
            splits["normed"] = splits["residual"].normed(norm, seen.mlp_in)
        # An MLP that is not split is a constant, so that the sum can still be checked at the block's output.
        ff = mlp.split(splits["normed"]) if mlp else Split(0 * own, 0 * own, seen.mlp_out, seen.mlp_out)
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

    def _finish(self, ff: Split, skip: Split, seen: BlockActivations) -> dict[str, Split]:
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
        self.slopes = slopes(str(splitter.activation), [reader(seen.mlp_in) for reader in self.splitter.readers])
        self.scaled = [slope / scale for slope in self.slopes]
        self.context = torch.zeros_like(seen.mlp_out)
        self.last_scale = self.splitter.norm_after.scale(seen.mlp_in + seen.mlp_out)

    def add(self, run: _Keys, skip: PerHead) -> None:
        architecture, size = self.splitter.architecture, len(self.context)
        tables = [run.through(matrices) for matrices in self.splitter.to_neurons]
        step = max(1, min(PAIRS // (size - run.first), _CAUSAL_KEYS if architecture.causal else KEYS))
        for start in range(0, len(skip), step):
            here = slice(start, min(start + step, len(skip)))
            keys = slice(run.keys.start + start, run.keys.start + here.stop)
            first = keys.start + 1 if architecture.causal else 0
            weights = run.weights[here, :, first - run.first :].mT
            neurons = (weights @ tables[0][here]).mul_(self.scaled[0][first:])
            for table, slope in zip(tables[1:], self.scaled[1:], strict=True):
                neurons.addcmul_(weights @ table[here], slope[first:])
            parts = self.splitter.from_neurons(neurons)
            self.context[first:] += parts.sum(0)
            self.maps["ff"][first:, keys] = length(parts).T
            self.maps["ff_trimmed"][first:, keys] = length(parts * self.splitter.others).T
            parts.baddbmm_(weights if not architecture.post_norm else weights / self.scale[first:], skip[here])
            self.maps["ff_residual"][first:, keys] = length(parts).T
            if architecture.post_norm:
                norm = self.splitter.norm_after
                self.maps["ff_normed"][first:, keys] = (
                    length(norm.centre(parts) * norm.gain).T / self.last_scale[first:]
                )

    def split(self, normed: Split) -> Split:
        parts = torch.stack([normed.own, normed.bias])
        neurons = parts.new_zeros(2, *self.slopes[0].shape)
        for reader, slope in zip(self.splitter.readers, self.slopes, strict=True):
            inputs = parts @ reader.weight
            inputs[1] += reader.bias
            neurons.addcmul_(inputs, slope)
        own, bias = self.splitter.from_neurons(neurons)
        return Split(own, self.context, bias + self.splitter.writer.bias, self.seen.mlp_out)
