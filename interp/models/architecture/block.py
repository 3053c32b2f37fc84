"""A block as its weights and plain tensor operations, with each nonlinear step in the open.

The bridge's blocks cannot run at one position only, or with a step replaced by its tangent. These can. They fire no
hooks, so they serve only a model that has none, and only once `Model.blocks_match` has checked them against it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.errors import UnsupportedError
from interp.models.architecture.attention import Attend, AttentionInputs, Flat, KeyValues
from interp.models.architecture.description import Architecture
from interp.models.architecture.families import Place
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm, precise

Residual = Float[Tensor, "row position d_model"]
Z = Float[Tensor, "*tokens head d_head"]


@dataclass(frozen=True)
class Normalise:
    """A norm as a step of a pass. It acts on the last axis, which is d_head for a norm on each head's q or k."""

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


Step = Normalise | Activate | Attend


class Visitor:
    """What a pass does at each site and each nonlinear step. This one changes nothing, and keeps no gradient."""

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map.without_gradient(x)

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        return step(*inputs)

    def attention(self, block: "Block", x: Residual, inputs: AttentionInputs, past: KeyValues, last: int) -> Residual:
        """What attention adds to the stream `x`, in its `last` positions. Override it to say what each head reads."""
        return block.attention(x, inputs, past, self, last)

    def mlp(self, block: "Block", x: Residual) -> Residual:
        """What the MLP adds to the stream, of which it would read `x`."""
        return block.mlp(x, self)


@dataclass(frozen=True, kw_only=True)
class Block:
    """One layer's weights. No norm is folded in, but `o` and `mlp_writer` include `Architecture.branch_scale`."""

    architecture: Architecture
    layer: int
    norms: dict[str, Norm]  # By their names in the bridge's block, which `Architecture.norm_at` gives.
    q: LinearMap
    k: LinearMap
    v: LinearMap
    o: LinearMap
    mlp_readers: list[LinearMap]  # Into the activation and, in a gated MLP, into the linear branch.
    mlp_writer: LinearMap
    activate: Activate

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        """Attention's output matrix. A norm may follow it: `head_outputs` gives what reaches the stream."""
        return precise(self.o.weight).unflatten(0, (self.architecture.n_heads, -1))

    def head_outputs(self, z: Z) -> Float[Tensor, "*tokens head d_model"]:
        """Each head's output as it lands in the stream. With `attention_bias`, the heads add up to `attn_out`.

        That is z · W_O. Where a norm follows attention, each head then takes that norm's gain, and is divided by the σ
        of all the heads' sum.
        """
        return einsum(self.landed_z(z), self.landed_W_O, "... head d, head d model -> ... head model")

    def attention_bias(self, z: Z) -> Float[Tensor, "*tokens d_model"]:
        """The part of `attn_out` that belongs to no head."""
        bias, norm = precise(self.o.bias), self.norm_after("attention")
        if norm:
            return norm.centre(bias) * norm.gain / self.attention_scale(z) + norm.bias
        return bias.expand(*z.shape[:-2], -1)

    def landed_z(self, z: Z) -> Z:
        """The factor of `head_outputs` that depends on the token: z, over `attention_scale`."""
        z = z.to(precise(self.o.bias).dtype)
        return z / self.attention_scale(z)[..., None] if self.norm_after("attention") else z

    @property
    def landed_W_O(self) -> Float[Tensor, "head d_head d_model"]:
        """The constant factor of `head_outputs`: W_O, times the gain of a norm that follows attention."""
        norm = self.norm_after("attention")
        return norm.centre(self.W_O) * norm.gain if norm else self.W_O

    def attention_scale(self, z: Z) -> Float[Tensor, "*tokens 1"]:
        """The σ by which a norm that follows attention divides the heads' sum, or 1 if there is no such norm."""
        norm, flat = self.norm_after("attention"), z.flatten(-2).to(precise(self.o.bias).dtype)
        return norm.scale(self.o.precise()(flat)) if norm else torch.ones_like(flat[..., :1])

    def norm_after(self, branch: str) -> Norm | None:
        """The norm on the output of `attention` or `mlp`, for a method that splits that output into parts."""
        name = self.architecture.norm_at(branch, "after")
        if name and self.norms[name].saturates:
            raise UnsupportedError(f"A DyT follows this model's {branch}, so its output is no sum of parts.")
        return self.norms[name] if name else None

    def attend(self, inputs: AttentionInputs, past: KeyValues) -> Attend:
        model, layer = self.architecture, self.layer
        return Attend(inputs.of_layer(model, layer), past, model.d_head, model.score_scale(layer), model.score_cap)

    def norm(self, branch: str, place: Place, x: Float[Tensor, "*shape"], visitor: Visitor) -> Float[Tensor, "*shape"]:
        """Apply the norm at one place of `attention` or `mlp`, as a step of the visitor's. With none there, return x.

        A norm on each head's q or k takes them flat, and its step sees them as [row, position, head, d_head].
        """
        if not (name := self.architecture.norm_at(branch, place)):
            return x
        step, width = Normalise(self.norms[name]), len(self.norms[name].weight)
        if width == x.shape[-1]:
            return visitor.step(name, self.layer, step, x)
        return visitor.step(name, self.layer, step, x.unflatten(-1, (-1, width))).flatten(-2)

    def attention(self, x: Residual, inputs: AttentionInputs, past: KeyValues, visitor: Visitor, last: int) -> Residual:
        """What attention adds to the stream, in the `last` positions, or with 0 in all."""
        layer, site, project = self.layer, visitor.site, visitor.project
        read = self.norm("attention", "before", x, visitor)
        k, v = site("k", layer, project(self.k, read)), site("v", layer, project(self.v, read))
        q = self.norm("attention", "q", site("q", layer, project(self.q, read[:, -last:])), visitor)
        z = visitor.step("attention", layer, self.attend(inputs, past), q, self.norm("attention", "k", k, visitor), v)
        return self.attention_output(site("z", layer, z), visitor)

    def attention_output(self, z: Flat, visitor: Visitor) -> Residual:
        return self.norm("attention", "after", visitor.project(self.o, z), visitor)

    def neurons(self, x: Residual, visitor: Visitor) -> Float[Tensor, "row position neuron"]:
        """What the MLP's writer reads, which in a gated MLP is a product."""
        read = self.norm("mlp", "before", x, visitor)
        inputs = [visitor.project(reader, read) for reader in self.mlp_readers]
        return visitor.site("mlp_post", self.layer, visitor.step("activation", self.layer, self.activate, *inputs))

    def mlp(self, x: Residual, visitor: Visitor) -> Residual:
        """What the MLP adds to the stream."""
        written = visitor.project(self.mlp_writer, self.neurons(x, visitor))
        return self.norm("mlp", "after", written, visitor)

    def __call__(
        self, x: Residual, inputs: AttentionInputs, past: KeyValues, visitor: Visitor, last_only: int = 0
    ) -> Residual:
        """Run the block. With `last_only`, only that many last positions have an output.

        Nothing else says how the branches join the stream: every pass, of a circuit too, is a visitor of this one.
        """
        layer, site = self.layer, visitor.site
        x = site("resid_pre", layer, x)
        attended, x = site("attn_out", layer, visitor.attention(self, x, inputs, past, last_only)), x[:, -last_only:]
        mid = site("resid_mid", layer, self.norm("attention", "sum", x + attended, visitor))
        post = mid + site("mlp_out", layer, visitor.mlp(self, x if self.architecture.parallel else mid))
        return site("resid_post", layer, self.norm("mlp", "sum", post, visitor))
