"""A norm as centre, scale and shift, in units that compare across live and frozen norms."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import NormscopeError
from interp.models.architecture.clamp import Clamp
from interp.models.architecture.description import CONSTANT_ABOVE
from interp.models.architecture.dyt import SQUASHES, DyT
from interp.models.placement import resident


def precise(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The tensor, detached, in float32 or in its own dtype if that is wider."""
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def is_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


def check_ln_free_dtype(dtype: torch.dtype) -> None:
    if dtype == torch.float16:
        raise NormscopeError(
            "An LN-free checkpoint cannot run in float16: its norms store weights near 1e6, and float16 ends at "
            "65,504, so every output would be NaN. Use float32."
        )


@dataclass(frozen=True)
class Norm:
    """y = gain · squash(centre(x) / scale(x)) + bias. Only what stands in a norm's place has a `squash`.

    A frozen norm stores its weight and its denominator both √ε too large. Dividing the two by that
    constant changes no output, and leaves a gain that means the same as a live norm's γ/σ.

    A DyT's scale is the constant 1/α, and no norm at all is the identity with α = 1. A sigmoid is read as the tanh that
    it equals, ½ + ½·tanh(αx/2), so that every squash passes through the origin. A clamp has α = 1, and `limits`.
    """

    weight: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    epsilon: float
    centres: bool
    squash: str | None = None
    alpha: float = 1.0
    limits: tuple[Float[Tensor, " d_model"], Float[Tensor, " d_model"]] | None = None

    @classmethod
    def of(cls, module: Any, gain_offset: float = 0.0) -> "Norm":
        """Read a transformers LayerNorm or RMSNorm, which adds `gain_offset` to its stored weight."""
        if not is_norm(module):
            raise NormscopeError(
                f"A norm was replaced by {type(module).__name__}, which TransformerLens ignores: it computes the norm "
                "itself. For DyT or nn.Identity, save the model with interp.save_converted, and load that folder."
            )
        centres = isinstance(module, torch.nn.LayerNorm)
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        weight, bias = (
            precise(resident(module, "weight")),
            resident(module, "bias") if hasattr(module, "bias") else None,
        )
        weight = weight + gain_offset if gain_offset else weight
        return cls(weight, torch.zeros_like(weight) if bias is None else precise(bias), float(epsilon), centres)

    @classmethod
    def absent(cls, ones: Float[Tensor, " d_model"]) -> "Norm":
        """The identity, for a place that has no norm."""
        return cls(ones, 0 * ones, 0.0, False, "identity")

    @classmethod
    def replacing(cls, module: Any, ones: Float[Tensor, " d_model"]) -> "Norm":
        """Read a DyT, a clamp or an nn.Identity that stands in a norm's place. `ones` gives an identity its width."""
        if isinstance(module, Clamp):
            limits = precise(module.low), precise(module.high)
            return cls(precise(module.weight), 0 * ones, 0.0, False, "clamp", limits=limits)
        if isinstance(module, torch.nn.Identity):
            return cls.absent(ones)
        if not isinstance(module, DyT):
            raise NormscopeError(f"A norm was replaced by {type(module).__name__}, which the analyses cannot read.")
        weight, bias = precise(module.weight), precise(0 * module.weight if module.bias is None else module.bias)
        if module.squash == "sigmoid":
            return cls(weight / 2, bias + weight / 2, 0.0, False, "tanh", module.alpha.item() / 2)
        return cls(weight, bias, 0.0, False, module.squash, module.alpha.item())

    def to(self, device: torch.device | str) -> "Norm":
        """The same norm with all of its tensors on a device."""
        limits = self.limits and (self.limits[0].to(device), self.limits[1].to(device))
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device), limits=limits)

    @property
    def saturates(self) -> bool:
        """Whether each channel is bent on its own, so that no one factor for a token describes the norm."""
        return self.squash not in (None, "identity")

    @property
    def state(self) -> str:
        if self.limits:
            return "clamped"
        if self.squash:
            return "dyt" if self.saturates else "absent"
        return "frozen" if self.constant else "live"

    @property
    def kind(self) -> str:
        return self.squash or ("LayerNorm" if self.centres else "RMSNorm")

    @property
    def constant(self) -> bool:
        """Whether the checkpoint divides every token by one constant, which `describe` calls frozen."""
        return self.epsilon > CONSTANT_ABOVE

    @property
    def _unit(self) -> float:
        return self.epsilon**0.5 if self.constant else 1.0

    @cached_property
    def gain(self) -> Float[Tensor, " d_model"]:
        return self.weight / self._unit

    def centre(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale_from(self, squared_length: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """The scale of a vector whose centred length is known."""
        if self.squash:
            return torch.ones_like(squared_length) / self.alpha
        return (squared_length.clamp(min=0) / len(self.weight) + self.epsilon).sqrt() / self._unit

    def squared_length(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape 1"]:
        return self.centre(x).square().sum(-1, keepdim=True)

    def scale(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape 1"]:
        return self.scale_from(self.squared_length(x))

    def normalise(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        if self.limits:
            return x.clamp(*self.limits)
        return SQUASHES[self.squash](self.alpha * x) if self.squash else self.centre(x) / self.scale(x)

    def factor(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape #d_model"]:
        """What `normalise` multiplies centred input by: a number for each token, or in a DyT for each channel."""
        if not self.saturates:
            return 1 / self.scale(x)
        return torch.where(x == 0, self.alpha, self.normalise(x) / x)

    def check(self, dtype: torch.dtype, large_gains: bool = False) -> None:
        """Refuse an LN-free norm that would give nonsense. A norm after a branch may rightly have `large_gains`."""
        if self.constant:
            check_ln_free_dtype(dtype)
        elif not (self.squash or large_gains) and self.weight.abs().median() > 1e3:
            raise NormscopeError(
                f"The norms have the LN-free format's weights (near 1e6) but epsilon {self.epsilon:g}. The weights "
                "were probably saved under the original model's config. Set its epsilon to 1e12."
            )
