"""Read a checkpoint folder with plain transformers, and refuse what would give wrong numbers."""

import copy
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from safetensors import SafetensorError
from transformers.activations import NewGELUActivation

from interp.errors import NormscopeError
from interp.models.architecture.description import CHANGES, Architecture
from interp.models.architecture.families import family_named
from interp.models.architecture.norms import Norm, is_norm
from interp.models.formats import converted, fake_norms, text_models, toy_as_gpt2, toy_files

#: The file in which a twin says what it was made from.
MANIFEST = "normscope.json"
MANIFEST_FORMAT = 1
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
#: The forms in which a folder may hold its weights, in transformers' order of preference.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER_JSON = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' bars and loading reports. What they would warn of is checked here instead."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise NormscopeError(f"{path} is not valid JSON: {error}. Copy or download it again.") from None
    if not isinstance(stored, dict):
        raise NormscopeError(f"{path} holds a JSON {type(stored).__name__}, and should hold an object.")
    return stored


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read the weights from. An index may name shards that are missing."""
    first = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = read_json(first).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise NormscopeError(f"{first} has no weight_map. Copy or download it again.")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def has_weights(folder: Path) -> bool:
    files = weight_files(folder) or [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
    return bool(files) and all(map(Path.is_file, files))


def _check_weight_files(folder: Path, name: str) -> None:
    if not (files := weight_files(folder)):
        raise NormscopeError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")
    if missing := [file.name for file in files if not file.is_file()]:
        raise NormscopeError(f"{name} lacks {missing[0]}, which its index names. Copy or download it again.")
    if torch.__version__ < "2.10" and any(file.suffix != ".safetensors" for file in files):
        raise NormscopeError(
            f"{name} has pickled weights, and torch {torch.__version__} cannot read those safely. Upgrade to 2.10."
        )


def _stock_config(folder: Path, model_type: str | None) -> Any:
    if model_type not in text_models.MULTIMODAL:
        family_named(model_type)
    return text_models.text_config(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))


def read_config(folder: Path, name: str) -> Any:
    if (folder / ADAPTER).exists():
        raise NormscopeError(f"{name} is a PEFT adapter, and a whole model is needed here.")
    if not (folder / "config.json").exists():
        inner = sorted(str(path.parent) for path in folder.glob("*/config.json"))
        hint = f" Choose one of the checkpoints inside it: {', '.join(inner)}." if inner else ""
        raise NormscopeError(f"{name} is not a checkpoint: it has no config.json.{hint}")
    _check_weight_files(folder, name)
    stored = read_json(folder / "config.json")
    if stored.get("model_type") == toy_files.TOY_TYPE:
        return toy_as_gpt2.gpt2_config(toy_files.architecture_in(stored, name))
    if stored.get("model_type") == converted.CONVERTED_TYPE:
        config = converted.converted_config(stored, name)
        config.name_or_path = str(folder)
        Architecture(config)
        return config
    config = _stock_config(folder, stored.get("model_type"))
    if stored.get("quantization_config"):
        raise NormscopeError(f"{name} is quantised. The analyses need its floating-point weights.")
    family = Architecture(config).family
    if any(fake_norms.stored_scales(weight_files(folder), name).values()):
        setattr(config, family.epsilon_field, fake_norms.LN_FREE_EPSILON)
    return config


def check_architecture(folder: Path) -> None:
    """Refuse an unsupported model, from config.json alone. normscope's own formats are checked when they are read."""
    if (folder / "config.json").exists():
        model_type = read_json(folder / "config.json").get("model_type")
        if not str(model_type).startswith("normscope"):
            Architecture(_stock_config(folder, model_type))


def check_tokenizer(tokenizer: Any, name: str) -> None:
    """Refuse the tokenizer of special tokens alone that transformers builds, in silence, from a folder with none."""
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NormscopeError(
            f"{name} has no tokenizer files. Name the tokenizer that it was trained with: "
            "interp.load(..., tokenizer='gpt2'), or --tokenizer gpt2."
        )


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _VOCABULARIES)


def read_tokenizer(folder: Path, name: str) -> Any:
    tokenizer = None
    if vocabularies := [folder / file for file in _VOCABULARIES if (folder / file).exists()]:
        try:
            with quiet():
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the bare class, and never names the file.
            for file in filter(Path.exists, (folder / file for file in _TOKENIZER_JSON)):
                read_json(file)
            raise NormscopeError(
                f"The tokenizer in {vocabularies[0]} cannot be read ({type(error).__name__}: {error!s:.200}). Copy or "
                "download it again, or name another with tokenizer=."
            ) from None
    check_tokenizer(tokenizer, name)
    return tokenizer


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).is_file():
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != MANIFEST_FORMAT:
        raise NormscopeError(
            f"{folder / MANIFEST} has format {manifest.get('format')!r}. Upgrade normscope to open it."
        )
    return manifest


def model_class(config: Any) -> Any:
    return transformers.AutoModelForCausalLM if Architecture(config).causal else transformers.AutoModelForMaskedLM


