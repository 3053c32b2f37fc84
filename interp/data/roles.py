"""Names for positions of a prompt, such as S2 or END, by which prompts of different lengths are aligned."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from interp.data import cells
from interp.data.encoder import Encoder
from interp.errors import NormscopeError

#: A token's position, text that occurs once in the clean prompt, or [text, which occurrence].
RolePlace = int | str | list[Any]

_FORMS = 'a position such as 11 or -1, text such as " Mary", or text and its occurrence such as [" John", 1]'


def _place(where: str, role: str, value: Any) -> RolePlace:
    match cells.plain(value):
        case str(text) if text:
            return text
        case [str(text), occurrence] if text and cells.is_whole(occurrence):
            return [text, int(occurrence)]
        case position if cells.is_whole(position):
            return int(position)
    raise NormscopeError(f"{where}: the role {role!r} must be {_FORMS}, not {value!r}.")


def read_roles(where: str, cell: Any) -> dict[str, RolePlace]:
    """A dict, or the text of one as a CSV file holds it. A blank cell has no roles."""
    roles = cells.spelled(cell) if str(cell).strip() else {}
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


def role_positions(
    where: str, roles: Mapping[str, RolePlace], prompt: str | None, ids: Sequence[int], encoder: Encoder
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
