"""A transformers model in place of a name."""

import pytest
import tiny
import torch
import transformers
from same import assert_same

import analyses
import interp

TOKENS = tiny.ids(tiny.P)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_a_model_gives_its_folders_numbers_and_is_left_as_it_was(folder, tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder(family))
    logits, config, shown = model(TOKENS).logits, model.config.to_dict(), repr(model)
    own, named = (analyses.direct_effect({"m": given}, tiny.TEXTS) for given in (model.train(), folder(family)))
    assert_same(own, named)
    assert own.provenance["m"]["weights_hash"] == named.provenance["m"]["weights_hash"]
    interp.load(model).embed.weight.data.zero_()
    assert model.training
    assert (repr(model), model.config.to_dict(), model.config._attn_implementation) == (shown, config, "sdpa")
    assert model.eval()(TOKENS).logits.equal(logits)
    model.save_pretrained(tmp_path)


def test_a_model_keeps_its_dtype_unless_another_is_asked_for(folder):
    model = tiny.plain().double()
    assert interp.load(model, tokenizer=folder()).embed.weight.dtype == torch.float64
    assert interp.load(model, tokenizer=folder(), dtype="float32").embed.weight.dtype == torch.float32
    assert model.dtype == torch.float64


@pytest.mark.parametrize("family", ["neox", "bert"])
@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
def test_a_model_with_no_head_gives_activations_and_no_logits(folder, family, kind):
    model = kind.from_pretrained(folder(family))
    assert_same(*(analyses.attention_sinks({"m": given}, tiny.TEXTS) for given in (model, folder(family))))
    with pytest.raises(interp.NormscopeError, match="no language-model head"):
        interp.load(model)(TOKENS)


def test_a_model_that_cannot_be_opened_is_refused(bridge):
    with pytest.raises(interp.NormscopeError, match="give its tokenizer="):
        analyses.confidence(tiny.plain(), tiny.TEXTS)
    with pytest.raises(interp.NormscopeError, match="Pass the bridge"):
        interp.load(bridge().original_model)
