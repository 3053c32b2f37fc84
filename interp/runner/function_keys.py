"""A key for a user's function, such as a metric, that changes when anything that the function reads changes."""

import inspect
import uuid
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from interp.keys import key_of
from interp.progress import say

#: Their functions depend on their arguments alone, and a store's keys already hold their versions.
_LIBRARIES = ("torch", "numpy", "math", "einops", "operator", "_operator", "functools", "itertools")
#: Names by which a function can reach what none of its variables holds.
_UNSEEN = {"open", "load", "loadtxt", "eval", "exec", "globals"}


class _UnknownError(Exception):
    """A function reads something whose contents cannot be listed."""


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _contents(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """A value as JSON. A function comes with its code, its defaults, its closure and the globals that it names."""
    if any(value is outer for outer in within):
        return "itself"
    of = partial(_contents, within=(*within, value))
    owner = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    match value:
        case None | int() | float() | str() | bytes() | range() | slice() | np.generic():
            return repr(value)
        case np.ndarray() | Tensor():
            return [str(value.dtype), repr(value.tolist())]
        case list() | tuple():
            return list(map(of, value))
        case set() | frozenset():
            return sorted(map(of, value), key=repr)
        case dict():
            return of(list(value.items()))
        case partial():
            return of([value.func, value.args, value.keywords])
        case CodeType() if not _names(value) & _UNSEEN:
            return of([value.co_code, value.co_consts, value.co_names])
        case ModuleType() | FunctionType() if owner.partition(".")[0] in _LIBRARIES:
            return [owner, value.__name__]
        case FunctionType():
            read = {name: value.__globals__[name] for name in sorted(_names(value.__code__) & value.__globals__.keys())}
            closure = inspect.getclosurevars(value).nonlocals
            return of([value.__code__, value.__defaults__, value.__kwdefaults__, closure, read])
    if value is ... or (inspect.isbuiltin(value) and owner.partition(".")[0] in _LIBRARIES):
        return getattr(value, "__name__", "...")
    raise _UnknownError("a file or a name" if isinstance(value, CodeType) else f"a {type(value).__name__}")


def function_key(function: Any) -> str:
    """If the function reads an object, a module of the user's or a file, the key equals no other."""
    try:
        return key_of(_contents(function))
    except _UnknownError as error:
        say(f"Your function reads {error} that could change unnoticed, so no earlier work is reused.")
        return uuid.uuid4().hex
