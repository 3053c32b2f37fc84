"""What the norms do in a changed run, which is one with a patch, an ablation or any other intervention.

    live       each norm acts as it always does
    frozen     a live norm divides by the σ that it had at that token in the untouched run
    restored   what stands in an LN-free model's norms also divides by σ(changed) / σ(untouched) at that token

The untouched run is always the model's own, bit for bit, so whatever differs from a live run is the norms' doing.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.architecture.block import Normalise, Step, Visitor
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm

NormMode = Literal["live", "frozen", "restored"]
Key = tuple[str, int]  # A site or a step, and its layer.
#: `Norm.squared_length` for each row and token. A norm on q or k may have an axis of heads before the last.
Squared = Float[Tensor, "*tokens 1"]
#: A restored norm has no ε, so this bounds its σ² from below, as a share of the untouched one. Where an ablation leaves
#: nothing of a vector, the norm then gives its bias, as a live one does, and does not magnify the rounding error.
_LEAST_SHARE = 1e-6


def acts_on(norm: Norm, norms: NormMode) -> bool:
    """Whether this norm behaves otherwise than it does in a live run."""
    return norms != "live" and (norm.state == "live") == (norms == "frozen")


def is_linear(norm: Norm, norms: NormMode) -> bool:
    """Whether a changed run's norm is an affine map at each token."""
    return norms == "frozen" if acts_on(norm, norms) else norm.state in ("frozen", "absent")


@dataclass(frozen=True)
class ChangedNorm(Normalise):
    """A norm in a changed run. Every intervention divides by its `scale_from`."""

    norms: NormMode
    untouched: Squared

    def scale_from(self, squared: Squared) -> Squared:
        """What a vector of this squared length is divided by."""
        if not acts_on(self.norm, self.norms):
            return self.norm.scale_from(squared)
        scale = self.norm.scale_from(self.untouched)
        if self.norms == "frozen":
            return scale
        return scale * (squared / self.untouched.clamp(min=1e-20)).clamp(min=_LEAST_SHARE).sqrt()

    def normalise(self, x: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens width"]:
        norm = self.norm
        if not acts_on(norm, self.norms):
            return norm.normalise(x)
        scale = self.scale_from(self.untouched if self.norms == "frozen" else norm.squared_length(x))
        return norm.normalise(x / (scale * norm.alpha)) if norm.saturates else norm.centre(x) / scale

    def __call__(self, x: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens width"]:
        return torch.addcmul(self.norm.bias, self.normalise(x), self.norm.gain)

    def minus_own(self, x: Float[Tensor, "*tokens width"], squared: Squared) -> Float[Tensor, "*tokens width"]:
        """What this adds to the checkpoint's own norm, for an `x` of this squared length. Zero if x is untouched."""
        own = replace(self, untouched=squared)
        if self.norm.saturates:
            return self(x) - own(x)
        return self.norm.centre(x) * (1 / self.scale_from(squared) - 1 / own.scale_from(squared)) * self.norm.gain


@dataclass(frozen=True)
class _Untouched(ChangedNorm):
    """The model's own output, with the gradient of a changed run."""

    def __call__(self, x: Tensor) -> Tensor:
        own = Normalise(self.norm)(x.detach())
        return own + ((changed := super().__call__(x)) - changed.detach()) if x.requires_grad else own


@dataclass
class NormRecord:
    """What one untouched run's norms read, as far as its changed runs need it."""

    norms: NormMode = "live"
    squared: dict[Key, Squared] = field(default_factory=dict)

    def recording(self, key: Key, step: Step, x: Tensor) -> Step:
        """The step for the untouched run, whose input `x` is noted."""
        if not (isinstance(step, Normalise) and acts_on(step.norm, self.norms)):
            return step
        self.squared[key] = step.norm.squared_length(x.detach())
        return _Untouched(step.norm, self.norms, self.squared[key])

    def changed(self, key: Key, step: Step, rows: Tensor | slice, columns: int) -> Step:
        """The step for a changed run of some of the rows, and of the last `columns`."""
        if not (isinstance(step, Normalise) and key in self.squared):
            return step
        return ChangedNorm(step.norm, self.norms, self.squared[key][rows, -columns:])


@dataclass
class ChangedPass(Visitor):
    """A changed run of the rows `rows` of an untouched one."""

    record: NormRecord
    rows: Tensor | slice

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        return linear_map(x) if x.requires_grad else linear_map.without_gradient(x)

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        return self.record.changed((name, layer), step, self.rows, inputs[0].shape[1])(*inputs)
