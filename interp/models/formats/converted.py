"""A transformers model whose norms were replaced, on disk under a model_type that stock loaders refuse.

config.json holds the stock configuration under `base`, and under `norms` what stands in each norm's place.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model, save_model
from torch import nn
from transformers.initialization import no_init_weights

from interp.errors import NormscopeError, check_choice
from interp.models.architecture.clamp import Clamp
from interp.models.architecture.description import CHANGES
from interp.models.architecture.dyt import DyT
from interp.models.architecture.families import family_named
from interp.models.architecture.norms import is_norm

CONVERTED_TYPE = "normscope_custom"
CONVERTED_FORMAT = 1
_KINDS: dict[str, type[nn.Module]] = {"dyt": DyT, "clamp": Clamp, "identity": nn.Identity}


def stock_like(config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    """The architecture that a configuration describes, for weights to be loaded into."""
    with no_init_weights():
        module = model_class.from_config(config, dtype=dtype)
    module.tie_weights()
    return module.eval()


def _described(module: nn.Module, path: str) -> dict[str, Any]:
    if isinstance(module, DyT):
        options = {"squash": module.squash, "learn_alpha": module.alpha.requires_grad, "bias": module.bias is not None}
        return {"kind": "dyt", **options}
    for kind, known in _KINDS.items():
        if isinstance(module, known):
            return {"kind": kind}
    raise NormscopeError(f"{path} is a {type(module).__name__}. Only DyT and nn.Identity can be saved in its place.")


def write_converted(module: Any, model_class: Any, folder: Path) -> None:
    """Write config.json and the weights into a folder that the caller has staged.

    A norm may have become a `DyT`, a `Clamp` or an `nn.Identity`, a linear layer may have gained a bias, and the
    unembedding may have been untied.
    """
    base = module.config.to_dict()
    for private in (CHANGES, "_name_or_path"):  # The latter is the folder that the model was read from.
        base.pop(private, None)
    head = module.get_output_embeddings()
    base["tie_word_embeddings"] = head is not None and head.weight is module.get_input_embeddings().weight
    with torch.device("meta"):
        stock = model_class.from_config(type(module.config).from_dict(base))
    places = {path: module.get_submodule(path) for path, child in stock.named_modules() if is_norm(child)}
    norms = {path: _described(child, path) for path, child in places.items() if not is_norm(child)}
    folder.mkdir(exist_ok=True)
    save_model(module, str(folder / "model.safetensors"))
    stored = {"model_type": CONVERTED_TYPE, "format": CONVERTED_FORMAT, "norms": norms, "base": base}
    (folder / "config.json").write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def converted_config(stored: Mapping[str, Any], name: str) -> Any:
    """The stock configuration, marked with what was changed."""
    if stored.get("format") != CONVERTED_FORMAT:
        raise NormscopeError(f"{name} has format {stored.get('format')!r}. Upgrade normscope to open it.")
    if not all(isinstance(stored.get(key), dict) for key in ("base", "norms")):
        raise NormscopeError(f"The config.json of {name} is damaged: it needs both `base` and `norms`.")
    family_named(stored["base"].get("model_type"))
    config = transformers.CONFIG_MAPPING[stored["base"]["model_type"]].from_dict(stored["base"])
    setattr(config, CHANGES, {"norms": stored["norms"]})
    return config


def read_converted(folder: Path, config: Any, model_class: Any, name: str, dtype: torch.dtype) -> Any:
    module, file = stock_like(config, model_class, dtype), folder / "model.safetensors"
    try:
        for path, options in getattr(config, CHANGES)["norms"].items():
            options = dict(options)
            check_choice("kind of norm", kind := options.pop("kind"), _KINDS)
            width = len(module.get_submodule(path).weight)
            module.set_submodule(path, _KINDS[kind](width, **options).to(dtype))
        with safe_open(file, "pt") as weights:
            keys = set(weights.keys())
        for path, child in module.named_modules():
            if isinstance(child, nn.Linear) and child.bias is None and f"{path}.bias" in keys:
                child.bias = nn.Parameter(child.weight.new_zeros(child.out_features))
        load_model(module, file)
    except (SafetensorError, OSError, RuntimeError, AttributeError, KeyError, TypeError) as error:
        raise NormscopeError(f"The weights of {name} cannot be read as its config.json says: {error}") from None
    return module.eval()
