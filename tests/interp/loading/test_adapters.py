"""A LoRA folder opens as the model that peft runs."""

import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import analyses
import interp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TEXT = "Mary met <note> John"


def trained(base, out, added=False, **settings):
    """Save an adapter with random weights. Return its tokens for TEXT, and the logits that peft gives, unmerged."""
    import peft

    torch.manual_seed(1)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    if added:
        tokenizer.add_tokens(["<note>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(out)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).eval()
    tokens = torch.tensor([tokenizer(TEXT)["input_ids"]])
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.1)
        adapted.save_pretrained(out)
        return tokens, adapted(tokens).logits


@pytest.mark.parametrize(
    ("name", "added", "settings"),
    [
        ("llama", False, {"use_dora": True}),
        ("llama", True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", True, {}),
        ("gpt2", True, {"trainable_token_indices": [tiny.VOCAB]}),
        ("gpt2", True, {"modules_to_save": ["wte"]}),
        ("gpt2", False, {"target_modules": ["wte", "c_fc"]}),
        ("gpt2", False, {"target_modules": ["lm_head"]}),
    ],
)
def test_it_gives_pefts_logits_and_reads_with_its_own_tokenizer(folder, tmp_path, name, added, settings):
    tokens, expected = trained(folder(name), tmp_path, added, **settings)
    model = interp.load(tmp_path)
    torch.testing.assert_close(model(tokens), expected, rtol=0, atol=1e-4)
    assert (tiny.VOCAB in tokens) == added
    result = analyses.confidence(tmp_path, [TEXT], bos=False)
    assert result.tables["inputs"]["tokens"].item() == tokens.shape[1]


def test_an_adapter_that_would_not_be_applied_whole_is_refused(folder, tmp_path):
    trained(folder("llama"), tmp_path)
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    with pytest.raises(interp.NormscopeError, match=r"cannot be merged.*missing"):
        interp.load(tmp_path)
    weights.write_bytes(b"cut short")
    with pytest.raises(interp.NormscopeError, match="cannot be read"):
        interp.load(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(interp.NormscopeError, match=r"its base model did not open.*gone"):
        interp.load(tmp_path)
    weights.unlink()
    with pytest.raises(interp.NormscopeError, match="no weights"):
        interp.load(tmp_path)
