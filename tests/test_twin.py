"""Making twins, of tiny models only."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.loading import twins
from interp.models.plain import PlainModel
from interp.removal import twin as making
from interp.removal.logits import divergence
from interp.removal.fold import Head, attach, fold
from interp.removal.recipes import RECIPES
from interp.removal.refit import refit
from interp.removal.ridge import ridge
from interp.training.loop import train

TOKENS = tiny.ids(tiny.P)
SAVED_MANIFEST = Path(__file__).parent / "formats" / "twin-1" / "normscope.json"


@pytest.fixture(scope="module")
def made(folder, tmp_path_factory):
    return interp.remove_norm(folder(), out=tmp_path_factory.mktemp("twin") / "out")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NORMSCOPE_CACHE", str(tmp_path / "cache"))
    return twins.cache_folder()


@pytest.fixture
def makings(monkeypatch, made):
    """Counts the twins that the cache asks for, and copies a finished one in place of the work."""
    asked = []

    def make(original, recipe, documents, device, folder):
        asked.append(folder)
        threading.Event().wait(0.3)
        shutil.copytree(made, folder)

    monkeypatch.setattr(twins, "make_twin", make)
    return asked


@torch.no_grad()
def test_folding_and_attaching_the_head_change_no_prediction():
    model = PlainModel(tiny.plain().double())
    expected = model.module(TOKENS).logits.log_softmax(-1)
    attach(model, fold(model))
    torch.testing.assert_close(model.module(TOKENS).logits.log_softmax(-1), expected)


def test_streamed_ridge_is_the_penalised_least_squares_solution():
    torch.manual_seed(0)
    x, y = torch.randn(50, 5) + 3, torch.randn(50, 2)
    weight, bias = ridge(zip(x.split(16), y.split(16), strict=True), 0.1)
    error, penalty = x @ weight + bias - y, 0.1 * (x - x.mean(0)).square().sum(0).median()
    assert (x.T @ error + penalty * weight).abs().max() < 1e-2
    assert error.mean(0).abs().max() < 1e-5


def test_the_chunked_divergence_has_the_value_and_gradient_of_the_literal_one():
    torch.manual_seed(0)
    theirs, ours = torch.randn(300, 8), torch.randn(300, 8, requires_grad=True)
    head = Head(torch.randn(20, 8), torch.randn(20))
    log_p, log_q = ((x @ head.weight.T + head.bias).log_softmax(-1) for x in (theirs, ours))
    literal, fast = (log_p.exp() * (log_p - log_q)).sum(-1).mean(), divergence(theirs, ours, head)
    torch.testing.assert_close([fast, *torch.autograd.grad(fast, ours)], [literal, *torch.autograd.grad(literal, ours)])


def test_divergence_is_a_status_and_the_bad_step_is_not_taken():
    weight = torch.nn.Parameter(torch.ones(1))
    task, inputs = torch.nn.Module(), [1.0, torch.nan, 1.0]
    task.forward = lambda x: (weight * x).sum()
    outcome = train(task, torch.optim.SGD([weight], 0.1), lambda step: [inputs[step]], 3, schedule=lambda _: 1)
    assert (outcome.diverged_at, outcome.losses, weight.item()) == (1, [1.0], pytest.approx(0.9))


@torch.no_grad()
def test_each_stage_brings_the_twin_closer_to_its_original(made):
    torch.manual_seed(0)
    tokens = tiny.ids(interp.read_texts(SAMPLE)[0])[0, :256].view(4, 64)
    teacher = PlainModel(tiny.plain())
    expected = teacher.module(tokens).logits.log_softmax(-1)
    head = fold(teacher)
    student = PlainModel(copy.deepcopy(teacher.module))
    last = refit(teacher, student, [torch.randint(tiny.VOCAB, (12, 64))], 0.1, lambda: None)
    constant = PlainModel(tiny.plain())
    for norm in [*(sublayer.norm for sublayer in constant.sublayers), constant.final_norm]:
        constant.freeze(norm, 1.0)
    logits = [
        constant.module(tokens).logits,
        last(student.final(tokens)) @ head.weight.T + head.bias,
        transformers.AutoModelForCausalLM.from_pretrained(made)(tokens).logits,
    ]
    kl = [(expected.exp() * (expected - x.log_softmax(-1))).sum(-1).mean() for x in logits]
    assert kl[0] > 3 * kl[1]
    assert kl[1] > kl[2]


def test_plain_transformers_opens_the_twin_and_agrees_with_the_bridge(made):
    plain = transformers.AutoModelForCausalLM.from_pretrained(made)
    assert (plain.config.layer_norm_epsilon, plain.config.tie_word_embeddings) == (1e12, False)
    assert {path.suffix for path in made.iterdir()} == {".json", ".safetensors"}
    torch.testing.assert_close(interp.load(made)(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_every_result_says_that_it_is_our_twin(folder, made):
    result = analyses.first_token_norms({"original": folder(), "twin": made}, tiny.TEXTS)
    gap = json.loads((made / "normscope.json").read_text())["held_out"][-1]
    assert gap["gap"] == gap["twin"] - gap["original"] != 0
    assert result.provenance["twin"]["recipe"] == "quick-1"
    for shown in (repr(result), result._repr_html_().replace("&#39;", "'"), repr(interp.describe(made))):
        assert "not the paper's checkpoint" in " ".join(shown.split())
        assert f"{gap['gap']:+.2f}" in shown
    assert "built in" in result.plot().layout.annotations[-1].text.replace("<br>", " ")
    assert tiny.value(analyses.direct_effect(made, tiny.TEXTS), "nmae") < 1e-4


def test_a_twin_of_a_bridge_equals_a_twin_of_its_folder_and_leaves_it_alone(folder, made, tmp_path):
    model = interp.load(folder())
    logits = model(TOKENS)
    again = interp.remove_norm(model, out=tmp_path / "out")
    assert model(TOKENS).equal(logits)
    assert (again / "model.safetensors").read_bytes() == (made / "model.safetensors").read_bytes()


def test_the_cache_is_keyed_by_weights_and_not_by_name(cache, makings, folder, tmp_path):
    copied = shutil.copytree(folder(), tmp_path / "copy")
    for name in (f"{folder()}:ln-free", f"{copied}:quick-1"):
        interp.load(name)
    assert len(makings) == 1
    interp.load(f"{tiny.save(tiny.plain(seed=1), tmp_path / 'other')}:ln-free")
    assert len(set(makings)) == 2


def test_two_callers_make_one_twin(cache, makings, folder):
    from interp.loading.checkpoints import locate

    original = locate(folder()).original()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: twins.cached(original, RECIPES["quick-1"], {0: "a"}, "cpu"), range(2)))
    assert found == makings * 2


def test_an_interrupt_while_writing_leaves_nothing(cache, folder, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(making, "is_vacant", interrupt)  # The last thing before the rename.
    with pytest.raises(KeyboardInterrupt):
        interp.load(f"{folder()}:ln-free")
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("family", "texts", "message"),
    [
        ("gpt2-ln-free", None, "already LN-free"),
        ("bert", None, "norms sit on the residual stream"),
        ("llama", None, "GPT-2 models only"),
        ("gpt2", [tiny.P] * 500, "needs at least 256"),
    ],
)
def test_refusals_write_nothing(folder, tmp_path, family, texts, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.remove_norm(folder(family), texts, out=tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_existing_folder_is_never_overwritten(folder):
    with pytest.raises(interp.NormscopeError, match="already exists"):
        interp.remove_norm(folder(), out=folder())


def test_a_format_1_twin_opens_and_its_recipe_has_not_changed(tmp_path):
    tiny.save(tiny.plain("gpt2-ln-free", tie_word_embeddings=False), tmp_path)
    manifest = json.loads(Path(shutil.copy(SAVED_MANIFEST, tmp_path)).read_text())
    assert interp.describe(tmp_path).twin == manifest
    assert "recipe quick-1" in analyses.confidence(tmp_path, tiny.TEXTS).notes[0]
    assert json.loads(json.dumps(asdict(RECIPES["quick-1"]))) == manifest["recipe"]
