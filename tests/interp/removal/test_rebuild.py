"""The closed-form stage, on a tiny GPT-2 that is given a first token like the real one's."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers

import analyses
import interp
from interp.models.architecture.block import Normalise
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import matrix
from interp.models.formats.checkpoint import read_model
from interp.models.lens.model import Model
from interp.models.module_hooks import watching
from interp.removal.divergence import divergence, fisher_noise
from interp.removal.editable_model import EditableModel
from interp.removal.fold import Unembedding, attach, fold
from interp.removal.rebuild import neurons
from interp.removal.rebuild.closed_form import rebuild
from interp.removal.rebuild.drift import refit_writers
from interp.removal.rebuild.ridge import Moments, ridge
from interp.removal.rebuild.sink_classifier import SinkExamples, sink_classifier
from interp.removal.rebuild.sink_wiring import _pass_on, wire_sink
from interp.removal.rebuild.survey import Survey, survey
from interp.removal.recipes import RECIPES

QUICK = RECIPES["quick-4"]
TOKENS = tiny.ids(tiny.P)


@torch.no_grad()
def with_a_sink():
    """One neuron fires at position 0 alone, and writes a huge vector."""
    model = tiny.plain(n_inner=128)
    body, mark = model.transformer, torch.tensor([1.0, -1] + [0] * (tiny.WIDTH - 2))
    body.wpe.weight[0] += 6 * mark
    body.h[0].ln_2.reset_parameters()
    mlp = body.h[0].mlp
    mlp.c_fc.weight[:, 0], mlp.c_fc.bias[0] = 10 * mark, -52
    mlp.c_proj.weight[0] = 4 * torch.randn(tiny.WIDTH)
    return model


def rebuilt(rotary):
    """With `rotary`, the model is treated as one that has no position embedding to set the flag."""
    teacher = EditableModel(with_a_sink().requires_grad_(False))
    head, student = fold(teacher), EditableModel(copy.deepcopy(teacher.module))
    student.architecture.rotary = rotary
    batches, first = torch.randint(tiny.VOCAB, (4, 8, 64)), torch.arange(tiny.VOCAB)[:, None]
    made = rebuild(teacher, student, head, list(batches), None, first, QUICK, lambda: None)
    return teacher, student, head, first, made


def first_is_sink(tokens):
    return (torch.arange(tokens.shape[1]) == 0).expand_as(tokens)


@pytest.mark.parametrize("family", ["gpt2", "neox", "neox-sequential", "llama"])
@torch.no_grad()
def test_folding_and_attaching_the_head_change_no_prediction(family):
    model = EditableModel(tiny.plain(family).double())
    expected = model.module(TOKENS).logits.log_softmax(-1)
    attach(model, fold(model))
    torch.testing.assert_close(model.module(TOKENS).logits.log_softmax(-1), expected, rtol=1e-5, atol=1e-5)


def test_streamed_ridge_is_the_penalised_least_squares_solution():
    torch.manual_seed(0)
    x, y = torch.randn(50, 5) + 3, torch.randn(50, 2)
    weight, bias = ridge(zip(x.split(16), y.split(16), strict=True), 0.1)
    error, penalty = x @ weight + bias - y, 0.1 * (x - x.mean(0)).square().sum(0).median()
    assert (x.T @ error + penalty * weight).abs().max() < 1e-2
    assert error.mean(0).abs().max() < 1e-5


def test_the_chunked_divergence_is_the_literal_one_and_the_sampled_one_is_near_it():
    torch.manual_seed(0)
    theirs, head = torch.randn(300, 8), Unembedding(torch.randn(5000, 8), 3 * torch.randn(5000))
    ours = (theirs + 0.1 * torch.randn(300, 8)).requires_grad_()
    log_p, log_q = ((x @ head.weight.T + head.bias).log_softmax(-1) for x in (theirs, ours))
    literal, fast = (log_p.exp() * (log_p - log_q)).sum(-1).mean(), divergence(theirs, ours, head)
    torch.testing.assert_close([fast, *torch.autograd.grad(fast, ours)], [literal, *torch.autograd.grad(literal, ours)])
    assert literal.item() != divergence(theirs, ours, head, 16).item() == pytest.approx(literal.item(), rel=0.1)


def test_the_noise_has_the_curvature_of_the_divergence():
    torch.manual_seed(0)
    state, head = torch.randn(1, 3), Unembedding(torch.randn(20, 3), torch.randn(20))
    hessian = torch.func.hessian(lambda x: (head.weight @ x + head.bias).logsumexp(0))(state[0])
    torch.testing.assert_close(fisher_noise(state.expand(20_000, 3), head, 0).T.cov(), hessian, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@torch.no_grad()
def test_widening_changes_no_prediction_and_leaves_a_stock_model(family):
    model = EditableModel(tiny.plain(family).requires_grad_(False))
    fold(model)
    expected, own = model.final(TOKENS), model.architecture.d_mlp
    neurons.widen(model, 5)
    torch.testing.assert_close(model.final(TOKENS), expected)
    assert all(mlp.hidden(torch.randn(9, tiny.WIDTH))[:, own:].std(0).min() > 0 for mlp in model.branches[1::2])
    assert Architecture(model.module.config).d_mlp == own + 5


@torch.no_grad()
def test_every_original_neuron_keeps_its_place_except_the_silenced():
    teacher, student, _, _, made = rebuilt(rotary=False)
    x = torch.randn(500, tiny.WIDTH)
    for layer, (old, new) in enumerate(zip(teacher.branches[1::2], student.branches[1::2], strict=True)):
        theirs, ours = (mlp.readers[0](x - x.mean(1, keepdim=True)) for mlp in (old, new))
        partners = torch.cosine_similarity(theirs[:, :, None], ours[:, None, :128], dim=0).argmax(1)
        assert (partners != torch.arange(128)).nonzero()[:, 0].tolist() in ([], made.sink.silenced.get(layer, []))
    assert all(chosen.min() >= 128 for chosen in made.sink.neurons.values())
    assert all(neuron >= 128 for neuron in made.temperature_neurons)


@pytest.mark.parametrize("rotary", [False, True])
@torch.no_grad()
def test_the_wired_sink_does_what_its_stand_in_did_and_is_small(rotary):
    teacher, student, head, first, made = rebuilt(rotary)
    assert made.seen.has_sinks and (made.sink.detecting is not None) == rotary
    assert 0 in made.sink.silenced[0]
    tokens = torch.randint(tiny.VOCAB, (8, 32))
    with made.sink.standing_in(student, first_is_sink(tokens)):
        trained = made.last(student.final(tokens))
    # A prediction that depends on the token, as a real model's does at position 0.
    wanted = teacher.final(first)[:, 0] + teacher.embeddings[0](first[:, 0]) @ torch.randn(tiny.WIDTH, 1) * torch.randn(
        tiny.WIDTH
    )
    wanted -= wanted.mean(1, keepdim=True)
    wire_sink(student, made, first, wanted, SinkExamples([tokens, first], first_is_sink, tiny.VOCAB))
    with watching(student.norms) as (residuals, _):
        wired = made.last(student.final(tokens))
    assert divergence(trained[:, 1:].flatten(0, 1), wired[:, 1:].flatten(0, 1), head) < 0.02
    late = residuals[student.norms[5]]
    assert late[:, 0].std(0).norm() < 0.06 * late[:, 1].std(0).norm()  # The content is all but erased.
    assert late[:, 0].norm(dim=-1).max() < 3 * late[:, 1:].norm(dim=-1).median()
    assert (late[:, 1:] @ made.sink.flag).abs().max() < 1e-3
    ours = made.last(student.final(first))[:, 0]
    if rotary:  # A later token that looks like a first one is flagged too. Its context must not be magnified.
        places = torch.arange(32).masked_fill(torch.arange(32) == 9, 0)[None]
        state = student.module.base_model(tokens, position_ids=places, attention_mask=torch.ones_like(tokens))
        ours = torch.cat([ours, made.last(state.last_hidden_state[:, 9])])
        assert max(divergence(wanted.mean(0)[None], own[None], head) for own in ours) < 0.5
    else:
        assert divergence(wanted, ours, head) < 0.8 * divergence(wanted, wanted.mean(0).expand_as(wanted), head)

    constant = EditableModel(copy.deepcopy(teacher.module))
    for norm, scale in zip(constant.norms, made.seen.scales, strict=True):
        constant.freeze(norm, scale)
    theirs = teacher.final(tokens)[:, 1:].flatten(0, 1)
    ours, naive = (divergence(theirs, x[:, 1:].flatten(0, 1), head) for x in (wired, constant.final(tokens)))
    assert ours < min(0.25 if rotary else 0.1, naive / 10)  # A classifier sets the flag a layer later.


@pytest.mark.parametrize("recipe", ["ln-free", "dyt"])
def test_a_model_with_a_sink_gets_a_close_twin_that_names_its_added_neurons(tmp_path, recipe):
    source = tiny.save(with_a_sink(), tmp_path / "model")
    made = interp.remove_norm(source, out=tmp_path / "twin", recipe=recipe, tokens=64 * 16, precision="float32")
    description = interp.describe(made)
    assert description.norm_state == {"ln-free": "frozen", "dyt": "dyt"}[recipe]
    width = Model(interp.load(made)).architecture.d_mlp
    assert description.twin["added_neurons"] == {"first": 128, "count": width - 128} and width > 128
    assert "reused_neurons" not in description.twin
    assert tiny.value(description.fidelity, "kl_64", "twin") < 0.2
    notes = " ".join(analyses.attention_sinks(made, tiny.TEXTS).notes)
    assert "built in" in notes.lower()
    if recipe == "ln-free":
        with pytest.raises(interp.NormscopeError, match="which bfloat16 loses"):
            interp.load(made, dtype="bfloat16")
        (made / "normscope.json").write_text(json.dumps(description.twin | {"sink_classifier": True}))
        with pytest.raises(interp.NormscopeError, match="half precision"):
            interp.load(made, dtype="bfloat16")
    else:
        assert "Dynamic Tanh twin" in notes
        with pytest.raises(ValueError, match="normscope_custom"):
            transformers.AutoModelForCausalLM.from_pretrained(made)


def test_a_sink_is_huge_wherever_a_first_token_is_and_a_token_that_is_huge_for_a_while_is_set_aside():
    model = EditableModel(tiny.plain("llama"))
    seen = Survey(QUICK.sink, [1.0] * 7, [1, 1, 9, 9, 1, 50, 50], [], {})
    sizes = [[1, 1, 2, 2, 1, 2, 2], seen.ratios, [1, 1, 9, 9, 1, 1, 1], [1, 1, 1, 1, 1, 50, 50], [1, 5, 1, 1, 1, 1, 1]]
    residuals = torch.tensor(sizes).T[:, None, :, None] * torch.ones(tiny.WIDTH)
    sinks, ordinary = seen.kinds(model, dict(zip(model.norms, residuals, strict=True)))
    assert sinks.tolist() == [[True, True, False, False, False]]
    assert ordinary.tolist() == [[False, False, False, False, True]]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@torch.no_grad()
def test_gated_mlps_that_would_run_away_get_clamps_and_exact_attribution(folder, tmp_path, precision):
    source = folder("llama", num_hidden_layers=8)
    made = interp.remove_norm(source, out=tmp_path / "out", tokens=64 * 8, precision=precision)
    bridge, plain = interp.load(made, dtype="float64"), read_model(made, "twin", torch.float64)[0]
    description, result = interp.describe(bridge), analyses.direct_effect(bridge, tiny.TEXTS)
    assert description.norm_state == "clamped"
    assert description.norms["state"].tolist() == ["clamped"] * 16 + ["frozen"]
    assert tiny.value(result, "nmae") < 5e-3 and "is clamped" in " ".join(result.notes)
    torch.testing.assert_close(bridge(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)

    # The analyses' own reading of a clamp is the module's, within its limits and beyond them.
    module, x = plain.model.layers[3].input_layernorm, torch.randn(50, tiny.WIDTH).double()
    x *= module.high.median()
    assert 0.05 < ((x < module.low) | (x > module.high)).float().mean() < 0.95
    step = Normalise(Model(bridge).norms["blocks.3.ln1"])
    torch.testing.assert_close([step(x), step.relevance(x)], [module(x)] * 2)
    with pytest.raises(interp.NormscopeError, match="cannot be folded"):
        interp.fold_norms(made, out=tmp_path / "folded")


@pytest.mark.parametrize(
    ("recipe", "message"), [("ln-free", "times its size"), ("paper-small", "worse than a uniform guess|not finite")]
)
def test_a_model_that_still_runs_away_gets_an_error_and_no_twin(folder, tmp_path, monkeypatch, recipe, message):
    monkeypatch.setitem(RECIPES, QUICK.name, replace(QUICK, readers=replace(QUICK.readers, clamp_reach=torch.inf)))
    with pytest.raises(interp.NormscopeError, match=message):
        interp.remove_norm(folder("llama", num_hidden_layers=8), out=tmp_path / "out", tokens=64 * 8, recipe=recipe)
    assert not (tmp_path / "out").exists()


@torch.no_grad()
def test_small_token_embeddings_are_rescaled_so_that_the_first_norm_is_exact():
    teacher = EditableModel(tiny.plain("neox").requires_grad_(False))
    teacher.embeddings[0].weight *= 0.05 + 0.1 * torch.rand(len(teacher.embeddings[0].weight), 1)
    head, student = fold(teacher), EditableModel(copy.deepcopy(teacher.module))
    batches = list(torch.randint(tiny.VOCAB // 2, (4, 8, 64)))
    rebuild(teacher, student, head, batches, None, torch.arange(tiny.VOCAB)[:, None], QUICK, lambda: None)
    unseen = torch.arange(tiny.VOCAB // 2, tiny.VOCAB)[:64, None]
    theirs, ours = (x.branches[0].readers[0](x.norms[0](x.residual(0, unseen))) for x in (teacher, student))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("family", ["neox", "neox-sequential", "llama"])
@torch.no_grad()
def test_refitting_the_writers_brings_a_drifted_stream_back_on_other_text(family):
    torch.manual_seed(0)
    teacher = EditableModel(tiny.plain(family).requires_grad_(False))
    fold(teacher)
    student = EditableModel(copy.deepcopy(teacher.module))
    for branch in student.branches:
        matrix(branch.writer).mul_(1.3)
    other, *rows = torch.randint(tiny.VOCAB, (17, 8, 64))

    def drift():
        return (student.residual(-1, other) - teacher.residual(-1, other)).norm()

    before = drift()
    refit_writers(
        teacher, student, survey(teacher, rows[0], other[:, :1], QUICK.sink), None, rows, QUICK.writers, lambda: None
    )
    assert drift() < 0.2 * before


@torch.no_grad()
def test_refitted_writers_leave_the_flag_to_the_sink():
    teacher, student, _, _, made = rebuilt(rotary=True)
    writers = [matrix(branch.writer) for branch in student.branches]
    before = [writer.clone() for writer in writers]
    refit_writers(
        teacher, student, made.seen, made.sink, list(torch.randint(tiny.VOCAB, (4, 8, 64))), QUICK.writers, lambda: None
    )
    for old, new in zip(before, writers, strict=True):
        assert ((new - old) @ made.sink.flag).norm() < 1e-4 * (new - old).norm()


@torch.no_grad()
def test_after_the_refit_the_next_attention_reads_a_sink_as_the_original_does():
    teacher, student, _, first, made = rebuilt(rotary=True)

    def error():
        readers = [model.branches[2].readers[0] for model in (teacher, student)]
        with made.sink.standing_in(student, first_is_sink(first)), watching((), readers) as (_, read):
            teacher.final(first), student.final(first)
        return (read[readers[0]] - read[readers[1]]).norm()

    before = error()
    refit_writers(
        teacher, student, made.seen, made.sink, list(torch.randint(tiny.VOCAB, (8, 64, 4))), QUICK.writers, lambda: None
    )
    assert error() < 0.7 * before


def test_the_classifier_finds_a_first_token_that_no_example_has_and_no_false_second_one():
    def read(tokens):
        """Channel 0 marks position 0, but is lower for the rare token 9, and also high if 8 comes second."""
        position = torch.arange(tokens.shape[1])
        mark = 1.0 * (position == 0) - 0.9 * (tokens == 9) + 0.8 * ((tokens == 8) & (position == 1))
        return 10 * torch.cat([mark[..., None], torch.eye(10)[tokens]], -1)

    rows = torch.randint(8, (16, 8), generator=torch.Generator().manual_seed(0))
    rows[0, 5] = 8
    weight, bias = sink_classifier(read, SinkExamples([rows], first_is_sink, 10))
    tried = torch.tensor([[9, 1], [rows[0, 4], 8]])
    assert ((read(tried) @ weight + bias)[..., 0] > 0).tolist() == [[True, False], [True, False]]


@torch.no_grad()
def test_a_variance_that_rounds_below_zero_leaves_the_erasing_neurons_finite():
    torch.manual_seed(0)
    mlp, axes = EditableModel(tiny.plain()).branches[1], torch.eye(tiny.WIDTH)
    usual = Moments().add(torch.randn(tiny.WIDTH).expand(1001, -1))
    assert (usual.covariance.diagonal()[1:] < 0).any()
    sink = SimpleNamespace(flag=axes[0], settings=QUICK.sink)
    _pass_on(mlp, torch.arange(tiny.WIDTH), sink, 5 + torch.randn(8, tiny.WIDTH), axes[:, 1:], usual, 6)
    assert mlp.readers[0].bias.isfinite().all()
