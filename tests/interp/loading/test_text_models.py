"""The text model inside a multimodal checkpoint gives the whole model's logits on text."""

import pytest
import tiny
import torch
import transformers

import analyses
import interp


def multimodal(tied):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3", final_logit_softcapping=2.0),
        vision_config=vision | {"num_hidden_layers": tiny.LAYERS + 1},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    return transformers.Gemma3ForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "original_layout"), [(True, True), (False, True), (False, False)])
@torch.no_grad()
def test_gemma_3s_text_model_opens_from_a_folder_and_from_memory(tmp_path, tied, original_layout):
    whole, tokens = multimodal(tied), tiny.ids(tiny.P)
    whole.save_pretrained(tmp_path, save_original_format=original_layout)
    tiny.tokenizer().save_pretrained(tmp_path)
    expected = whole(tokens).logits
    for model in (interp.load(tmp_path), interp.load(whole, tokenizer=tmp_path)):
        torch.testing.assert_close(model(tokens), expected, rtol=0, atol=1e-4)
    by_name, by_object = (analyses.score(x, tiny.PAIRS, tokenizer=tmp_path).summary["value"] for x in (tmp_path, whole))
    assert by_name.tolist() == pytest.approx(by_object.tolist(), abs=1e-5)
    torch.testing.assert_close(whole(tokens).logits, expected, rtol=0, atol=0)
