"""A small transformer on disk: its own weights as safetensors, and its architecture as JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from interp.data.training_text import END_OF_TEXT
from interp.errors import NormscopeError
from interp.models.toy.transformer import SmallTransformer, ToyConfig

#: No stock loader knows this model_type, so none can misread the weights.
TOY_TYPE = "normscope_small"
TOY_FORMAT = 1


def write_small(model: SmallTransformer, tokenizer: Tokenizer, folder: Path) -> None:
    """Write into a folder that the caller has staged."""
    folder.mkdir(exist_ok=True)
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    files = {
        "config.json": {"model_type": TOY_TYPE, "format": TOY_FORMAT, "architecture": asdict(model.architecture)},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": END_OF_TEXT,
            "eos_token": END_OF_TEXT,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def architecture_in(stored: Mapping[str, Any], name: str) -> ToyConfig:
    if stored.get("format") != TOY_FORMAT:
        raise NormscopeError(f"{name} has format {stored.get('format')!r}. Upgrade normscope to open it.")
    try:
        return ToyConfig(**stored["architecture"])
    except (KeyError, TypeError) as error:
        raise NormscopeError(f"The config.json of {name} is damaged: {error}.") from None


def read_small(folder: Path, architecture: ToyConfig, name: str) -> SmallTransformer:
    model = SmallTransformer(architecture)
    try:
        model.load_state_dict(load_file(folder / "model.safetensors"))
    except (SafetensorError, OSError, RuntimeError) as error:
        raise NormscopeError(f"The weights of {name} cannot be read: {error}") from None
    return model.eval()
