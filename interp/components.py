"""The names of heads. Every argument takes each spelling that a result prints."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from interp.errors import NormscopeError, UnsupportedError

Head = tuple[int, int]  # A layer, and a head in it.
_HEAD = re.compile(r"L([0-9]{1,6})H([0-9]{1,6})|a([0-9]{1,6})\.h([0-9]{1,6})|([0-9]{1,6})\.([0-9]{1,6})", re.IGNORECASE)


def head_name(layer: int, head: int) -> str:
    return f"a{layer}.h{head}"


def _numbers(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [int(x) for x in match.groups() if x] if (match := _HEAD.fullmatch(given.strip())) else []
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, tuple | list) else []


def parse_head(given: Any) -> Head:
    """From "a9.h6", "L9H6", "9.6" or (9, 6). The number 9.6 is refused, since 9.1 and 9.10 are one number."""
    numbers = _numbers(given)
    if len(numbers) != 2 or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in numbers
    ):
        raise NormscopeError(f"{given!r:.80} is not a head. Write one as 'a9.h6', 'L9H6', '9.6' or (layer, head).")
    return int(numbers[0]), int(numbers[1])


def parse_heads(given: Any) -> list[Head]:
    """From one head or several."""
    one = isinstance(given, str) or not isinstance(given, Iterable)
    one |= isinstance(given, tuple) and len(given) == 2 and all(isinstance(n, Integral) for n in given)
    return [parse_head(entry) for entry in ([given] if one else given)]


def require_heads(heads: Iterable[Head], layers: int, count: int, owner: str = "the model") -> None:
    for layer, head in heads:
        if layer >= layers or head >= count:
            raise UnsupportedError(
                f"There is no head {head_name(layer, head)}: {owner} has {layers} layers of {count} heads, "
                "counted from 0."
            )
