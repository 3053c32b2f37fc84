"""Making twins, of tiny models only."""

import hashlib
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
import transformers
from paths import FORMATS
from torch.nn.functional import cross_entropy

import analyses
import interp
from interp.data.texts import FITTING, load_texts
from interp.loading import twins
from interp.loading.checkpoints import locate
from interp.models.lens.model import Model
from interp.models.module_hooks import watching
from interp.removal import twin as making
from interp.removal.fidelity.probes import probe_rows
from interp.removal.fitting_text import FittingText
from interp.removal.recipes import RECIPES, RETIRED
from interp.training.loop import train

pytestmark = pytest.mark.slow

TOKENS = tiny.ids(tiny.P)
SAVED_MANIFEST = FORMATS / "twin-1" / "normscope.json"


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


def test_divergence_is_a_status_and_the_bad_step_is_not_taken():
    weight = torch.nn.Parameter(torch.ones(1))
    task, inputs = torch.nn.Module(), [1.0, torch.nan, 1.0]
    task.forward = lambda x: (weight * x).sum()
    outcome = train(task, torch.optim.SGD([weight], 0.1), lambda step: [inputs[step]], 3, schedule=lambda _: 1)
    assert (outcome.diverged_at, outcome.losses, weight.item()) == (1, [1.0], pytest.approx(0.9))


def test_a_retired_recipe_opens_its_cached_twin_and_makes_no_new_one(cache, folder, made):
    with pytest.raises(interp.NormscopeError, match=r"quick-1 makes no new twins.*'ln-free'"):
        interp.load(f"{folder()}:quick-1")
    manifest = json.loads(SAVED_MANIFEST.read_text())
    # The folder's name, computed as the release that had this recipe computed it.
    original, text = locate(folder()).original(), list(load_texts(FITTING).values())
    key = [
        original.weights_hash,
        [4, "gelu_new", 1e-5, False],
        original.encoder.vocabulary_digest,
        manifest["recipe"],
        text,
    ]
    cached = shutil.copytree(made, cache / f"quick-1-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]}")
    (cached / "normscope.json").write_text(
        json.dumps(json.loads((made / "normscope.json").read_text()) | {"recipe": manifest["recipe"]})
    )
    assert interp.describe(f"{folder()}:quick-1").twin["recipe"] == manifest["recipe"]
    with pytest.raises(interp.NormscopeError, match="no new twins"):
        interp.load(f"{folder(seed=1)}:quick-1")


