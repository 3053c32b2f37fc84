"""What is mixed into the batches that a twin is fitted on."""

import numpy as np
import pytest
import tiny
import torch

from interp.models.lens.model import Model
from interp.removal.editable_model import EditableModel
from interp.removal.fitting_text import UNWRITTEN, FittingText
from interp.removal.fold import fold
from interp.removal.recipes import RECIPES
from interp.removal.samples import Sampler

QUICK = RECIPES["quick-4"]


@pytest.fixture(scope="module")
def text(bridge):
    documents = enumerate(f"{tiny.P}{' the' * n}" for n in range(40))
    return FittingText(documents, Model(bridge()).encoder, QUICK, 0)


def sampler(text, family="gpt2", temperature=1.0):
    teacher = EditableModel(tiny.plain(family).requires_grad_(False))
    return Sampler(teacher, fold(teacher), text.encoder, temperature)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@torch.no_grad()
def test_unwritten_tokens_become_what_the_original_predicts_and_the_rest_stay(text, family):
    before = torch.cat([text.varied_batch(number, 4, QUICK.rows) for number in range(3)])
    after, unwritten = before.clone(), before == UNWRITTEN
    sampler(text, family, 1e-6).complete([after], np.random.default_rng(0))
    assert unwritten.any() and torch.equal(after[~unwritten], before[~unwritten])
    predicted = tiny.plain(family)(after).logits[..., : len(text.encoder.tokenizer)].argmax(-1)
    assert torch.equal(predicted[:, :-1][unwritten[:, 1:]], after[unwritten])


@torch.no_grad()
def test_samples_follow_the_originals_distribution(text):
    rows = torch.tensor([[7, UNWRITTEN]]).repeat(4000, 1)
    sampler(text).complete([rows], np.random.default_rng(0))
    log_p = tiny.plain()(rows[:1, :1]).logits[0, 0, : len(text.encoder.tokenizer)].log_softmax(-1)
    drawn = log_p[rows[:, 1]]
    assert abs(drawn.mean() - (log_p.exp() * log_p).sum()) < 4 * drawn.std() / len(rows) ** 0.5


def test_a_batch_is_the_same_whenever_it_is_asked_for(text):
    first, other, again = (text.varied_batch(number, 4, QUICK.rows) for number in (5, 6, 5))
    assert torch.equal(first, again) and not torch.equal(first, other)
