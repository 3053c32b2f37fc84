"""Pickled and sharded weights, the Hub's cache offline, and files that are damaged."""

import json
import shutil
from fractions import Fraction

import pytest
import tiny
import torch

import interp
from interp.loading import checkpoints, twins
from interp.models.formats import checkpoint

TOKENS = tiny.ids(tiny.P)


def pickled(source, folder, **more):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.plain().state_dict() | more, folder / "pytorch_model.bin")
    return folder


def test_pickled_tensors_load_and_nothing_else_in_a_pickle_does(folder, bridge, tmp_path):
    assert interp.load(pickled(folder(), tmp_path / "good"))(TOKENS).equal(bridge(dtype="float32")(TOKENS))
    with pytest.raises(interp.NormscopeError, match="holds more than tensors"):
        interp.load(pickled(folder(), tmp_path / "object", note=Fraction(1, 3)))


@pytest.mark.parametrize("size", [0, 10, 50_000])
def test_a_pickle_that_was_cut_short_is_refused(folder, tmp_path, size):
    file = pickled(folder(), tmp_path / "cut") / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(interp.NormscopeError, match="cannot be read"):
        interp.load(file.parent)


def training_checkpoint(source, folder, removed):
    """As the LN-free authors' code saves one. `removed(path, flag)` says which switches of its schedule are done."""
    norms = [path for path, child in tiny.plain().named_modules() if isinstance(child, torch.nn.LayerNorm)]
    state = {f"{path}.average_std_buffer": torch.full((tiny.WIDTH,), 2.0 + n) for n, path in enumerate(norms)}
    state |= {f"{x}.{flag}": torch.tensor(removed(x, flag)) for x in norms for flag in ("is_fake", "attn_v_is_fake")}
    return pickled(source, folder, **state), norms


@torch.no_grad()
def test_a_training_checkpoint_divides_by_its_stored_sigma_once_its_norms_are_removed(folder, tmp_path):
    done, norms = training_checkpoint(folder(), tmp_path / "done", lambda x, flag: flag == "is_fake" or "ln_1" in x)
    early, _ = training_checkpoint(folder(), tmp_path / "early", lambda *_: False)
    plain = tiny.plain()
    torch.testing.assert_close(interp.load(early)(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)
    for n, norm in enumerate(map(plain.get_submodule, norms)):
        norm.forward = lambda x, norm=norm, n=n: (x - x.mean(-1, keepdim=True)) / (2.0 + n) * norm.weight + norm.bias
    torch.testing.assert_close(interp.load(done)(TOKENS), plain(TOKENS).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(interp.NormscopeError, match="already LN-free"):
        interp.load(f"{done}:ln-free")


def test_norms_with_a_state_that_would_be_ignored_are_refused(folder, tmp_path):
    with pytest.raises(interp.NormscopeError, match="after 7 of 10 steps"):
        interp.load(training_checkpoint(folder(), tmp_path / "midway", lambda _, flag: flag == "is_fake")[0])
    with pytest.raises(interp.NormscopeError, match=r"ln_f\.mode, which a stock norm does not have"):
        interp.load(pickled(folder(), tmp_path / "other", **{"transformer.ln_f.mode": torch.ones(1)}))


def test_a_pickle_is_refused_under_an_old_torch(folder, tmp_path, monkeypatch):
    old = pickled(folder(), tmp_path / "old")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(interp.NormscopeError, match=r"Upgrade to 2\.10"):
        interp.load(old)


@pytest.mark.parametrize("content", ['{"model": ', "[]", "{}", '{"added_tokens": [], "model": {"type": "?"}}'])
def test_a_broken_tokenizer_is_named(folder, tmp_path, content):
    (shutil.copytree(folder(), tmp_path / "copy") / "tokenizer.json").write_text(content)
    with pytest.raises(interp.NormscopeError, match=r"copy/tokenizer\.json"):
        interp.load(tmp_path / "copy")


@pytest.fixture
def cached_twin(folder, tmp_path, monkeypatch):
    """The name and the folder of a twin in a cache of its own. Making it is replaced by a copy."""

    def make(original, recipe, documents, device, out, **_):
        shutil.copytree(folder("gpt2-ln-free"), out)
        manifest = {"format": checkpoint.MANIFEST_FORMAT, "probes": {"original": {}, "twin": {}}}
        (out / checkpoint.MANIFEST).write_text(json.dumps(manifest))

    monkeypatch.setenv("NORMSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(twins, "make_twin", make)
    name = f"{shutil.copytree(folder(), tmp_path / 'original')}:ln-free"
    return name, checkpoints.locate(name).weights_folder()


def flip_a_bit(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-100] ^= 1
    (folder / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_a_bit, "model.safetensors is not as it was written"),
        (lambda f: (f / "normscope.json").unlink(), "normscope.json is missing"),
        (lambda f: (f / "normscope.json").write_text("{"), "normscope.json is missing or unreadable"),
        (lambda f: (f / "model.safetensors").unlink(), "weights or its config.json are missing"),
    ],
)
def test_a_damaged_twin_is_refused_with_its_folder_and_the_cure(cached_twin, damage, cause):
    name, twin = cached_twin
    damage(twin)
    for asked in (name, twin):
        with pytest.raises(interp.NormscopeError, match=f"{twin} is damaged: .*{cause}.* Delete that folder"):
            interp.load(asked)
    shutil.rmtree(twin)
    assert checkpoints.locate(name).weights_folder() == twin


def test_a_cached_twin_opens_without_its_original_until_that_changes(cached_twin, tmp_path, monkeypatch):
    (name, twin), read, read_model = cached_twin, [], checkpoint.read_model
    monkeypatch.setattr(
        checkpoint, "read_model", lambda folder, *more: read.append(folder) or read_model(folder, *more)
    )
    (twin / "checksums.json").unlink()  # As an earlier release left it.
    interp.load(name)
    assert read == [twin]
    flip_a_bit(tmp_path / "original")
    assert checkpoints.locate(name).weights_folder() != twin