def test_plain_transformers_opens_the_twin_and_agrees_with_the_bridge(made):
    plain = transformers.AutoModelForCausalLM.from_pretrained(made)
    assert (plain.config.layer_norm_epsilon, plain.config.tie_word_embeddings) == (1e12, False)
    assert {path.suffix for path in made.iterdir()} == {".json", ".safetensors", ""}
    torch.testing.assert_close(interp.load(made)(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_every_result_says_that_it_is_our_twin(folder, made):
    result = analyses.first_token_norms({"original": folder(), "twin": made}, tiny.TEXTS)
    gap = json.loads((made / "normscope.json").read_text())["held_out"][-1]
    assert gap["gap"] == gap["twin"] - gap["original"] != 0
    assert result.provenance["twin"]["recipe"] == "quick-4"
    for shown in (repr(result), result._repr_html_().replace("&#39;", "'"), repr(interp.describe(made))):
        assert "made by normscope" in " ".join(shown.split())
        assert f"{gap['gap']:+.2f}" in shown
    assert "Built into twin" in result.plot().layout.annotations[-1].text.replace("<br>", " ")
    assert tiny.value(analyses.direct_effect(made, tiny.TEXTS), "nmae") < 1e-4


def test_a_twin_of_a_bridge_equals_a_twin_of_its_folder_and_leaves_it_alone(folder, made, tmp_path):
    model = interp.load(folder())
    logits = model(TOKENS)
    again = interp.remove_norm(model, out=tmp_path / "out")
    assert model(TOKENS).equal(logits)
    assert (again / "model.safetensors").read_bytes() == (made / "model.safetensors").read_bytes()


def test_the_cache_is_keyed_by_weights_and_not_by_name(cache, makings, folder, tmp_path):
    copied = shutil.copytree(folder(), tmp_path / "copy")
    for name in (f"{folder()}:ln-free", f"{copied}:quick-4"):
        interp.load(name)
    assert len(makings) == 1
    interp.load(f"{tiny.save(tiny.plain(seed=1), tmp_path / 'other')}:ln-free")
    assert len(set(makings)) == 2


@pytest.mark.parametrize("change", [{"reorder_and_upcast_attn": True}, {"layer_norm_epsilon": 0.1}, {"n_head": 2}])
def test_the_same_weights_under_another_configuration_get_another_twin(cache, makings, folder, tmp_path, change):
    config = shutil.copytree(folder(), tmp_path / "copy") / "config.json"
    locate(f"{folder()}:ln-free").weights_folder()
    for entries, count in (({"transformers_version": "4.0.0", "dtype": "float16"}, 1), (change, 2)):
        config.write_text(json.dumps(json.loads(config.read_text()) | entries))
        locate(f"{config.parent}:ln-free").weights_folder()
        assert len(makings) == count


def test_a_twin_that_lost_its_facts_opens_only_by_its_recipes_name(cache, makings, folder):
    path = locate(f"{folder()}:ln-free").weights_folder() / "normscope.json"
    manifest = json.loads(path.read_text())
    manifest["probes"]["twin"]["facts_loss"] = manifest["probes"]["original"]["facts_loss"] + 1.25
    path.write_text(json.dumps(manifest))
    with pytest.raises(interp.NormscopeError, match=r"1\.25 nats on short facts.*frozen norms.*:quick-4'"):
        interp.load(f"{folder()}:ln-free")
    assert interp.describe(f"{folder()}:quick-4").twin == manifest
    assert len(makings) == 1


def test_two_callers_make_one_twin(cache, makings, folder):
    original = locate(folder()).original()
    identity = twins.TwinSource(original.weights_hash, original.module.config, original.encoder)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: twins.cached(original, identity, "ln-free", {0: "a"}, "cpu"), range(2)))
    assert found == makings * 2


