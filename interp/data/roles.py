"""Names for positions of a prompt, such as S2 or END, by which prompts of different lengths are aligned."""

import json
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from interp.data.encoder import Encoder
from interp.errors import NormscopeError

#: A token's position, text that occurs once in the clean prompt, or [text, which occurrence].
Place = int | str | list[Any]

_FORMS = 'a position such as 11 or -1, text such as " Mary", or text and its occurrence such as [" John", 1]'


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _place(where: str, role: str, value: Any) -> Place:
    if _is_integer(value) or (isinstance(value, float) and value.is_integer()):  # Tables make floats of integers.
        return int(value)
    if isinstance(value, str) and value:
        return value
    match list(value) if isinstance(value, tuple | np.ndarray) else value:
        case [str(text), occurrence] if text and _is_integer(occurrence):
            return [text, int(occurrence)]
    raise NormscopeError(f"{where}: the role {role!r} must be {_FORMS}, not {value!r}.")


def read_roles(where: str, cell: Any) -> dict[str, Place]:
    """A dict, or the JSON text of one as a CSV file holds it. An empty cell has no roles."""
    if cell is None or (isinstance(cell, float) and np.isnan(cell)) or (isinstance(cell, str) and not cell.strip()):
        return {}
    try:
        roles = json.loads(cell) if isinstance(cell, str) else cell
    except json.JSONDecodeError:
        roles = None
    if not isinstance(roles, Mapping) or not all(isinstance(role, str) and role for role in roles):
        raise NormscopeError(
            f'{where}: roles must be a dict or a JSON object, such as {{"END": -1}}, not {str(cell)[:80]!r}.'
        )
    return {role: _place(where, role, value) for role, value in roles.items() if value is not None}


def _last_token(where: str, place: str | list[Any], prompt: str | None, ids: Sequence[int], encoder: Encoder) -> int:
    if prompt is None:
        raise NormscopeError(f"{where} is {place!r}, but the prompt is token ids. Give a position, such as -1.")
    text, occurrence = (place, None) if isinstance(place, str) else place
    # A whole word, so that " Ann" is not found in " Anna".
    pattern = r"\b" * text[0].isalnum() + re.escape(text) + r"\b" * text[-1].isalnum()
    ends = [found.end() for found in re.finditer(pattern, prompt)]
    if len(ends) > 1 and occurrence is None:
        raise NormscopeError(f"{where} is {text!r}, which occurs {len(ends)} times. Say which, as in [{text!r}, 0].")
    if not -len(ends) <= (occurrence or 0) < len(ends):
        raise NormscopeError(f"{where} is {place!r}, but the clean prompt has {text!r} {len(ends)} times.")
    whole, head = encoder.encode(prompt), encoder.encode(prompt[: ends[occurrence or 0]])
    if not head or whole[: len(head)] != head:
        raise NormscopeError(f"{where} is {text!r}, which ends inside a token: {encoder.pieces(ids)}.")
    return len(ids) - len(whole) + len(head) - 1


def locate(
    where: str, roles: Mapping[str, Place], prompt: str | None, ids: Sequence[int], encoder: Encoder
) -> dict[int, str]:
    """The role at each position that has one. Text of several tokens stands for the last of them.

    `prompt` is None if it was given as token ids. Positions then count in `ids`, as they do for text.
    """
    found: dict[int, str] = {}
    for role, place in roles.items():
        here = f"{where}: the role {role!r}"
        if isinstance(place, int) and not -len(ids) <= place < len(ids):
            raise NormscopeError(f"{here} is at {place}, but the prompt has {len(ids)} tokens: {encoder.pieces(ids)}.")
        position = place % len(ids) if isinstance(place, int) else _last_token(here, place, prompt, ids, encoder)
        if position in found:
            raise NormscopeError(f"{here} and the role {found[position]!r} are both at position {position}.")
        found[position] = role
    return dict(sorted(found.items()))