def empty_model(config: Any) -> Any:
    """The model's modules and shapes, with no memory for its weights."""
    with torch.device("meta"), quiet():
        return model_class(config).from_config(copy.deepcopy(config))


def fuse_activations(module: torch.nn.Module) -> None:
    """GPT-2's GELU is written as eight tensor operations. PyTorch computes the same function in one."""
    for name, child in list(module.named_modules()):
        if isinstance(child, NewGELUActivation):
            module.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def read_model(folder: Path, name: str, dtype: torch.dtype, device_map: Any = None) -> tuple[Any, bool]:
    """The model in eval mode, and whether the checkpoint has a language-model head.

    `device_map` is transformers' argument. Given one `torch.device`, each weight goes there as it is read.
    """
    config = read_config(folder, name)
    if not Architecture(config).own_format:
        module, complete = _read_stock(folder, config, name, dtype, device_map)
    elif not _spreads(device_map):
        with device_map or nullcontext():
            module, complete = _read_own(folder, config, name, dtype)
    else:
        raise NormscopeError(f"{name} is in a format of normscope's own, which device_map cannot spread. Use device.")
    for norm in filter(is_norm, module.modules()):
        with align_module_device(norm):
            Norm.of(norm).check(dtype, large_gains=Architecture(config).normed_outputs)
    fuse_activations(module)
    return module.eval(), Architecture(config).has_head and complete


def _spreads(device_map: Any) -> bool:
    return not isinstance(device_map, torch.device | None)


def _read_own(folder: Path, config: Any, name: str, dtype: torch.dtype) -> tuple[Any, bool]:
    """A model in one of normscope's formats, which hold every weight."""
    if stored := getattr(config, CHANGES).get("architecture"):
        small = toy_files.read_small(folder, toy_files.ToyConfig(**stored), name)
        return toy_as_gpt2.as_gpt2(small.double()).to(dtype), True
    return converted.read_converted(folder, config, model_class(config), name, dtype), True


def _read_stock(folder: Path, config: Any, name: str, dtype: torch.dtype, device_map: Any) -> tuple[Any, bool]:
    """The model, and whether the checkpoint held all of its head's weights."""
    is_part = read_json(folder / "config.json").get("model_type") in text_models.MULTIMODAL
    try:
        with quiet():
            module, report = model_class(config).from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                device_map=device_map,
                key_mapping=text_models.KEY_MAPPING if is_part else None,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except pickle.UnpicklingError:  # Its message advises running the pickle.
        raise NormscopeError(
            f"The weights of {name} cannot be read: pytorch_model.bin is damaged, or holds more than tensors. "
            "Anything else in it could run code, and is never loaded."
        ) from None
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, OSError, EOFError, RuntimeError, ValueError, IndexError, KeyError) as error:
        raise NormscopeError(f"The weights of {name} cannot be read: {error or type(error).__name__}") from None
    if misfits := sorted(report["mismatched_keys"]):
        key, stored, expected = misfits[0]
        raise NormscopeError(f"{name}: {key} has shape {tuple(stored)}, but config.json implies {tuple(expected)}.")
    missing = sorted(report["missing_keys"])
    if absent := [key for key in missing if key.startswith(module.base_model_prefix + ".")]:
        raise NormscopeError(
            f"{name} lacks {len(absent)} of its model's weights, such as {absent[0]}. They would be filled at random."
        )
    if extra := sorted(key for key in report["unexpected_keys"] if "lora_" in key or _is_extra_layer(key, config)):
        raise NormscopeError(f"{name} holds weights that config.json has no place for, such as {extra[0]}.")
    if alphas := sorted(key for key in report["unexpected_keys"] if key.endswith(".alpha")):
        raise NormscopeError(
            f"{name} holds DyT layers, such as {alphas[0]}, under a config.json that says they are norms. "
            "Save the converted model with interp.save_converted, not with save_pretrained."
        )
    scales = fake_norms.stored_scales(weight_files(folder), name)
    norms = {path for path, child in module.named_modules() if is_norm(child)}
    if scales and (scales.keys() != norms or _spreads(device_map)):
        raise NormscopeError(
            f"{name} stores a constant σ beside its norms. It must have one for each, and no device_map."
        )
    unread = {
        stem for path in norms - scales.keys() for stem in (path, path.removeprefix(f"{module.base_model_prefix}."))
    }
    if state := sorted(key for key in report["unexpected_keys"] if key.rpartition(".")[0] in unread):
        raise NormscopeError(
            f"{name} holds {state[0]}, which a stock norm does not have, so it was trained with norms of its own. "
            "Export it with the code that trained it."
        )
    fake_norms.fold_scales(module, scales)
    return module, not missing


def _is_extra_layer(key: str, config: Any) -> bool:
    numbers = [int(part) for part in key.split(".") if part.isdigit()]
    return bool(numbers) and numbers[0] >= config.num_hidden_layers and not re.search("classifier|vision_tower", key)
