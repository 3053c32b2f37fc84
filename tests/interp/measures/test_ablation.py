"""The tiled ablations against whole logits, at sizes and strengths that the tiny models never reach."""

import pytest
import torch

from interp.measures.final_ablation import Ablator
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm
from interp.models.architecture.readout import Readout


@pytest.mark.parametrize(("epsilon", "strength"), [(1e-5, 1), (1e-5, 3e3), (1e12, 3e3)])
def test_tiles_and_runs_that_move_far_equal_the_whole_computation(epsilon, strength):
    torch.manual_seed(0)
    r, vectors, shift, W_U, b_U = (torch.randn(*s).double() for s in [(40, 8), (3, 8), (40, 3), (150, 8), (150,)])
    norm = Norm((1 + torch.rand(8).double()) * max(1, epsilon**0.5), torch.randn(8).double(), epsilon, centres=True)
    targets, shift = torch.randint(150, (40,)), strength * shift
    ablate = Ablator(Readout(norm, LinearMap(W_U.T, b_U)), norm.centre(vectors), together=2)
    ablate.tile = 64

    def whole(moved, scale_of):
        normed = norm.weight * norm.centre(moved) / (scale_of.var(-1, correction=0, keepdim=True) + epsilon).sqrt()
        log_p = ((normed + norm.bias) @ W_U.T + b_U).log_softmax(-1)
        return torch.stack([-log_p[range(40), targets], -(log_p.exp() * log_p).sum(-1)], -1)

    singles = [r + shift[:, k, None] * vectors[k] for k in range(3)]
    together = [r + shift[:, :k] @ vectors[:k] for k in (1, 2)]
    runs = [(r, r), *((x, scale_of) for x in singles for scale_of in (x, r)), *((x, x) for x in together)]
    expected = torch.stack([whole(*run) for run in runs], 1)
    torch.testing.assert_close(ablate(r, shift, targets), expected, rtol=1e-8, atol=1e-8)
