"""A set of phrases costs its own tokens, and not a copy of the prompt for each."""

import numpy as np
import pytest
import tiny
import torch

import analyses
import interp
from interp.data.batches import pad
from interp.data.pairs import Prompts
from interp.models.lens.block_runner import BlockRunner
from interp.models.lens.model import Model
from interp.patching.layout import Layout

PHRASES = [f" x{letter}q{letter}" for letter in "abcdefgh"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_prompt_is_embedded_once_for_all_its_phrases(bridge, monkeypatch, family):
    model, sizes, embed = Model(bridge(family)), [], BlockRunner.embed
    rows = [{"clean": clean, "answer": PHRASES} for clean in (tiny.P, "Mary met")]
    units = Prompts(rows, 64, None, True).needing("a test").tokenise(model.encoder).units
    layout, runner = Layout(model, units, "log_probability"), model.runner

    def counted(self, tokens, **options):
        sizes.append(tokens.numel())
        return embed(self, tokens, **options)

    monkeypatch.setattr(BlockRunner, "embed", counted)
    with model.evaluating():
        x, _ = layout.embed([unit.tokens for unit in units])
        assert sum(sizes) < 2 * (layout.length + 5)
        for row, unit in enumerate(units):
            for column, start in enumerate(layout.tails[row], layout.prompt):
                whole = runner.embed(pad([np.append(unit.tokens, start)], model.device))[0]
                torch.testing.assert_close(x[row, column], whole[0, -1])


@pytest.mark.parametrize("repeats", [60, 2000])
def test_an_answer_past_the_context_is_refused_before_any_pass(bridge, monkeypatch, repeats):
    monkeypatch.delattr(Layout, "__init__")
    with pytest.raises(interp.NormscopeError, match=r"Pair 0.* context"):
        analyses.score(bridge(), [{"clean": tiny.P, "answer": " a" * repeats}])
