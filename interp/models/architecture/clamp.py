"""A frozen norm with limits, which keeps a gated MLP from running away."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


class Clamp(nn.Module):
    """y = weight ⊙ clamp(x, low, high). Each channel has its own fixed limits, with zero between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width), requires_grad=False)
        self.low, self.high = (nn.Buffer(torch.full((width,), limit)) for limit in (-torch.inf, torch.inf))

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        return x.clamp(self.low, self.high) * self.weight
