"""`load` and `describe`, against plain transformers."""

import json
import shutil

import pytest
import safetensors.torch
import tiny
import torch
import transformers

import analyses
import interp
from interp.loading import names
from interp.loading.names import Name

TOKENS = tiny.ids(tiny.P)


def assert_equals_plain(model, plain):
    torch.testing.assert_close(model(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture
def hub(monkeypatch):
    """A Hub with nothing on it, until a test adds a folder under a name."""
    held = {}

    def download(repository, revision=None, **_):
        if (repository, revision) not in held:
            raise ConnectionError("no route\nand many more lines")
        return held[repository, revision]

    monkeypatch.setattr(names, "snapshot_download", download)
    return held


def test_another_architecture_is_refused_by_name_before_its_weights_are_fetched(tmp_path, monkeypatch):
    asked = []
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    monkeypatch.setattr(
        names, "snapshot_download", lambda _, allow_patterns, **__: asked.extend(allow_patterns) or tmp_path
    )
    with pytest.raises(interp.NormscopeError, match=r"'mamba' is not supported.* gpt2, .*architecture.md"):
        interp.load("someone/mamba-big")
    assert "config.json" in asked
    assert not any("safetensors" in pattern for pattern in asked)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_folder_loads_with_no_network(hub, folder, family):
    model = interp.load(folder(family))
    assert type(model).__name__ == "TransformerBridge"
    assert_equals_plain(model, tiny.plain(family))
    found = interp.describe(model)
    assert found.norm_state == ("frozen" if family == "gpt2-ln-free" else "live")
    assert (found.traits["parallel"], found.traits["causal"]) == (family == "neox", family in tiny.CAUSAL)
    assert len(found.norms) == 2 * tiny.LAYERS + (2 if family in tiny.MASKED else 1)
    assert (found.norms["effective_gain"].between(0.05, 20)).all()
    assert found.family in repr(found)


@torch.no_grad()
def apollo():
    """The other published variant: the blocks' gains are folded onward, and only the last norm keeps its own."""
    model = tiny.plain("gpt2-ln-free")
    for block in model.transformer.h:
        for norm, reader in ((block.ln_1, block.attn.c_attn), (block.ln_2, block.mlp.c_fc)):
            reader.bias += norm.bias @ reader.weight
            reader.weight *= norm.weight[:, None] / 1e6
            norm.weight.fill_(1e6)
            norm.bias.zero_()
    return model


@pytest.mark.parametrize(
    ("name", "key", "make"),
    [
        ("paper-small-ln-free", ("schaeff/gpt2-small_LNFree300", None), lambda: tiny.plain("gpt2-ln-free")),
        ("apollo-ln-free@v2", ("apollo-research/gpt2_noLN", "v2"), apollo),
    ],
)
def test_both_published_formats_open_by_their_short_names(hub, folder, tmp_path, name, key, make):
    hub[key], hub["gpt2", None] = tiny.save(make(), tmp_path, with_tokenizer=False), folder()
    model = interp.load(name)
    assert_equals_plain(model, tiny.plain("gpt2-ln-free"))
    assert set(interp.describe(model).norms["state"]) == {"frozen"}
    result = analyses.direct_effect(model, tiny.TEXTS)
    assert "0.00% [0.00, 0.00]" in repr(result)
    assert [note.split(" in ")[0] for note in result.notes] == ["≡ By algebra"]  # No twin's notice.


def test_short_names():
    repositories = {entry.repository for entry in names.PUBLISHED.values()}
    assert len(repositories) == 9
    assert {
        "schaeff/gpt2-medium_vanilla500",
        "schaeff/gpt2-large_LNFree600",
        "schaeff/gpt2-xl_LNFree800",
    } < repositories


def test_effective_gain_is_the_stored_weight_over_root_epsilon(bridge):
    weight = tiny.plain("gpt2-ln-free").transformer.ln_f.weight
    gain = interp.describe(bridge("gpt2-ln-free")).norms.set_index("norm").loc["ln_final", "effective_gain"]
    assert gain == pytest.approx(weight.median().item() / 1e6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gtp2", "'gtp2' is not a folder, and could not be downloaded"),
        ("paper-smal-ln-free", "Did you mean 'paper-small-ln-free'"),
        ("paper-medium-ln-free", "schaeff/gpt2-medium_LNFree500.*'gpt2-medium:ln-free' makes normscope's own"),
        ("gpt2:lnfree", "Unknown recipe 'lnfree'. Choose from: 'ln-free', 'careful'"),
        ("./no/such/folder", "There is no folder"),
    ],
)
def test_a_name_that_fails_is_a_short_error_and_never_another_model(hub, name, message):
    with pytest.raises(interp.NormscopeError, match=message) as error:
        interp.load(name)
    assert "\n" not in str(error.value)


def test_names_parse_and_an_existing_path_wins(tmp_path):
    assert Name.parse("org/model@refs/pr/1:quick-1") == Name("org/model", "refs/pr/1", "quick-1")
    (odd := tmp_path / "run@2:ln-free").mkdir()
    assert Name.parse(odd) == Name(str(odd))
    assert Name.parse(f"{odd}:ln-free") == Name(str(odd), None, "ln-free")
    with pytest.raises(interp.NormscopeError, match="Give one"):
        Name.parse("model@a", revision="b")


def test_no_tokenizer_files(folder, tmp_path):
    tiny.save(tiny.plain(), tmp_path, with_tokenizer=False)
    with pytest.raises(interp.NormscopeError, match="no tokenizer files"):
        interp.load(tmp_path)
    for tokenizer in (folder(), tiny.tokenizer()):
        assert interp.load(tmp_path, tokenizer=tokenizer).to_tokens(tiny.P, prepend_bos=False).equal(TOKENS)


def test_a_resized_vocabulary_keeps_its_added_tokens(folder, tmp_path):
    plain, tokenizer = tiny.plain(), transformers.AutoTokenizer.from_pretrained(folder())
    tokenizer.add_tokens(["<tool>"])
    with pytest.raises(interp.NormscopeError, match=r"'<tool>' \(id 400\), but the model has only 400"):
        analyses.confidence(interp.load(folder(), tokenizer=tokenizer), ["a<tool>"])
    plain.resize_token_embeddings(tiny.VOCAB + 8)
    model = interp.load(tiny.save(plain, tmp_path), tokenizer=tokenizer)
    ids = torch.tensor([tokenizer("a<tool>")["input_ids"]])
    assert tiny.value(analyses.confidence(model, ["a<tool>"]), "loss") == pytest.approx(
        plain(ids, labels=ids).loss.item(), rel=1e-4
    )


def test_a_trainer_folder(tmp_path):
    inner = tiny.save(tiny.plain().half(), tmp_path / "checkpoint-500")
    (inner / "training_args.bin").write_bytes(b"never opened")
    with pytest.raises(interp.NormscopeError, match=r"Choose one .*checkpoint-500"):
        interp.load(tmp_path)
    assert_equals_plain(interp.load(inner), tiny.plain().half().float())


@pytest.mark.parametrize("family", ["gpt2", "neox", "bert"])
def test_a_classifier_gives_activations_but_never_logits(tmp_path, family):
    classifier = transformers.AutoModelForSequenceClassification.from_config(tiny.config(family))
    model = interp.load(tiny.save(classifier, tmp_path))
    assert 0 <= tiny.value(analyses.attention_sinks(model, tiny.TEXTS), "sink_rate") <= 1
    assert not interp.describe(model).traits["has_head"]
    with pytest.raises(interp.NormscopeError, match="no language-model head"):
        model(TOKENS)
    with pytest.raises(interp.NormscopeError, match=r"no language-model head|masked"):
        analyses.confidence(model, tiny.TEXTS)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def drop_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.bias"]
    safetensors.torch.save_file({key: tensor.clone() for key, tensor in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_weight, "lacks 1 of its model's weights, such as transformer.h.1.mlp.c_fc.bias"),
        (lambda f: edit_config(f, vocab_size=500), "config.json implies"),
        (lambda f: edit_config(f, n_layer=2), "has no place for"),
        (lambda f: edit_config(f, layer_norm_epsilon=1e-5), "Set its epsilon to 1e12"),
        (lambda f: edit_config(f, scale_attn_weights=False), "scale_attn_weights=False"),
        (lambda f: edit_config(f, model_type="opt"), "'opt' is not supported"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "Only LoRA adapters"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "cannot be read"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_numbers_is_refused(folder, tmp_path, damage, message):
    damage(shutil.copytree(folder("gpt2-ln-free"), tmp_path / "copy"))
    with pytest.raises(interp.NormscopeError, match=message):
        interp.load(tmp_path / "copy")


def test_float16_is_refused_for_an_ln_free_model(folder):
    with pytest.raises(interp.NormscopeError, match="float16"):
        interp.load(folder("gpt2-ln-free"), dtype=torch.float16)
    with pytest.raises(interp.NormscopeError, match="float16"):
        analyses.confidence(interp.load(folder("gpt2-ln-free")).half(), tiny.TEXTS)


def test_bfloat16_runs_with_a_note(folder):
    result = analyses.direct_effect(folder("gpt2-ln-free"), tiny.TEXTS, dtype="bfloat16")
    assert tiny.value(result, "nmae") < 0.005
    assert "bfloat16" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "not available"),
        ({"dtype": "int8"}, "Unknown dtype"),
    ],
)
def test_bad_devices_and_dtypes(folder, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.load(folder(), **options)
