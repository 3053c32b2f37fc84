"""The errors that a user can mend. The command prints them without a traceback."""

from collections.abc import Collection


class NormscopeError(ValueError):
    """Input that normscope refuses. The message names the cause, and the fix where there is one.

    Example:
        >>> interp.ioi(0)
        Traceback (most recent call last):
        interp.errors.NormscopeError: n must be a whole number of at least 1, not 0.
    """


class UnsupportedError(NormscopeError):
    """A method that has no meaning for a model. A report skips it and gives the reason."""


def check_choice(name: str, value: object, valid: Collection[object]) -> None:
    """For choices that are known only at run time. `interp.validation` checks those that an annotation can list."""
    if not any(value == choice for choice in valid):
        raise NormscopeError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(repr, valid))}.")
