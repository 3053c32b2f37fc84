"""Dynamic Tanh, which takes a norm's place and uses no statistics (Zhu et al., arXiv 2503.10622)."""

from collections.abc import Callable
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.validation import validated

Squash = Literal["tanh", "hardtanh", "sigmoid", "identity"]
SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "hardtanh": nn.functional.hardtanh,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class DyT(nn.Module):
    """y = weight ⊙ tanh(α · x) + bias, with one α for the whole layer.

    Args:
        width: The size of the last axis.
        alpha: α's initial value.
        squash: `tanh`, or one of the paper's ablations: `hardtanh`, `sigmoid` or `identity`.
        learn_alpha: False keeps α at its initial value.
        bias: The paper's LLaMA models have none.

    Example:
        >>> import torch
        >>> interp.DyT(2)(torch.tensor([0.0, 100.0])).tolist()
        [0.0, 1.0]
    """

    @validated
    def __init__(
        self, width: int, alpha: float = 0.5, *, squash: Squash = "tanh", learn_alpha: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        self.squash = squash
        self.alpha = nn.Parameter(torch.full((1,), float(alpha)), requires_grad=learn_alpha)
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        y = SQUASHES[self.squash](self.alpha * x) * self.weight
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, squash={self.squash!r}"
