"""A wrong description of a model is a refusal, and never a wrong number."""

import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import analyses
import interp
from interp.models.architecture.description import Architecture
from interp.models.architecture.families import FAMILIES
from interp.models.lens.model import Model


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.VARIANTS)
def test_the_model_run_from_its_description_is_the_model(bridge, family):
    assert Model(bridge(family)).blocks_match


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.VARIANTS)
def test_every_path_in_a_familys_entry_is_a_module(family):
    model = tiny.plain(family)
    entry = Architecture(model.config).family
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for branch in (entry.attention, entry.mlp):
        paths = filter(None, [branch.module, *branch.norms.values(), *branch.readers, branch.writer, branch.activation])
        assert all(isinstance(blocks[0].get_submodule(path), torch.nn.Module) for path in paths)


def test_a_wrong_attention_scale_is_noticed_and_patching_falls_back_to_the_bridge(bridge, monkeypatch):
    right = analyses.patching(bridge(), tiny.PAIRS)
    monkeypatch.setattr(Architecture, "score_scale", lambda self, layer: 0.3)
    assert not Model(bridge()).blocks_match
    found = analyses.patching(bridge(), tiny.PAIRS)
    assert found.summary["value"].tolist() == pytest.approx(right.summary["value"].tolist())
    assert "does not compute" in " ".join(found.notes)


def test_a_wrong_window_is_refused(bridge, monkeypatch):
    monkeypatch.setattr(Architecture, "window", lambda self, layer: 3)
    with pytest.raises(interp.NormscopeError, match="does not compute its blocks"):
        analyses.layer_similarity(bridge(), tiny.TEXTS)


@pytest.mark.parametrize("name", ["confidence", "direct_effect", "entropy_neurons", "layer_order", "patching"])
def test_a_family_under_another_familys_entry_gives_no_logits(tmp_path, monkeypatch, name):
    """Granite scales its logits, and Llama's entry knows nothing of that."""
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["llama"])
    config = transformers.GraniteConfig(**tiny.SIZES, intermediate_size=48, logits_scaling=1.2)
    model = interp.load(tiny.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path))
    with pytest.raises(interp.NormscopeError, match="does not compute its logits"):
        getattr(analyses, name)(model, tiny.PAIRS if name == "patching" else tiny.TEXTS)


def test_the_users_hooks_never_see_the_check(folder):
    model, lengths = interp.load(folder()), []
    model.add_hook("blocks.1.hook_mlp_out", lambda tensor, hook: lengths.append(tensor.shape[1]))
    analyses.confidence(model, [tiny.P])
    assert lengths == [tiny.ids(tiny.P).shape[1]]


def test_a_native_transformer_lens_model_is_refused():
    sizes = {"d_model": 8, "d_head": 4, "n_heads": 2, "n_layers": 1, "n_ctx": 8, "d_vocab": 10, "act_fn": "gelu"}
    native = TransformerBridge.boot_native(sizes)
    for call in (interp.describe, analyses.confidence):
        with pytest.raises(interp.NormscopeError, match="boot_native"):
            call(native)
