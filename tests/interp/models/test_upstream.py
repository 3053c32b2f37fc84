"""The behaviour of TransformerLens, transformers and the Hub's client that normscope works round or relies on.

A failure here means that upstream changed. Read the workaround that the test names, and remove it if it is spent.
"""

import shutil

import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import analyses
import interp

TOKENS = tiny.ids(tiny.P)


def boot(model, tokenizer=None):
    return TransformerBridge.boot_transformers("tiny", hf_model=model, tokenizer=tokenizer or tiny.tokenizer())


def test_a_bridge_that_the_user_booted_gives_the_same_numbers(bridge):
    own, loaded = (analyses.direct_effect(m, tiny.TEXTS) for m in (boot(tiny.plain().double()), bridge()))
    assert own.summary["value"].tolist() == pytest.approx(loaded.summary["value"].tolist())


def test_a_head_that_booting_filled_at_random_is_never_used(tmp_path):
    tiny.save(tiny.plain("neox").base_model, tmp_path)
    with pytest.raises(interp.NormscopeError, match="no language-model head"):
        analyses.confidence(TransformerBridge.boot_transformers(str(tmp_path)), tiny.TEXTS)


def test_bert_aliases_name_other_tensors(bridge):
    """Architecture.sites"""
    _, cache = bridge("bert").run_with_cache(TOKENS)
    assert cache["blocks.0.hook_attn_out"].equal(cache["blocks.0.ln1.hook_out"])
    assert not cache["blocks.0.hook_resid_mid"].allclose(cache["blocks.0.ln1.hook_out"])


def test_unscaled_attention_is_ignored():
    """Family.assumes"""
    model = tiny.plain(scale_attn_weights=False)
    expected = model(TOKENS).logits
    assert not boot(model)(TOKENS).allclose(expected, atol=0.01)


def test_a_replaced_norm_is_computed_anyway():
    """Norm.of"""
    model = tiny.plain()
    model.transformer.ln_f = torch.nn.Identity()
    expected, booted = model(TOKENS).logits, boot(model)
    assert not booted(TOKENS).allclose(expected, atol=0.01)
    with pytest.raises(interp.NormscopeError, match="replaced by Identity"):
        analyses.confidence(booted, tiny.TEXTS)


def test_booting_reloads_a_named_tokenizer_and_adds_a_bos(folder):
    """bridge.boot and Encoder.encode"""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder())
    tokenizer.add_tokens(["<tool>"])
    booted = boot(tiny.plain(), tokenizer).tokenizer
    assert "<tool>" not in booted.get_vocab()
    assert booted("a")["input_ids"][0] == booted.bos_token_id


def test_booting_takes_the_model_over():
    """bridge.unboot"""
    model = tiny.plain()
    before = {name for name, _ in model.named_parameters()}
    boot(model)
    assert not before & {name for name, _ in model.named_parameters()}


def test_starting_at_a_layer_saves_no_work_and_stopping_skips_the_head(folder):
    """BlockRunner and Model.capture"""
    model, ran = interp.load(folder()), []
    model.blocks[0].mlp.register_forward_hook(lambda *_: ran.append("block 0"))
    model.unembed.register_forward_hook(lambda *_: ran.append("head"))
    residual = model(TOKENS, stop_at_layer=tiny.LAYERS)
    model(residual, start_at_layer=2)
    assert ran == ["block 0", "block 0", "head"]


def test_transformers_builds_an_empty_tokenizer_from_a_folder_with_none(tmp_path):
    """checkpoint.check_tokenizer"""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save(tiny.plain(), tmp_path, with_tokenizer=False))
    assert len(tokenizer) <= len(tokenizer.all_special_ids)


def test_the_hubs_client_finds_each_revision_in_its_cache_and_names_the_folder_by_its_commit(
    folder, tmp_path, monkeypatch
):
    """names.fetch"""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache, commits = tmp_path / "models--someone--tiny", {"step1": "a" * 40, "step2": "b" * 40}
    (cache / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate(commits.items()):
        shutil.copytree(folder("gpt2", seed), cache / "snapshots" / commit)
        (cache / "refs" / revision).write_text(commit)
    found = analyses.attention_sinks([f"someone/tiny@{revision}" for revision in commits], tiny.TEXTS).provenance
    assert [entry["revision"] for entry in found.values()] == list(commits.values())
    assert len({entry["weights_hash"] for entry in found.values()}) == 2
    with pytest.raises(interp.NormscopeError, match="'someone/tiny@step3' is not a folder, and could not be down"):
        interp.load("someone/tiny@step3")
