"""Frozen norms: in a changed run, each norm divides by the σ that it had at that token in the untouched run.

Centring, gain and bias stay. The untouched run is the model's own, bit for bit, so whatever differs from a run with
live norms is the norms' doing. This is not a checkpoint's constant σ, which `Norm.constant` reports: the code says
that a σ is *held*. A norm that is constant already, or a DyT, has nothing to hold and is left as it is.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.architecture.block import Normalise, Step
from interp.models.architecture.norms import Norm

#: σ for each row and token. A norm on q or k may have an axis of heads before the last.
Scale = Float[Tensor, "row position *head 1"]


def held(norm: Norm, x: Float[Tensor, "*shape width"], scale: Float[Tensor, "*#shape 1"]) -> Tensor:
    """The norm's output with `scale` in place of x's own σ."""
    return torch.addcmul(norm.bias, norm.centre(x) / scale, norm.gain)


class _LiveValueHeldGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        ctx.norm, ctx.scale = norm, scale
        return Normalise(norm)(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.norm.centre(gradients[0] * ctx.norm.gain) / ctx.scale, None, None


@dataclass(frozen=True)
class _Record(Normalise):
    scales: dict[tuple[str, int], Scale]
    key: tuple[str, int]

    def __call__(self, x: Tensor) -> Tensor:
        self.scales[self.key] = scale = self.norm.scale(x.detach())
        return _LiveValueHeldGradient.apply(x, self.norm, scale)


@dataclass(frozen=True)
class _Hold(Normalise):
    scale: Scale

    def __call__(self, x: Tensor) -> Tensor:
        return held(self.norm, x, self.scale[:, -x.shape[1] :])


@dataclass
class NormScales:
    """Every live norm's σ in one untouched run, by step name and layer. Use it in a `Visitor.step`:

        scales.recording(name, layer, step)(*inputs)       # in the untouched run
        scales.holding(name, layer, step, rows)(*inputs)   # in a changed one

    Any other kind of step is passed through.
    """

    scales: dict[tuple[str, int], Scale] = field(default_factory=dict)

    def recording(self, name: str, layer: int, step: Step) -> Step:
        """A step with the same output, which keeps its σ. Its gradient takes σ for a constant."""
        if isinstance(step, Normalise) and step.norm.state == "live":
            return _Record(step.norm, self.scales, (name, layer))
        return step

    def holding(self, name: str, layer: int, step: Step, rows: Tensor | slice = slice(None)) -> Step:
        """A step that divides by the kept σ of `rows`. It may be given only the last columns of the recorded run."""
        if isinstance(step, Normalise) and step.norm.state == "live":
            return _Hold(step.norm, self.scales[name, layer][rows])
        return step
