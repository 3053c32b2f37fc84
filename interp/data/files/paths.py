"""Tell file names from text, and turn folders and globs into files. A path is never analysed as a sentence."""

import glob
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from interp.data.files.opening import format_of
from interp.errors import NormscopeError

_SUFFIX = r"\.(txt|raw|md|markdown|json|jsonl|ndjson|csv|tsv|parquet|arrow|feather|xlsx?|docx?|pdf|gz|zst|zip)"
#: Text that is surely meant as a file's name, even in a list.
_FILE_NAME = re.compile(rf"(?!https?://).*\S{_SUFFIX}|(~|\.\.?)[/\\].*|[a-z]:\\.*", re.IGNORECASE)
#: A lone string that is probably meant as one: `data/docs`, `/my data/docs`, `my docs.jsnol`.
_PATH_LIKE = re.compile(r"\S*[/\\]\S*|/\w.*/.*|\S+\.\w{1,8}|.*[^\s.]\.[a-z]\w{1,7}")
#: Files that describe a data set and are no part of it.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_LONGEST_PATH = 1024  # characters
_ITEMS_CHECKED = 1000  # of a list, to tell whether it is a list of files
_AS_TEXT = 'If it is meant as text, pass [{"text": ...}].'


def _could_be_path(item: object) -> bool:
    return isinstance(item, str) and 0 < len(item) <= _LONGEST_PATH and "\n" not in item and "\0" not in item


def _exists(name: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (Path's own raise on odd names.)


def _matches(pattern: str) -> list[Path]:
    """A glob's matches. Its leading folders that exist are taken as typed, even one named `run [1]`."""
    if not (re.search(r"[*?[]", pattern) and re.search(r"[/\\]|\.[\w*]+$|^\S+\*$", pattern)):
        return []
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111
    root = next((parent for parent in path.parents if _exists(parent)), Path())
    return [root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207


def _is_file_name(item: object) -> bool:
    """Whether an item of a list names a file. A bare word does not, even if a folder has that name."""
    if isinstance(item, str) and _could_be_path(item):
        return bool(_FILE_NAME.fullmatch(item) or (re.search(r"\w[/\\.]\w", item) and _exists(item)))
    return isinstance(item, os.PathLike)


def _natural_order(path: str | os.PathLike[str]) -> list[Any]:
    """Sorts `part-2` before `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _names_in(items: Collection[Any]) -> list[Any] | None:
    """The items, if they are the names of files."""
    start = list(islice(items, _ITEMS_CHECKED))
    named = [item for item in start if _is_file_name(item)]
    if start and (len(named) == len(start) or all(_could_be_path(item) and _exists(item) for item in start)):
        return list(items) if isinstance(items, list | tuple) else sorted(items, key=_natural_order)
    if real := [item for item in named if isinstance(item, os.PathLike) or _exists(item)]:
        other = next(item for item in start if not _is_file_name(item))
        if 2 * len(real) >= len(start) or isinstance(real[0], os.PathLike):
            raise NormscopeError(
                f"The list mixes files, such as {str(real[0])!r}, with {other!r:.60}, which is no file. "
                f"Give only files or only text. {_AS_TEXT}"
            )
        warnings.warn(f"{real[0]!r} is a file's name, but is read as text like the rest of its list.", stacklevel=2)
    return None


def names_or_rows(source: Any, *, text_allowed: bool) -> tuple[list[Any] | None, Any]:
    """The file names that `source` consists of, or else None and the rows. An iterator loses none of its items."""
    if isinstance(source, str) and text_allowed:
        looks_like = _FILE_NAME.fullmatch, _PATH_LIKE.fullmatch, _exists, _matches
        return ([source], None) if _could_be_path(source) and any(f(source) for f in looks_like) else (None, [source])
    if isinstance(source, str | os.PathLike):
        return [source], None
    if isinstance(source, Iterator):
        start = list(islice(source, 1))
        source = chain(start, source)
        if not (start and _is_file_name(start[0]) and _exists(start[0])):
            return None, source
        source = dict.fromkeys(source).keys()  # In no order that the user chose, as from Path.glob.
    elif getattr(source, "ndim", None) == 1:  # An array or a Series.
        source = source.tolist()
    is_plain = isinstance(source, Collection) and not isinstance(source, Mapping) and not hasattr(source, "shape")
    return _names_in(source) if is_plain else None, source


def _readable(name: str, found: Iterable[Path], formats: Collection[str]) -> list[Path]:
    """The data among the files of a folder or a glob. A warning names the files that are not in one of `formats`."""
    once = {path.parent.resolve() / path.name: path for path in sorted(found, reverse=True) if path.is_file()}
    files = sorted(once.values(), key=_natural_order)  # Links can give a folder several names.
    files = [path for path in files if not (path.name.startswith((".", "~$")) or _ABOUT_THE_DATA.fullmatch(path.name))]
    readable = [path for path in files if format_of(path) in formats and path.stat().st_size]
    if not readable:
        raise NormscopeError(f"{name} holds no file that can be read. The kinds are: {', '.join(formats)}.")
    if others := [path.name for path in files if format_of(path) not in formats]:
        warnings.warn(f"{name}: files of other kinds are left out: {len(others)}, such as {others[0]}.", stacklevel=2)
    return readable


def _inside(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        above = {
            path.resolve() for path in (Path(parent), *Path(parent).absolute().parents)
        }  # A link to one is a loop.
        folders[:] = [x for x in folders if not x.startswith((".", "__")) and Path(parent, x).resolve() not in above]
        yield from (Path(parent, name) for name in files)


def files_of(names: Iterable[str | os.PathLike[str]], formats: Collection[str], *, text_allowed: bool) -> list[Path]:
    """Each named file, and the files of each folder and glob in the order of their names."""
    files = []
    for name in names:
        path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for an unknown user.)
        if not (str(name) and _exists(name)):
            if not (matches := _matches(str(name))):
                hint = f" {_AS_TEXT}" * (text_allowed and isinstance(name, str))
                raise NormscopeError(f"There is no file {str(name)[:200] or repr('')}.{hint}")
            inside = (file for match in matches for file in (_inside(match) if match.is_dir() else [match]))
            files += _readable(str(name), set(inside), formats)
        elif path.is_dir():
            files += _readable(f"The folder {path}", _inside(path), formats)
        elif format_of(path) in formats:
            files.append(path)
        else:
            raise NormscopeError(
                f"{path}: cannot read this kind of file. Use one of: {', '.join(formats)}, or any of them with .gz."
            )
    return files
