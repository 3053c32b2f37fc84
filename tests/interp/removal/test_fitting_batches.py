"""What is mixed into the batches that a twin is fitted on."""

import re

import pytest
import tiny
import torch

from interp.models.lens.model import Model
from interp.removal import continuations
from interp.removal.continuations import Continuations
from interp.removal.editable_model import EditableModel
from interp.removal.fitting_text import FittingText
from interp.removal.fold import fold
from interp.removal.recipes import RECIPES


@pytest.fixture(scope="module")
def text(bridge):
    documents = enumerate(f"{tiny.P}{' the' * n}" for n in range(40))
    return FittingText(documents, Model(bridge()).encoder, RECIPES["quick-3"], 0)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@torch.no_grad()
def test_every_second_short_row_ends_in_what_the_original_predicts(text, monkeypatch, family):
    monkeypatch.setattr(continuations, "_TEMPERATURE", 1e-6)
    teacher = EditableModel(tiny.plain(family).requires_grad_(False))
    own, before = Continuations(teacher, fold(teacher), text.encoder, 0), text.batch(0, 4)
    after = own.written_into(before, 0)
    assert torch.equal(after[1::2], before[1::2]) and not torch.equal(after, before)
    predicted = tiny.plain(family)(after[::2]).logits[..., : len(text.encoder.tokenizer)].argmax(-1)
    assert torch.equal(predicted[:, -4:-1], after[::2, -3:])


def test_a_batch_is_the_same_whenever_it_is_asked_for(text):
    teacher = EditableModel(tiny.plain().requires_grad_(False))
    own, tokens = Continuations(teacher, fold(teacher), text.encoder, 0), text.batch(0, 4)
    first, other, again = (own.written_into(tokens, number) for number in (5, 6, 5))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_row_ends_in_numbers_that_rise(text):
    for number in range(5):
        row = text.encoder.tokenizer.decode(text.varied_batch(number, 2)[1])
        first, second = map(int, re.findall(r"\d+", row)[:2])
        assert 0 < second - first < 40
