"""Slow each matrix's learning along the loudest directions of its input, so that the rest can learn faster.

A few directions, the mean among them, are up to 40 times as loud as the 64th. A step along one of those changes a
matrix's output far more than any other step, and would set the learning rate for all. Scaling both the gradient and
Adam's step along them is the same as running Adam on an input whose loudest directions are levelled.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix


class Damping(nn.Module):
    def __init__(self, linear: Any, inputs: Float[Tensor, "token inputs"], count: int) -> None:
        """Level the `count` loudest directions of `inputs` with the next one."""
        super().__init__()
        _, sizes, directions = torch.svd_lowrank(inputs, min(2 * count, *inputs.shape), niter=1)
        count = min(count, len(sizes) // 4)
        self.directions = nn.Buffer(directions[:, :count].contiguous())
        self.removed = nn.Buffer(1 - sizes[count] / sizes[:count, None].clamp(min=1e-30))
        self._linear = [linear]  # In a list, so that its weights are not saved a second time.

    @torch.no_grad()
    def before_step(self, *_: object) -> None:
        stored = self._linear[0].weight.grad
        gradient = stored.T if isinstance(self._linear[0], nn.Linear) else stored
        gradient.addmm_(self.directions, self.removed * (self.directions.T @ gradient), alpha=-1)
        self._before = self.directions.T @ matrix(*self._linear)

    @torch.no_grad()
    def after_step(self, *_: object) -> None:
        weight = matrix(*self._linear)
        weight.addmm_(self.directions, self.removed * (self.directions.T @ weight - self._before), alpha=-1)