def test_an_interrupt_while_writing_leaves_only_the_state_to_resume_from(cache, folder, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(making, "is_vacant", interrupt)  # The last thing before the rename.
    with pytest.raises(KeyboardInterrupt):
        interp.load(f"{folder()}:ln-free")
    (state,) = (path for path in cache.iterdir() if path.suffix != ".lock")
    assert state.name.endswith(".unfinished.safetensors")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2-ln-free", {}, "already LN-free"),
        ("bert", {}, "post-norm. Its norms sit on the residual stream"),
        ("llama", {"recipe": "quick-1"}, "no new twins"),
        ("gpt2", {"texts": [tiny.P] * 500}, "needs at least 256"),
        ("gpt2", {"tokens": 100}, "budget of at least 384 tokens"),
        ("gpt2", {"tokens": 1e5}, "tokens"),
        ("gpt2", {"accumulate": 0}, "accumulate"),
        ("gpt2", {"precision": "half"}, "'auto', 'bfloat16', 'float32'"),
        ("gpt2", {"auxiliary": 0.1}, "for the paper's method"),
        ("gpt2", {"recipe": "control"}, "matched to a twin"),
        ("qwen3", {}, "queries and keys"),
        ("gemma2", {}, "follow its branches"),
        ("gpt2", {"recipe": "paper-small"}, "far more text"),
        ("gpt2", {"recipe": "paper-small", "auxiliary": -1}, "at least 0"),
    ],
)
def test_refusals_write_nothing(folder, tmp_path, family, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.remove_norm(folder(family), out=tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@torch.no_grad()
def test_each_family_gets_a_twin_with_exact_attribution_whose_norms_fold_away(bridge, tmp_path, family):
    mild = {"initializer_range": 0.05} if family == "llama" else {}  # Larger gated MLPs run away.
    made = interp.remove_norm(bridge(family, dtype="float32", **mild), out=tmp_path / "twin", tokens=64 * 8)
    expected = transformers.AutoModelForCausalLM.from_pretrained(made)(TOKENS).logits.log_softmax(-1)
    assert tiny.value(analyses.direct_effect(made, tiny.TEXTS), "nmae") < 5e-3
    folded = interp.fold_norms(made, out=tmp_path / "folded")
    description = interp.describe(folded)
    assert (description.norm_state, description.twin) == ("absent", interp.describe(made).twin)
    torch.testing.assert_close(interp.load(folded)(TOKENS).log_softmax(-1), expected, rtol=1e-4, atol=1e-3)
    half = interp.load(folded, dtype="float16")(TOKENS).float().log_softmax(-1)
    assert (half - expected).abs().median() < 0.05


@torch.no_grad()
def test_the_published_format_folds_and_a_live_norm_does_not(folder, tmp_path):
    folded = interp.load(interp.fold_norms(folder("gpt2-ln-free"), out=tmp_path / "out"))
    expected = tiny.plain("gpt2-ln-free")(TOKENS).logits.log_softmax(-1)
    torch.testing.assert_close(folded(TOKENS).log_softmax(-1), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(interp.NormscopeError, match="no frozen norms"):
        interp.fold_norms(folder(), out=tmp_path / "live")


@torch.no_grad()
def test_the_card_has_the_numbers_of_plain_transformers_and_of_patching(folder, made):
    description = interp.describe(made)
    card, models = description.fidelity, {"original": folder(), "twin": made}
    text = FittingText(load_texts(FITTING).items(), Model(interp.load(made)).encoder, RECIPES["quick-4"], 0)
    rows, plain = text.held_out.view(-1, 64), transformers.AutoModelForCausalLM.from_pretrained
    log_p, log_q = (plain(at)(rows).logits[:, :-1].log_softmax(-1) for at in models.values())
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)
    expected = {
        "loss_64": -log_q.gather(2, rows[:, 1:, None]).mean(),
        "kl_64": kl.mean(),
        "ioi_logit_diff": torch.tensor(description.twin["ioi"]["twin"]),
    }
    for name, value in expected.items():
        assert tiny.value(card, name, "twin") == pytest.approx(value.item(), rel=1e-3)
    assert card.tables["positions"]["position"].tolist() == [1, 2, 4, 8, 16, 32]

    pairs = interp.ioi(8, tokenizer=tiny.tokenizer())
    effects = [literal_effects(plain(at), pairs) for at in models.values()]
    assert card.tables["component_differences"]["value"].tolist() == pytest.approx(effects[1].tolist(), abs=1e-4)
    correlation = torch.stack(effects).corrcoef()[0, 1].item()
    assert description.twin["ioi"]["head_correlation"] == pytest.approx(correlation, abs=1e-3)
    assert all(result.plot(view).data for result in (card, description.training) for view in result.views)


def literal_effects(model, pairs):
    """For each head, the logit difference that is lost when its output comes from the corrupt prompt."""
    found, width = torch.zeros(tiny.LAYERS, tiny.HEADS), tiny.WIDTH // tiny.HEADS
    writers = [block.attn.c_proj for block in model.transformer.h]
    for pair in pairs:
        clean, corrupt = (tiny.ids(tiny.END + pair[key]) for key in ("clean", "corrupt"))
        answer, wrong = (tiny.ids(pair[key]).item() for key in ("answer", "wrong"))
        with watching(writers) as (theirs, _):
            model(corrupt)
        before = model(clean).logits[0, -1]
        for layer, head in itertools.product(range(tiny.LAYERS), range(tiny.HEADS)):
            mask, z = torch.arange(tiny.WIDTH) // width == head, theirs[writers[layer]]
            with writers[layer].register_forward_pre_hook(lambda _, x, mask=mask, z=z: torch.where(mask, z, x[0])):
                lost = before - model(clean).logits[0, -1]
            found[layer, head] += (lost[answer] - lost[wrong]) / len(pairs)
    return found.flatten()


def test_an_existing_folder_is_never_overwritten(folder):
    with pytest.raises(interp.NormscopeError, match="already exists"):
        interp.remove_norm(folder(), out=folder())


def test_a_format_1_twin_opens(tmp_path):
    tiny.save(tiny.plain("gpt2-ln-free", tie_word_embeddings=False), tmp_path)
    manifest = json.loads(Path(shutil.copy(SAVED_MANIFEST, tmp_path)).read_text())
    assert interp.describe(tmp_path).twin == manifest
    assert "recipe quick-1" in analyses.confidence(tmp_path, tiny.TEXTS).notes[0]


def test_the_recipes_have_not_changed_and_a_saved_card_opens(tmp_path):
    saved = SAVED_MANIFEST.parents[1] / "twin-1-with-card"
    released = json.loads((saved / "recipes.json").read_text())
    current = json.loads(json.dumps({name: asdict(recipe) for name, recipe in RECIPES.items()}))
    assert all(x["name"] in RETIRED or x == current[x["name"]] for x in released)
    tiny.save(tiny.plain("gpt2-ln-free", tie_word_embeddings=False), shutil.copytree(saved, tmp_path / "twin"))
    description = interp.describe(tmp_path / "twin")
    assert tiny.value(description.fidelity, "loss_64", "twin") == pytest.approx(description.twin["held_out"][1]["twin"])
    assert len(description.training.tables["steps"]) == description.twin["recipe"]["steps"]


def test_a_twins_folder_holds_no_passage_of_its_fitting_text_and_no_path(folder, tmp_path):
    private = [f"Zq{n} " + "xqzj " * 40 for n in range(12)]
    made = interp.remove_norm(folder(), private, out=tmp_path / "twin", tokens=64 * 7)
    for file in (file for file in made.rglob("*") if file.is_file()):
        content = pd.read_parquet(file).to_csv().encode() if file.suffix == ".parquet" else file.read_bytes()
        assert b"qzj" not in content, file
        assert str(tmp_path.parent).encode() not in content, file


@torch.no_grad()
def test_the_cards_probes_have_the_numbers_of_plain_transformers(made):
    description, plain = interp.describe(made), transformers.AutoModelForCausalLM.from_pretrained(made)
    rows = probe_rows(Model(interp.load(made)).encoder, 0)
    half = (len(rows["induction"][0].tokens) - 1) // 2
    assert (rows["induction"][0].tokens[1 : half + 1] == rows["induction"][0].tokens[half + 1 :]).all()
    for name, start in {"induction": half + 1, "openings": 0, "openings_bos": 0, "facts": -1, "unlike": 0}.items():
        tokens = [torch.tensor(unit.tokens) for unit in rows[name]]
        losses = [cross_entropy(plain(x[None]).logits[0, :-1], x[1:], reduction="none")[start:] for x in tokens]
        found = (
            tiny.value(description.fidelity, f"{name}_loss", "twin"),
            description.twin["probes"]["twin"][f"{name}_loss"],
        )
        assert found == pytest.approx([torch.cat(losses).mean().item()] * 2, rel=1e-4)
    kinds, means = description.fidelity.tables["kinds"], description.twin["probes"]
    assert len(kinds) == 10 and kinds["gap"].max() == description.twin["worst_kind"]["gap"]
    assert kinds["gap"].mean() == pytest.approx(means["twin"]["unlike_loss"] - means["original"]["unlike_loss"])
    assert description.twin["worst_row_kl"] >= kinds["kl"].max()


@torch.no_grad()
def test_a_control_keeps_its_norms_and_is_as_far_from_the_original_as_the_twin(cache, makings, folder, made):
    control = interp.load(f"{folder()}:control")
    description, rows = interp.describe(control), probe_rows(Model(control).encoder, 0)["sample"]
    tokens = torch.stack([torch.tensor(unit.tokens) for unit in rows])
    log_p, log_q, log_twin = (
        x(tokens)[:, :-1].log_softmax(-1) for x in (interp.load(folder()), control, interp.load(made))
    )
    ours, twins = ((log_p.exp() * (log_p - x)).sum(-1).mean().item() for x in (log_q, log_twin))
    assert (description.norm_state, len(makings)) == ("live", 1)
    assert ours == pytest.approx(twins, rel=0.025)
    assert description.twin["control"]["kl"] == pytest.approx(ours, rel=1e-3)
    assert tiny.value(description.fidelity, "sample_kl", "control") == pytest.approx(ours, rel=1e-3)


def test_remove_norm_says_how_long_it_will_take_and_writes_a_control_beside_the_twin(folder, tmp_path, capsys):
    made = interp.remove_norm(
        folder("mistral", initializer_range=0.05), out=tmp_path / "twin", control=tmp_path / "control", tokens=64 * 7
    )
    assert capsys.readouterr().err.startswith("This twin will take")
    twin, control = (interp.describe(at).twin for at in (made, tmp_path / "control"))
    assert control["control"]["kl"] == pytest.approx(twin["probes"]["twin"]["sample_kl"], rel=0.021)
    assert control["source"] == twin["source"]
