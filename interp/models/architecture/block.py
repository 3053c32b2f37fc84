"""A block as its weights and plain tensor operations, with each nonlinear step in the open.

The bridge's blocks cannot run at one position only, or with a step replaced by its tangent. These can. They fire no
hooks, so they serve only a model that has none, and only once `Model.blocks_match` has checked them against it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.models.architecture.attention import Attend, AttentionInputs, KeyValues
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm, precise

Residual = Float[Tensor, "row position d_model"]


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


Step = Normalise | Activate | Attend


class Visitor:
    """What a pass does at each site and each nonlinear step. This one changes nothing, and keeps no gradient."""

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map.without_gradient(x)

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        return step(*inputs)


@dataclass(frozen=True, kw_only=True)
class Block:
    """One layer's weights as they are stored: nothing is folded or centred."""

    architecture: Architecture
    layer: int
    norms: dict[str, Norm]  # By their names in the bridge's block: ln1 is attention's, and ln2 the MLP's.
    q: LinearMap
    k: LinearMap
    v: LinearMap
    o: LinearMap
    mlp_readers: list[LinearMap]  # Into the activation and, in a gated MLP, into the linear branch.
    mlp_writer: LinearMap
    activate: Activate

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        """A head's output, as it lands in the stream, is its z times this. `o.bias` belongs to no head."""
        return precise(self.o.weight).unflatten(0, (self.architecture.n_heads, -1))

    def attend(self, inputs: AttentionInputs, past: KeyValues) -> Attend:
        model = self.architecture
        return Attend(inputs.within(model.window(self.layer)), past, model.d_head, model.score_scale(self.layer))

    def __call__(
        self, x: Residual, inputs: AttentionInputs, past: KeyValues, visitor: Visitor, last_only: bool = False
    ) -> Residual:
        """With `last_only`, the other positions give their keys and values and nothing more."""
        layer, site, step, project = self.layer, visitor.site, visitor.step, visitor.project
        branches = {"ln1": self.architecture.family.attention, "ln2": self.architecture.family.mlp}

        def norm(name: str, place: str, x: Residual) -> Residual:
            return step(name, layer, Normalise(self.norms[name]), x) if place in branches[name].norms else x

        x = site("resid_pre", layer, x)
        read = norm("ln1", "before", x)
        k, v = site("k", layer, project(self.k, read)), site("v", layer, project(self.v, read))
        if last_only:
            x, read = x[:, -1:], read[:, -1:]
        z = step("attention", layer, self.attend(inputs, past), site("q", layer, project(self.q, read)), k, v)
        mid = x + site("attn_out", layer, project(self.o, site("z", layer, z)))
        mid = site("resid_mid", layer, norm("ln1", "sum", mid))
        read = norm("ln2", "before", x if self.architecture.parallel else mid)
        neurons = step("activation", layer, self.activate, *(project(reader, read) for reader in self.mlp_readers))
        post = mid + site("mlp_out", layer, project(self.mlp_writer, neurons))
        return site("resid_post", layer, norm("ln2", "sum", post))
