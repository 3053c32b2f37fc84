"""Checksums of a cached twin's files. Damaged weights can still load, and would change every number in silence."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import xxhash

from interp.errors import NormscopeError
from interp.files import staged
from interp.models.formats.checkpoint import MANIFEST

CHECKSUMS = "checksums.json"


def _checksums(folder: Path) -> dict[str, str]:
    found = {}
    for path in [*folder.glob("config.json"), *folder.glob("model*.safetensors*")]:
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()
    return found


def _object_in(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return stored if isinstance(stored := json.loads(path.read_bytes()), dict) else None
    return None


def _fault(folder: Path, found: dict[str, str]) -> str | None:
    if not _object_in(folder / MANIFEST):
        return f"its {MANIFEST} is missing or unreadable"
    if "config.json" not in found or len(found) < 2:
        return "its weights or its config.json are missing"
    if not (folder / CHECKSUMS).exists():
        return None
    if (recorded := _object_in(folder / CHECKSUMS)) is None:
        return f"its {CHECKSUMS} is unreadable"
    changed = sorted(name for name in {*recorded, *found} if recorded.get(name) != found.get(name))
    return f"{changed[0]} is not as it was written" if changed else None


def verified(folder: Path) -> Path:
    """A cached twin's folder, if it is whole. The checksums are recorded at the first call, when it has been made."""
    found = _checksums(folder)
    if fault := _fault(folder, found):
        raise NormscopeError(
            f"The cached twin in {folder} is damaged: {fault}. Delete that folder, and the twin will be made again."
        )
    if not (folder / CHECKSUMS).exists():
        with suppress(OSError, NormscopeError), staged(folder / CHECKSUMS) as scratch:  # A cache may be read-only.
            scratch.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")
    return folder
