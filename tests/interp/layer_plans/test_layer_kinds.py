"""Where layers differ in their window or rotary angles, each keeps its own wherever a plan runs it."""

from contextlib import ExitStack

import pytest
import tiny
import torch

from interp import Plan

STEPS = [2, [0, 1], 1, 0]


def literal_logits(plain, tokens):
    """Each of transformers' blocks is called with the mask and the angles that it gets in the model's own pass."""
    body, calls = plain.base_model, {}
    blocks, norm = (body.h, body.ln_f) if hasattr(body, "h") else (body.layers, body.norm)
    with ExitStack() as hooks:
        for block in blocks:
            keep = block.register_forward_pre_hook(lambda at, *call: calls.update({at: call}), with_kwargs=True)
            hooks.enter_context(keep)
        plain(tokens, use_cache=False)
    x = calls[blocks[0]][0][0]
    for step in STEPS:
        group = [blocks[layer] for layer in (step if isinstance(step, list) else [step])]
        outputs = [block(x, **calls[block][1]) for block in group]
        x = torch.stack([y[0] if isinstance(y, tuple) else y for y in outputs]).mean(0)
    with norm.register_forward_pre_hook(lambda *_: (x,)):
        return plain(tokens, use_cache=False).logits


@pytest.mark.parametrize("family", ["qwen2", *tiny.VARIANTS])
@torch.no_grad()
def test_logits_and_cached_generation_equal_the_literal_computation(bridge, family):
    plain, tokens, plan = tiny.plain(family).double(), tiny.ids(tiny.P), Plan(STEPS)
    torch.testing.assert_close(plan.logits(bridge(family), tokens), literal_logits(plain, tokens), rtol=1e-5, atol=1e-4)
    for _ in range(4):
        tokens = torch.cat([tokens, literal_logits(plain, tokens)[:, -1:].argmax(-1)], 1)
    new = tiny.tokenizer().decode(tokens[0, -4:]).partition(tiny.END)[0]
    assert plan.generate(bridge(family), [tiny.P, tiny.P[:-3]], max_new_tokens=4, bos=False)[0] == new
