"""`at=`: which tokens of each input an analysis reads or changes."""

import re
from numbers import Integral
from typing import TYPE_CHECKING, Any

from interp.errors import NormscopeError
from interp.validation import as_list

if TYPE_CHECKING:
    from interp.data.batches import Unit

#: Roles and positions, or None for every position. The BOS counts, and −1 is the prompt's last token.
Places = list[int | str] | None


def parse_places(given: Any) -> Places:
    """From a role, a position, several of them, or None."""
    if given is None:
        return None
    entries = as_list(given.tolist() if hasattr(given, "tolist") else given)
    for entry in entries or [given]:
        is_position = isinstance(entry, Integral) and not isinstance(entry, bool)
        if not (is_position or (isinstance(entry, str) and entry)):
            raise NormscopeError(
                f"{entry!r:.80} is not a position. Give a number such as 2 or -1, a role such as 'END', a list of "
                "them, or None for every position."
            )
    return list(dict.fromkeys(entry if isinstance(entry, str) else int(entry) for entry in entries))


def typed_places(words: list[Any]) -> Places:
    """From a command line, where everything is text and `all` is every position."""
    return None if words == ["all"] else [int(x) if re.fullmatch(r"-?[0-9]+", str(x)) else x for x in words]


def positions_at(unit: "Unit", places: Places, option: str = "at") -> list[int]:
    """An input's positions, ascending and each once. `option` names the argument in an error."""
    length = len(unit.tokens)
    if places is None:
        return list(range(length))
    roles = {role: position for position, role in getattr(unit, "roles", {}).items()}
    for place in places:
        if isinstance(place, str) and place not in roles:
            have = f"Its roles are {', '.join(roles)}." if roles else "It has no roles, so give a position, such as -1."
            raise NormscopeError(f"{option}={place!r:.80} is not a role of input {unit.number}. {have}")
        if isinstance(place, int) and not -length <= place < length:
            raise NormscopeError(f"{option}={place} is outside input {unit.number}, which has {length} tokens.")
    return sorted({roles[place] if isinstance(place, str) else place % length for place in places})
