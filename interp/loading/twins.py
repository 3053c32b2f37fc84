"""The cache of twins, keyed by the source's weights, the recipe and the text."""

import copy
import hashlib
import json
import os
import re
import shutil
import sys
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
from interp.loading.twin_checksums import verified
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import read_manifest, weight_files
from interp.removal.recipes import RETIRED, Control, cached_recipe
from interp.removal.twin import Original, make_control, make_twin

#: What changes a twin, beside the weights. The rest of a config is names, dropout rates and version stamps.
_SETTINGS = ("num_attention_heads", "activation_function", "layer_norm_epsilon", "scale_attn_by_inverse_layer_idx")
_ROTARY_SETTINGS = ("hidden_act", "layer_norm_eps", "rms_norm_eps", "rope_parameters", "use_parallel_residual")


def cache_folder() -> Path:
    return Path(os.environ.get("NORMSCOPE_CACHE") or user_cache_path("normscope")).expanduser() / "twins"


def check_cacheable(recipe: str) -> None:
    if recipe not in RETIRED and not cached_recipe(recipe).distils:
        raise NormscopeError(f"The recipe {recipe} needs far more text than normscope ships. Use remove_norm.")


@dataclass(frozen=True)
class Identity:
    """All of an original that decides its twin."""

    weights_hash: str
    config: Any
    encoder: Encoder


def _folder(original: Identity, recipe: Mapping[str, Any], documents: Mapping[int, str]) -> Path:
    """Where the twin belongs that a recipe with these settings makes."""
    settings = [getattr(original.config, name, None) for name in _SETTINGS]
    if Architecture(original.config).rotary:
        settings += [getattr(original.config, name, None) for name in _ROTARY_SETTINGS]
        settings += [original.encoder.context]
    key = [original.weights_hash, settings, original.encoder.vocabulary_digest, recipe, list(documents.values())]
    return cache_folder() / f"{recipe['name']}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]}"


def find(original: Identity, name: str, documents: Mapping[int, str]) -> Path | None:
    """The twin's folder, if it has been made."""
    for folder in sorted(cache_folder().glob(f"{name}-*/")) if name in RETIRED else ():
        # The code no longer has the recipe's settings, but each twin's manifest does.
        if (manifest := read_manifest(folder)) and folder == _folder(original, manifest["recipe"], documents):
            return verified(folder)
    folder = _folder(original, asdict(cached_recipe(name)), documents)
    return verified(folder) if folder.is_dir() else None


def remembered_hash(folder: Path, compute: Callable[[], str]) -> str:
    """The hash of a checkpoint's weights, which is computed again only when one of its files has been touched."""
    files = [file.resolve() for file in (folder / "config.json", *weight_files(folder))]
    stamps = [(str(x), (stat := x.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for x in files]
    key = hashlib.sha256(json.dumps([stamps, transformers.__version__]).encode()).hexdigest()[:32]
    record = cache_folder().with_name("hashes") / key
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := record.read_text(encoding="ascii")):
            return known
    found = compute()
    with suppress(OSError):  # A cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(found, encoding="ascii")
    return found


def cached(original: Original, name: str, documents: Mapping[int, str], device: torch.device) -> Path:
    """The twin's folder. It is made if need be, by one process at a time, and appears only when complete."""
    identity = Identity(original.weights_hash, original.module.config, original.encoder)
    if found := find(identity, name, documents):
        return found
    recipe = cached_recipe(name)
    if isinstance(recipe, Control):  # It is matched to a twin, and making that uses an original up.
        twin = cached(replace(original, module=copy.deepcopy(original.module)), recipe.twin.name, documents, device)
    folder = _folder(identity, asdict(recipe), documents)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Another process is making the twin of {original.name}. Waiting for it.", file=sys.stderr)
        lock.acquire()
    try:
        if not folder.is_dir():
            for leftover in folder.parent.glob(f".{folder.name}.partial-*"):  # From a process that was killed.
                shutil.rmtree(leftover)
            kind = "control" if isinstance(recipe, Control) else "LN-free twin"
            print(f"Making the {kind} of {original.name}. This happens once.", file=sys.stderr)
            with processes.alone():
                if isinstance(recipe, Control):
                    make_control(original, twin, device, folder)
                else:
                    make_twin(original, recipe, documents.items(), device, folder)
    finally:
        lock.release()
    return verified(folder)
