"""The paper's own method of removal."""

import json

import pytest
import tiny
import torch
import transformers

import interp
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableModel
from interp.removal.paper_method import Task, auxiliary_loss, cosine, switches
from interp.removal.recipes import RECIPES

TOKENS = tiny.ids(tiny.P)
SMALL = RECIPES["paper-small"]
PUBLISHED = {"paper-small": 157, "paper-medium": 259, "paper-large": 310, "paper-xl": 413}  # million tokens


@pytest.mark.parametrize(("name", "tokens"), PUBLISHED.items())
@pytest.mark.parametrize("budget", [None, 10**7, 10**5, 8192])
@pytest.mark.parametrize("layers", [None, 1, 6, 30])
def test_every_schedule_removes_every_norm_in_order_at_any_scale(name, tokens, budget, layers):
    assert round(RECIPES[name].batches_read * 1024 / 1e6) == tokens
    recipe = RECIPES[name].scaled(1024, budget, None)
    *sites, (final, _) = switches(recipe, layers or recipe.layers)
    order = [step for step, _ in sites[1::2]] + [step for phase in zip(*sites[::2], strict=True) for step in phase]
    assert [*order, final] == sorted([*order, final])
    assert final < recipe.steps
    assert budget is None or 0.9 * budget < recipe.batches_read * 1024 <= budget


def test_the_small_schedule_is_the_published_one():
    steps = switches(SMALL, 12)
    assert (steps[0], steps[1], steps[22], steps[23], steps[24]) == (
        (44, 68),
        (20, 20),
        (66, 101),
        (42, 42),
        (104, 104),
    )
    assert [cosine(SMALL)(step) for step in (0, 24, 300)] == pytest.approx([0.04, 1, 0.5])


def test_the_auxiliary_target_leaves_out_the_first_token_and_ends_of_text():
    scales = torch.tensor([[9.0, 1, 5, 3]], requires_grad=True)
    loss = auxiliary_loss(scales, torch.tensor([[7, 7, 0, 7]]), separator=0)
    assert loss.item() == (49 + 1 + 9 + 1) / 4
    assert torch.autograd.grad(loss, scales)[0].tolist() == [[3.5, -0.5, 1.5, 0.5]]


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@torch.no_grad()
def test_values_read_the_real_norm_after_queries_and_keys_stop_and_export_changes_nothing(family):
    model = EditableModel(tiny.plain(family))
    task, layer = Task(model, SMALL, TOKENS, 0, remove=True), model.branches[0]

    def read(step):
        with watching((), layer.readers) as (_, outputs):
            task((step, TOKENS))
        return torch.cat([outputs[reader][0] for reader in layer.readers], -1)

    live, between, frozen = map(read, (0, 50, 70))
    values = (between == live).all(0)
    assert values[-len(model.value_columns) :].equal(model.value_columns)
    assert between[:, ~values].equal(frozen[:, ~values])
    assert not (frozen == live).all(0).any()

    scale, record = layer.norm.mean_scale.item(), {f"scale {site}": 1.0 for site in range(len(model.norms))}
    task.track(50, dict(record))  # σ̄ moves until the values' switch, and then stays.
    task.track(68, dict(record))
    assert layer.norm.mean_scale.item() == pytest.approx(SMALL.momentum * scale + 1 - SMALL.momentum)
    expected = task((299, TOKENS))["cross_entropy"]
    task.export()
    torch.testing.assert_close(model.module(TOKENS, labels=TOKENS).loss, expected)


@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_the_values_are_the_columns_that_attention_mixes(family):
    """With the values at zero, attention writes only its bias."""
    model = EditableModel(tiny.plain(family).requires_grad_(False))
    layer = model.branches[0]
    layer.readers[-1].register_forward_hook(lambda _, __, output: output * ~model.value_columns)
    with watching([layer.writer]) as (inputs, _):
        model.final(TOKENS)
    assert (inputs[layer.writer].abs().max(), model.value_columns.sum()) == (0, tiny.WIDTH)


def test_one_call_gives_the_published_format_its_control_and_the_comparison(folder, tmp_path):
    out, control = tmp_path / "free", tmp_path / "vanilla"
    interp.remove_norm(folder(), out=out, recipe="paper-small", tokens=64 * 16, control=control, auxiliary=0.5)
    configs = [transformers.AutoConfig.from_pretrained(at) for at in (out, control)]
    assert [(x.layer_norm_epsilon, x.tie_word_embeddings) for x in configs] == [(1e12, True), (1e-5, True)]
    assert interp.describe(control).twin is None
    assert json.loads((out / "normscope.json").read_text())["recipe"]["auxiliary"] == 0.5
    description = interp.describe(out)
    assert list(description.fidelity.provenance) == ["original", "control", "twin"]
    assert 0 < tiny.value(description.fidelity, "kl_64", "control") < tiny.value(description.fidelity, "kl_64", "twin")
    steps = description.training.tables["steps"].set_index("checkpoint")
    twin, vanilla = steps.loc["twin"], steps.loc["control"]
    assert twin["cross_entropy"].iloc[0] == vanilla["loss"].iloc[0]  # The same text and the same dropout.
    assert list(twin["loss"]) == pytest.approx(list(twin["cross_entropy"] + 0.5 * twin["auxiliary"]))
    assert twin["frozen"].iloc[-1] == 2 * tiny.LAYERS + 1
