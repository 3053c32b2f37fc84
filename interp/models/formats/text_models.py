"""The text model inside a multimodal checkpoint, as a model of its own. The vision tower is never read."""

import copy
from typing import Any

import torch
import transformers

#: The `model_type`s that hold a text model of a supported family.
MULTIMODAL = ("gemma3",)
#: From the names of a multimodal checkpoint's weights, in either of transformers' layouts, to the text model's.
KEY_MAPPING = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}


def text_config(config: Any) -> Any:
    """The configuration of the text model in a multimodal one. Any other is returned as it is."""
    if config.model_type not in MULTIMODAL:
        return config
    text = copy.deepcopy(config.text_config)
    text.architectures, text.tie_word_embeddings = config.architectures, config.tie_word_embeddings
    text.name_or_path, text._commit_hash = config.name_or_path, getattr(config, "_commit_hash", None)
    text.final_logit_softcapping = None  # The multimodal model never applies it.
    return text


def text_model(model: Any) -> Any:
    """The text model in a multimodal one, which shares its modules. Any other is returned as it is."""
    if model.config.model_type not in MULTIMODAL or model.get_output_embeddings() is None:
        return model
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(text_config(model.config))
    text.model, text.lm_head = model.base_model.language_model, model.get_output_embeddings()
    return text
