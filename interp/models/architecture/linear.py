"""A bridge's linear layers as plain tensors, in one orientation for every family."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.models.architecture import kernels
from interp.models.architecture.norms import precise
from interp.models.lens.model import Model
from interp.removal.editable_model import matrix


@dataclass(frozen=True)
class LinearMap:
    weight: Float[Tensor, "inputs outputs"]
    bias: Float[Tensor, " outputs"]

    @classmethod
    def of(cls, component: Any) -> "LinearMap":
        linear = component.original_component
        weight = matrix(linear).detach()
        # GPT-2's q, k and v are slices of one matrix, and oneDNN is several hundred times slower on a slice.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return cls(dense, dense.new_zeros(dense.shape[1]) if linear.bias is None else linear.bias.detach().contiguous())

    def precise(self) -> "LinearMap":
        return LinearMap(precise(self.weight), precise(self.bias))

    def __call__(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        return functional.linear(x.contiguous(), self.weight.T, self.bias)

    def quickly(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        """With no gradient."""
        return kernels.linear(x, self.weight.T, self.bias)


def mlp_maps(model: Model, layer: int) -> list[LinearMap]:
    """Into the activation, into the linear branch if the MLP is gated, and out to the stream."""
    mlp = model.bridge.blocks[layer].mlp
    return [LinearMap.of(mlp.get_submodule(name)) for name in ["gate"] * model.family.gated_mlp + ["in", "out"]]
