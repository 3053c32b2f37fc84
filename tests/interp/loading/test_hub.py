"""Downloads, against a stand-in for the Hub's client and against its real cache, offline."""

import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch

import analyses
import interp
from interp.loading import names

TOKENS = tiny.ids(tiny.P)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A repository's folder, and the one that its files are downloaded to."""
    remote, local = shutil.copytree(folder(), tmp_path / "remote"), tmp_path / "local"
    local.mkdir()

    def download(_, allow_patterns, **__):
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            shutil.copy(file, local)
        return local

    monkeypatch.setattr(names, "snapshot_download", download)
    return remote, local


def test_a_chat_template_in_a_file_of_its_own_is_fetched_and_used(hub):
    (hub[0] / "chat_template.jinja").write_text("{{ messages[0].content }} waved")
    result = analyses.confidence("someone/tiny", [[{"role": "user", "content": "Mary"}]])
    assert result.tables["documents"]["text"].tolist() == ["Mary waved"]


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_pickled_weights_are_fetched_only_where_there_are_no_others(hub, has_safetensors):
    remote, local = hub
    torch.save(tiny.plain().state_dict(), remote / "pytorch_model.bin")
    (remote / "training_args.bin").touch()
    if not has_safetensors:
        (remote / "model.safetensors").unlink()
    interp.load("someone/tiny")
    assert [file.name for file in local.glob("*.bin")] == ([] if has_safetensors else ["pytorch_model.bin"])


def test_a_sharded_model_that_transformers_cached_loads_offline(bridge, tmp_path, monkeypatch):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = cache / "snapshots" / commit
    tiny.plain().save_pretrained(snapshot, max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(snapshot)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    on_hub = [*(file.name for file in snapshot.iterdir()), "tokenizer.model", "vocab.json"]
    trees.write_tree_cache(str(cache), commit, dict.fromkeys(on_hub, trees.TreeCacheEntry(size=1, blob_id="b" * 40)))
    assert interp.load("someone/tiny")(TOKENS).equal(bridge(dtype="float32")(TOKENS))
    next(snapshot.glob("model-00002-*")).unlink()
    with pytest.raises(interp.NormscopeError, match="only a part of someone/tiny"):
        interp.load("someone/tiny")


def test_a_private_repository_asks_for_a_login(monkeypatch):
    def refuse(*_, **__):
        error = OSError("Repository Not Found")
        error.response = SimpleNamespace(status_code=401)
        raise error from OSError("The HTTP library's own error")

    monkeypatch.setattr(names, "snapshot_download", refuse)
    with pytest.raises(interp.NormscopeError, match=r"HTTP 401.*private, log in with `hf auth login`"):
        interp.load("someone/private")
