"""The cache of twins, keyed by the source's weights, the recipe and the text."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from interp import processes
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import read_manifest
from interp.removal.recipes import RETIRED, recipe_named
from interp.removal.twin import Original, make_twin

#: What changes a twin, beside the weights. The rest of a config is names, dropout rates and version stamps.
_SETTINGS = ("num_attention_heads", "activation_function", "layer_norm_epsilon", "scale_attn_by_inverse_layer_idx")
_ROTARY_SETTINGS = ("hidden_act", "layer_norm_eps", "rms_norm_eps", "rope_parameters", "use_parallel_residual")


def cache_folder() -> Path:
    return Path(os.environ.get("NORMSCOPE_CACHE") or user_cache_path("normscope")).expanduser() / "twins"


def check_cacheable(recipe: str) -> None:
    if recipe not in RETIRED and not recipe_named(recipe).distils:
        raise NormscopeError(f"The recipe {recipe} needs far more text than normscope ships. Use remove_norm.")


def _folder(original: Original, recipe: Mapping[str, Any], documents: Mapping[int, str]) -> Path:
    """Where the twin belongs that a recipe with these settings makes."""
    settings = [getattr(original.module.config, name, None) for name in _SETTINGS]
    if Architecture(original.module.config).rotary:
        settings += [getattr(original.module.config, name, None) for name in _ROTARY_SETTINGS]
        settings += [original.encoder.context]
    key = [original.weights_hash, settings, original.encoder.vocabulary_digest, recipe, list(documents.values())]
    return cache_folder() / f"{recipe['name']}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]}"


def cached(original: Original, name: str, documents: Mapping[int, str], device: torch.device) -> Path:
    """The twin's folder. It is made if need be, by one process at a time, and appears only when complete."""
    for folder in sorted(cache_folder().glob(f"{name}-*/")) if name in RETIRED else ():
        # The code no longer has the recipe's settings, but each twin's manifest does.
        if (manifest := read_manifest(folder)) and folder == _folder(original, manifest["recipe"], documents):
            return folder
    recipe = recipe_named(name)
    folder = _folder(original, asdict(recipe), documents)
    if folder.is_dir():
        return folder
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
            print(f"Making the LN-free twin of {original.name}. This happens once.", file=sys.stderr)
            with processes.alone():
                make_twin(original, recipe, documents.items(), device, folder)
    finally:
        lock.release()
    return folder
