"""The cache of twins, keyed by the source's weights, configuration and tokenizer, the recipe and the text."""

import copy
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from interp import processes
from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.keys import key_of
from interp.loading.twin_checksums import verified
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import read_manifest, weight_files
from interp.progress import say
from interp.removal.recipes import RETIRED, Control, cached_recipe
from interp.removal.twin import Original, make_control, make_twin

#: The entries of a configuration that say where and how a model was saved, and not what it computes.
_STAMPS = {"_name_or_path", "_commit_hash", "architectures", "dtype", "transformers_version", "use_cache"}
#: The entries that the keys of the retired recipes' twins were made from.
_RETIRED_KEY = ("num_attention_heads", "activation_function", "layer_norm_epsilon", "scale_attn_by_inverse_layer_idx")
_RETIRED_ROTARY_KEY = ("hidden_act", "layer_norm_eps", "rms_norm_eps", "rope_parameters", "use_parallel_residual")
_MOST_LOST_ON_FACTS = 1.0  # nats


def cache_folder() -> Path:
    return Path(os.environ.get("NORMSCOPE_CACHE") or user_cache_path("normscope")).expanduser() / "twins"


def check_cacheable(recipe: str) -> None:
    if recipe not in RETIRED and not cached_recipe(recipe).distils:
        raise NormscopeError(f"The recipe {recipe} needs far more text than normscope ships. Use remove_norm.")


@dataclass(frozen=True)
class TwinSource:
    """All of an original that decides its twin."""

    weights_hash: str
    config: Any
    encoder: Encoder


def _named(recipe: Mapping[str, Any], original: TwinSource, settings: object, documents: Mapping[int, str]) -> Path:
    key = key_of(original.weights_hash, settings, original.encoder.vocabulary_digest, recipe, list(documents.values()))
    return cache_folder() / f"{recipe['name']}-{key[:20]}"


def _folder(original: TwinSource, name: str, documents: Mapping[int, str]) -> Path:
    """Where a twin belongs. Defaults are left out of the key, since each version of transformers adds some."""
    config, encoder = original.config, original.encoder
    defaults = type(config)().to_dict()
    changed = {key: value for key, value in config.to_dict().items() if value != defaults.get(key)}
    settings = [config.model_type, encoder.context, encoder.opening, encoder.separator]
    settings += [json.dumps({key: changed[key] for key in changed.keys() - _STAMPS}, sort_keys=True, default=str)]
    return _named(asdict(cached_recipe(name)), original, settings, documents)


def _retired(original: TwinSource, name: str, documents: Mapping[int, str]) -> Path | None:
    """A twin that an earlier release cached. The code no longer has its recipe's settings, but its manifest does."""
    settings = [getattr(original.config, entry, None) for entry in _RETIRED_KEY]
    if Architecture(original.config).rotary:
        settings += [
            *(getattr(original.config, entry, None) for entry in _RETIRED_ROTARY_KEY),
            original.encoder.context,
        ]
    for folder in sorted(cache_folder().glob(f"{name}-*/")):
        if (manifest := read_manifest(folder)) and folder == _named(manifest["recipe"], original, settings, documents):
            return folder
    return None


def find(original: TwinSource, name: str, documents: Mapping[int, str]) -> Path | None:
    """The twin's folder, if it has been made."""
    folder = (name in RETIRED and _retired(original, name, documents)) or _folder(original, name, documents)
    return verified(folder) if folder.is_dir() else None


def check_faithful(folder: Path, source: str) -> None:
    """`:ln-free` hands out no twin that has lost what its original knows. The recipe's own name still opens it."""
    manifest = read_manifest(folder) or {}
    original, twin = (manifest["probes"][model].get("facts_loss", 0.0) for model in ("original", "twin"))
    if not twin - original <= _MOST_LOST_ON_FACTS:
        raise NormscopeError(
            f"The LN-free twin of {source} loses {twin - original:.2f} nats on short facts, so on a task it is a poor "
            f"stand-in for {source}. To study that model's norms with no gap, use frozen norms: norms='both'. "
            f"To open the twin anyway, name its recipe: '{source}:{manifest['recipe']['name']}'."
        )


def remembered_hash(folder: Path, compute: Callable[[], str]) -> str:
    """The hash of a checkpoint's weights, which is computed again only when one of its files has been touched."""
    files = [file.resolve() for file in (folder / "config.json", *weight_files(folder))]
    stamps = [(str(x), (stat := x.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for x in files]
    record = cache_folder().with_name("hashes") / key_of(stamps, transformers.__version__)[:32]
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := record.read_text(encoding="ascii")):
            return known
    found = compute()
    with suppress(OSError):  # A cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(found, encoding="ascii")
    return found


def cached(
    original: Original, identity: TwinSource, name: str, documents: Mapping[int, str], device: torch.device
) -> Path:
    """The twin's folder. It is made if need be, by one process at a time, and appears only when complete."""
    if found := find(identity, name, documents):
        return found
    recipe = cached_recipe(name)
    if isinstance(recipe, Control):  # It is matched to a twin, and making that uses an original up.
        spare = replace(original, module=copy.deepcopy(original.module))
        twin = cached(spare, identity, recipe.twin.name, documents, device)
    folder = _folder(identity, name, documents)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Another process is making the twin of {original.name}. Waiting for it.")
        lock.acquire()
    try:
        if not folder.is_dir():
            for leftover in folder.parent.glob(f".{folder.name}.partial-*"):  # From a process that was killed.
                shutil.rmtree(leftover)
            kind = "control" if isinstance(recipe, Control) else "LN-free twin"
            with processes.alone():
                say(f"Making the {kind} of {original.name}. This happens once.")
                if isinstance(recipe, Control):
                    make_control(original, twin, device, folder)
                else:
                    make_twin(original, recipe, documents.items(), device, folder)
    finally:
        lock.release()
    return verified(folder)
