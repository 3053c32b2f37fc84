"""`save_converted`: write a model whose norms were replaced, so that `load` opens it."""

import os
from pathlib import Path
from typing import Any

import transformers

from interp.errors import NormscopeError
from interp.files import new_folder, staged
from interp.loading.checkpoints import resolve_tokenizer
from interp.models.formats.checkpoint import model_class
from interp.models.formats.converted import write_converted


def save_converted(model: Any, tokenizer: Any, out: str | os.PathLike[str]) -> Path:
    """Save a transformers language model in which `DyT` or `nn.Identity` stands in for some norms.

    `interp.load` opens the folder. Stock loaders refuse it, where they would misread what `save_pretrained` writes.

    Args:
        model: A plain transformers model of a supported family, with its language-model head.
        tokenizer: A name, a folder or a tokenizer.
        out: A new or empty folder.

    Returns:
        The folder `out`.

    Example:
        >>> import transformers
        >>> model = interp.to_dyt(transformers.AutoModelForCausalLM.from_pretrained("gpt2"))
        >>> interp.describe(interp.save_converted(model, "gpt2", "dyt")).norm_state
        'dyt'
    """
    if not isinstance(model, transformers.PreTrainedModel) or model.get_output_embeddings() is None:
        raise NormscopeError(
            f"save_converted takes a transformers model with a language-model head, not a {type(model).__name__}."
        )
    folder, kind, vocabulary = new_folder(out), model_class(model.config), resolve_tokenizer(tokenizer)
    with staged(folder) as scratch:
        write_converted(model, kind, scratch)
        vocabulary.save_pretrained(scratch)
    return folder
