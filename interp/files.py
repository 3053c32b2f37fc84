"""Write files and folders whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from interp.errors import NormscopeError


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at. It takes the place of `destination` if the block ends well."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    new, old = scratch / "new" / destination.name, scratch / "old"
    try:
        new.parent.mkdir()
        yield new
        if new.is_dir() and destination.is_dir():
            destination.rename(old)  # A folder cannot be renamed onto one that has files in it.
        new.replace(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(scratch)


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def check_replaceable(folder: Path) -> None:
    """A folder is written beside its place and then renamed, which these two kinds do not survive."""
    if folder.resolve() == Path.cwd() or folder.is_mount():
        raise NormscopeError(f"{folder} is the current folder or a mount point. Name a folder inside it.")


def new_folder(out: str | os.PathLike[str]) -> Path:
    """A place for a checkpoint, which is never written over anything."""
    folder = Path(out).expanduser()
    check_replaceable(folder)
    if not is_vacant(folder):
        raise NormscopeError(f"{folder} already exists and is not empty. Choose a new folder.")
    return folder
