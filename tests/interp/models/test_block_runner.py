"""Running part of a model gives what plain transformers gives."""

import copy

import pytest
import tiny
import torch

from interp.models.architecture.attention import KeyValues
from interp.models.lens.model import Model

TOKENS = torch.randint(5, tiny.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))


def run(runner, tokens, real=None, start=0, pasts=(None,) * tiny.LAYERS):
    residual, frame = runner.embed(tokens, real, start)
    for layer, past in enumerate(pasts):
        residual = runner.block(layer, residual, frame, past)
    return runner.logits(residual)


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.VARIANTS)
@torch.no_grad()
def test_block_by_block_equals_transformers_on_padded_rows(bridge, family):
    real = torch.arange(9) < torch.tensor([[9], [5]])
    found, plain = run(Model(bridge(family)).runner, TOKENS, real), tiny.plain(family).double()
    torch.testing.assert_close(found[:1], plain(TOKENS[:1]).logits, rtol=0, atol=1e-5)
    torch.testing.assert_close(found[1:, :5], plain(TOKENS[1:, :5]).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", tiny.CAUSAL + tiny.VARIANTS)
@torch.no_grad()
def test_a_prefix_can_be_continued_twice(bridge, family):
    runner, pasts = Model(bridge(family)).runner, [KeyValues() for _ in range(tiny.LAYERS)]
    whole = run(runner, TOKENS)
    run(runner, TOKENS[:, :6], pasts=pasts)
    for _ in range(2):
        suffix = run(runner, TOKENS[:, 6:], start=6, pasts=[copy.copy(past) for past in pasts])
        torch.testing.assert_close(suffix, whole[:, 6:], rtol=0, atol=1e-5)
