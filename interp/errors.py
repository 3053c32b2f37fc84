"""The errors that a user can mend. The command prints them without a traceback."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class NormscopeError(ValueError):
    """Input that normscope refuses. The message names the cause, and the fix where there is one."""


class UnsupportedError(NormscopeError):
    """A method that has no meaning for a model. A report skips it and gives the reason."""


def check_choice(name: str, value: object, valid: Collection[object]) -> None:
    if not any(value == choice for choice in valid):
        raise NormscopeError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(repr, valid))}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise NormscopeError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise NormscopeError(f"{name} must be a positive number, not {value!r}.")
