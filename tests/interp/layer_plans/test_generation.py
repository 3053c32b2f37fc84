"""Generation in batches, against one prompt and one whole forward pass at a time."""

import pytest
import tiny
import torch
from rebuilt import rebuilt
from simulated_device import simulated_devices

import interp
from interp import Plan
from interp.layer_plans.generation import Opening, continuations
from interp.models.lens.model import Model

STEPS = [0, [1, 2], 1]
TEXTS = ["Mary met John", "a", "John waved at Mary", "one two"]


@torch.no_grad()
def literal(plain, text, most, temperature=0.0, seed=0):
    tokens, generator = tiny.ids(text), torch.Generator().manual_seed(seed)
    start = tokens.shape[1]
    for _ in range(most):
        logits = plain(tokens).logits[0, -1]
        new = (logits / temperature).softmax(-1).multinomial(1, generator=generator) if temperature else logits.argmax()
        if new == 0:
            break
        tokens = torch.cat([tokens, new.view(1, 1)], 1)
    return tiny.tokenizer().decode(tokens[0, start:])


@pytest.mark.parametrize(("family", "temperature"), [("gpt2", 0.0), ("qwen2", 0.0), ("llama", 0.7), ("gpt2", 3.0)])
def test_prompts_of_several_lengths_are_continued_as_each_is_alone(bridge, family, temperature):
    plain = rebuilt(tiny.plain(family).double(), STEPS)
    found = Plan(STEPS).generate(bridge(family), TEXTS, max_new_tokens=6, temperature=temperature, seed=4)
    assert found == [literal(plain, text, 6, temperature, 4 + index) for index, text in enumerate(TEXTS)]


@torch.no_grad()
def test_each_row_ends_at_its_own_limit_stop_or_end_token(bridge):
    model, ids = Model(bridge()), tiny.ids(tiny.P)[0].tolist()
    whole = dict(continuations(model, Plan(STEPS), [Opening(ids, 8)], None))[0]
    stop = whole.text[4:7]
    found = dict(continuations(model, Plan(STEPS), [Opening(ids, 8, [stop]), Opening(ids, 3), Opening(ids, 8)], None))
    assert (found[0].text, found[1].tokens, found[2]) == (whole.text.partition(stop)[0], whole.tokens[:3], whole)
    ended = dict(continuations(model, Plan(STEPS), [Opening(ids, 8)], whole.tokens[4]))[0]
    assert ended.tokens == whole.tokens[: whole.tokens.index(whole.tokens[4])]


@pytest.mark.filterwarnings("ignore:.*MPS")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_host_does_not_wait_for_a_device_at_each_token(folder, bridge, family):
    waits, options = [], {"temperature": 1.0}
    with simulated_devices() as device:
        model = interp.load(folder(family), device="cuda:1")
        for most in (2, 2, 18):  # The first call also checks the bridge.
            before = device.waits
            found = Plan(STEPS).generate(model, TEXTS[:1] * 2, max_new_tokens=most, **options)
            waits.append(device.waits - before)
    assert waits[2] - waits[1] == 1
    assert found == Plan(STEPS).generate(bridge(family, dtype="float32"), TEXTS[:1] * 2, max_new_tokens=18, **options)
