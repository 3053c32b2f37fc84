"""A causal block as plain tensor operations, with each nonlinear step in the open.

The bridge's blocks cannot run at one position only, or with a step replaced by its tangent. These can. They fire no
hooks, so they serve only a model that has none, and `interp.patching.partial_passes` checks them against the bridge first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from interp.models.architecture.linear import LinearMap, mlp_maps
from interp.models.architecture.norms import Norm
from interp.models.lens.block_runner import KeyValues, Residual
from interp.models.lens.model import Model

Flat = Float[Tensor, "row position heads_times_d_head"]
Heads = Float[Tensor, "row head position d_head"]


@dataclass(frozen=True)
class Normalise:
    norm: Norm
    kind = "norms"

    def __call__(self, x: Residual) -> Residual:
        norm, wide = self.norm, x.to(self.norm.weight.dtype)
        if norm.squash:
            return (norm.normalise(wide) * norm.gain + norm.bias).to(x.dtype)
        if norm.centres:
            return functional.layer_norm(wide, x.shape[-1:], norm.weight, norm.bias, norm.epsilon).to(x.dtype)
        return functional.rms_norm(wide, x.shape[-1:], norm.weight, norm.epsilon).to(x.dtype)

    def relevance(self, x: Residual) -> Residual:
        """The same value, with a gradient that takes the scale, or a DyT's tanh(αx)/x, for a constant."""
        norm, wide = self.norm, x.to(self.norm.weight.dtype)
        return (norm.centre(wide) * norm.factor(wide.detach()) * norm.gain + norm.bias).to(x.dtype)


@dataclass(frozen=True)
class Activate:
    """The MLP's activation. In a gated MLP that includes its product with `linear`."""

    function: Callable[[Tensor], Tensor]
    kind = "activation"

    def __call__(self, x: Float[Tensor, "*shape"], linear: Float[Tensor, "*shape"] | None = None) -> Tensor:
        return self.function(x) if linear is None else self.function(x) * linear

    def relevance(self, x: Float[Tensor, "*shape"], linear: Float[Tensor, "*shape"] | None = None) -> Tensor:
        """The same value, with φ(x)/x for φ′(x), and half the gradient for each factor of a gate."""
        nonzero = x.detach().masked_fill(x == 0, 1e-4)
        y = x * (self.function(nonzero) / nonzero)
        return y if linear is None else (y * linear + (y * linear).detach()) / 2


@dataclass(frozen=True)
class Scene:
    """Where some rows' tokens stand. They are the last of each row's `key` positions, so fewer are a slice away."""

    hidden: Bool[Tensor, "row 1 query key"]
    rotary: Sequence[Float[Tensor, "row query d_rotary"]]  # Cosines and sines, or nothing.

    def part(self, rows: Tensor | slice, queries: int) -> "Scene":
        return Scene(self.hidden[rows, :, -queries:], tuple(angles[rows, -queries:] for angles in self.rotary))

    def rotate(self, x: Heads) -> Heads:
        if not self.rotary:
            return x
        cos, sin = (angles[:, None, -x.shape[2] :] for angles in self.rotary)
        turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


@dataclass(frozen=True)
class Attend:
    """Softmax and its two products. It extends `past` with the keys and values that it is given."""

    scene: Scene
    past: KeyValues
    d_head: int
    scale: float
    kind = "attention"

    def heads(self, x: Flat) -> Heads:
        return rearrange(x, "row position (head d) -> row head position d", d=self.d_head)

    def scores(self, q: Flat, keys: Heads) -> Float[Tensor, "row head query key"]:
        queries = self.scene.rotate(self.heads(q))
        grouped = rearrange(queries, "row (kv group) query d -> row kv (group query) d", kv=keys.shape[1])
        scores = (grouped @ keys.mT).view(*queries.shape[:3], -1) * self.scale
        return scores.masked_fill(self.scene.hidden[:, :, -q.shape[1] :], torch.finfo(scores.dtype).min)

    def __call__(self, q: Flat, k: Flat, v: Flat) -> Flat:
        keys, values = self.past.update(self.scene.rotate(self.heads(k)), self.heads(v))
        z = self.scores(q, keys).softmax(-1).view(*keys.shape[:2], -1, keys.shape[2]) @ values
        return rearrange(z, "row kv (group query) d -> row query (kv group d)", query=q.shape[1])

    relevance = __call__  # RelP leaves attention's gradient as it is.


Step = Normalise | Activate | Attend


class Visitor:
    """What a pass does at each site and each nonlinear step. This one changes nothing, and keeps no gradient."""

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map.quickly(x)

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        return step(*inputs)


class Block:
    def __init__(self, model: Model, layer: int) -> None:
        block, family = model.bridge.blocks[layer], model.family
        self.layer, self.parallel, self.norm_first = layer, family.parallel, family.norm_first
        self.q, self.k, self.v, self.o = (LinearMap.of(block.attn.get_submodule(name)) for name in "qkvo")
        *self.readers, self.writer = mlp_maps(model, layer)
        self.ln1, self.ln2 = (Normalise(model.norms[f"blocks.{layer}.ln{k}"]) for k in (1, 2))
        mlp = block.mlp.original_component
        self.activate = Activate(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.act)
        self.d_head = len(self.q.weight) // model.n_heads
        by_depth = getattr(model.config, "scale_attn_by_inverse_layer_idx", False)
        self.scale = self.d_head**-0.5 / (layer + 1 if by_depth else 1)

    def attend(self, scene: Scene, past: KeyValues) -> Attend:
        return Attend(scene, past, self.d_head, self.scale)

    def __call__(self, x: Residual, scene: Scene, past: KeyValues, visitor: Visitor, last_only: bool) -> Residual:
        """With `last_only`, the other positions give their keys and values and nothing more."""
        layer, site, step, project = self.layer, visitor.site, visitor.step, visitor.project
        x = site("resid_pre", layer, x)
        read = step("ln1", layer, self.ln1, x) if self.norm_first else x
        k, v = site("k", layer, project(self.k, read)), site("v", layer, project(self.v, read))
        if last_only:
            x, read = x[:, -1:], read[:, -1:]
        z = step("attention", layer, self.attend(scene, past), site("q", layer, project(self.q, read)), k, v)
        mid = x + site("attn_out", layer, project(self.o, site("z", layer, z)))
        mid = site("resid_mid", layer, mid if self.norm_first else step("ln1", layer, self.ln1, mid))
        read = step("ln2", layer, self.ln2, x if self.parallel else mid) if self.norm_first else mid
        neurons = step("activation", layer, self.activate, *(project(reader, read) for reader in self.readers))
        post = mid + site("mlp_out", layer, project(self.writer, neurons))
        return site("resid_post", layer, post if self.norm_first else step("ln2", layer, self.ln2, post))
