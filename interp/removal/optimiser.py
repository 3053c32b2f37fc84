"""Adam, in coordinates in which each matrix's loudest inputs are turned down.

A few directions hold most of the variance of what a matrix reads. Plain Adam moves every weight equally far, so those
directions take up each step and limit its size, while the rest hardly learn.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.plain import matrix

#: Directions in columns, and the share of each that is taken away.
Damping = tuple[Float[Tensor, "inputs rank"], Float[Tensor, " rank"]]


def damping(x: Float[Tensor, "token inputs"], rank: int) -> Damping:
    """What brings the largest directions of x, its mean among them, down to the size of the next."""
    _, sizes, directions = torch.svd_lowrank(x.float(), min(rank + 8, *x.shape), niter=2)
    rank = min(rank, len(sizes) // 4 + 1)
    return directions[:, :rank].contiguous(), 1 - sizes[rank] / sizes[:rank].clamp(min=1e-30)


class Whitened(torch.optim.Optimizer):
    """Each group is one tensor. Beside `lr` it may have `linear` and its `damping`, and `fixed`: an output direction
    of length 1 in which it must not change."""

    def __init__(self, groups: Iterable[dict[str, Any]], betas: Sequence[float]) -> None:
        super().__init__(groups, {"betas": tuple(betas), "linear": None, "damping": None, "fixed": None, "cols": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (parameter,), (first, second) = group["params"], group["betas"]
            if parameter.grad is None:
                continue
            weight, gradient = parameter, parameter.grad
            if group["linear"] is not None and matrix(group["linear"]) is not parameter:
                weight, gradient = weight.T, gradient.T
            state = self.state[parameter]
            if not state:
                state |= {"step": torch.zeros(()), "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
            state["step"] += 1
            step = state["step"].item()
            _damp(gradient, group["damping"])
            state["mean"].lerp_(gradient, 1 - first)
            state["square"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
            update = torch.sqrt(state["square"], out=gradient)
            if group["cols"] and group["linear"] is not None:
                size = update.mean(0)
                update *= (size / size.median()).clamp(min=group["cols"][1]) ** group["cols"][0]
            update = torch.div(state["mean"], update.add_(1e-12), out=update)
            _damp(update, group["damping"])
            if (fixed := group["fixed"]) is not None:
                update -= (update @ fixed)[..., None] * fixed
            weight.add_(update, alpha=-group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step))


def _damp(x: Float[Tensor, "inputs outputs"], by: Damping | None) -> None:
    if by is not None:
        x.addmm_(by[0] * by[1], by[0].T @ x, alpha=-1)
