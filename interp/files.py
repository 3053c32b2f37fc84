"""Write files and folders whole or not at all, and say plainly why a write failed.

Everything is first written to a scratch folder named `.NAME.partial-*`, which its writer keeps locked. One that nobody
has locked was left by a killed process, and the next write beside it clears it away.
"""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from interp.errors import NormscopeError

#: The subfolder in which a run keeps its finished parts, to resume from.
UNFINISHED = ".normscope-parts"

_SCRATCH = re.compile(r"\.(.*)\.partial-\w+")
_NEW, _OLD, _LOCK, _PLAN = "new", "old", "lock", "plan.json"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def writing(destination: Path | str) -> Iterator[None]:
    """Turn a full disk or a lack of permission into a `NormscopeError`. safetensors and tokenizers give only text."""
    try:
        yield
    except NormscopeError:
        raise
    except Exception as error:
        for code in (*_FULL, *_FORBIDDEN):
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                cure = "Free some space, or write to another disk" if code in _FULL else "Choose another place"
                raise NormscopeError(f"Cannot write {destination}: {os.strerror(code).lower()}. {cure}.") from error
        raise


def _settle(scratch: Path, name: str) -> None:
    """Finish or undo what was under way in a scratch folder, and remove it."""
    folder, new = scratch.parent, scratch / _NEW
    if (scratch / _OLD).exists() and not (folder / name).exists():
        (scratch / _OLD).rename(folder / name)
    if (scratch / _PLAN).exists() and (new / name).exists():  # From `updated`: all is written, and `name` goes last.
        for stale in [name, *json.loads((scratch / _PLAN).read_bytes())]:
            (folder / Path(stale).name).unlink(missing_ok=True)
        for file in sorted(new.iterdir(), key=lambda file: file.name == name):
            file.replace(folder / file.name)
    shutil.rmtree(scratch, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Clear away what killed writers left in a folder."""
    for scratch in folder.glob(".*.partial-*"):
        if found := _SCRATCH.fullmatch(scratch.name):
            with suppress(OSError):  # It is locked, or is another user's.
                entries = {entry.name for entry in scratch.iterdir()}
                # With only a lock file, or none, it may be a new one that its writer is about to lock.
                if entries - {_LOCK} and entries <= {_NEW, _OLD, _LOCK, _PLAN}:
                    with FileLock(scratch / _LOCK, blocking=False):
                        _settle(scratch, found[1])


@contextmanager
def _scratch(folder: Path, name: str) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    scratch = Path(tempfile.mkdtemp(prefix=f".{name}.partial-", dir=folder))
    with FileLock(scratch / _LOCK):
        try:
            (scratch / _NEW).mkdir(parents=True)
            yield scratch
        finally:
            _settle(scratch, name)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at. It takes the place of `destination` if the block ends well."""
    place = destination.resolve()
    with writing(destination), _scratch(place.parent, place.name) as scratch:
        new = scratch / _NEW / place.name
        yield new
        if new.is_dir() and place.is_dir():
            place.rename(scratch / _OLD)  # A folder cannot be renamed onto one that has files in it.
        new.replace(place)


@contextmanager
def updated(folder: Path, index: str, ours: Collection[str]) -> Iterator[Path]:
    """Yield a folder to write files in. If the block ends well, they take the place of the files `ours` in `folder`.

    No other file is touched. The file `index` is removed first and put back last, so that no reader gets a mixture.
    """
    with writing(folder), _scratch(folder, index) as scratch:
        yield scratch / _NEW
        for file in (scratch / _NEW).iterdir():
            if file.name not in ours and (folder / file.name).exists():
                raise NormscopeError(f"{folder / file.name} is not normscope's. Move it, or choose another folder.")
        stale = [name for name in ours if not (scratch / _NEW / name).exists()]
        (scratch / _NEW / _PLAN).write_text(json.dumps(stale), encoding="utf-8")
        (scratch / _NEW / _PLAN).replace(scratch / _PLAN)


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made or written in, before the work whose outcome it is to hold."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise NormscopeError(f"Cannot write {folder}: {nearest} is not a folder.")
    with writing(folder), tempfile.TemporaryFile(dir=nearest) as file:
        file.write(b"room")


def new_folder(out: str | os.PathLike[str]) -> Path:
    """A place for a checkpoint, which is never written over anything."""
    folder = Path(out).expanduser()
    if folder.resolve() == Path.cwd() or folder.is_mount():  # It is written beside its place, and then renamed.
        raise NormscopeError(f"{folder} is the current folder or a mount point. Name a folder inside it.")
    check_writable(folder.resolve().parent)
    if not is_vacant(folder):
        raise NormscopeError(f"{folder} already exists and is not empty. Choose a new folder.")
    return folder


def public_name(name: str, parts: int = 1) -> str:
    """A name as results record it. An absolute path keeps only its end, since the rest would tell a user's name."""
    path = Path(name)
    return "/".join(path.parts[1:][-parts:]) if path.parts[1:] and (path.is_absolute() or name[0] == "~") else name


def shortest_spelling(path: Path) -> str:
    """A path that still opens, written from the current folder or from `~` if it lies under either."""
    for base, prefix in ((Path.cwd(), "./"), (Path.home(), "~/")):
        if path.is_relative_to(base):
            return prefix + path.relative_to(base).as_posix()
    return str(path)
