"""How much room text takes, and how to break it. plotly measures text only in a browser, and never wraps it."""

import re
import unicodedata
from collections.abc import Iterable

from interp.results.figures.sizes import FONT
from interp.results.figures.style import literal
from interp.results.text.prose import visible

LEADING = 1.3  # plotly's line height, in ems.
#: Helvetica's widths in ems, rounded up by class. Other lower-case letters and digits take 0.56.
_EMS = {
    **dict.fromkeys("ABCDEFGHKLNOPQRSTUVXYZ&w", 0.74),
    **dict.fromkeys("iIjlft.,:;'|!/[] ", 0.29),
    **dict.fromkeys('r()-*"', 0.36),
    **dict.fromkeys("cksvxyzJ", 0.5),
    **dict.fromkeys("mM%", 0.89),
    **dict.fromkeys("W@…←→", 1.0),
}


def _ems(character: str) -> float:
    if character.isascii() or character in _EMS:
        return _EMS.get(character, 0.56)
    return 1.25 if unicodedata.east_asian_width(character) in "WF" else 0.65


def width(text: object, size: float = FONT) -> float:
    return size * sum(map(_ems, visible(text)))


def _start(text: str, room: float, size: float) -> str:
    """The longest start of the text that fits the room, and one character at least."""
    used = 0.0
    for index, character in enumerate(text):
        used += size * _ems(character)
        if used > room and index:
            return text[:index]
    return text


def wrap(text: object, room: float, size: float = FONT) -> list[str]:
    """Break at spaces, or inside a name that is too long for a line, after its punctuation if it has any."""
    lines = [""]
    for word in re.findall(r" *[^ ]+| +", visible(text)):
        fits = width(word.strip(), size) <= room
        for piece in [word] if fits else re.findall(r"[^-/_@:]+[-/_@:]*|[-/_@:]+", word):
            if lines[-1] and width(lines[-1] + piece, size) > room:
                lines.append("")
                piece = piece.lstrip()
            while (start := _start(piece, room, size)) != piece:
                lines[-1:], piece = [start, ""], piece[len(start) :]
            lines[-1] += piece
    return lines


def markup(lines: Iterable[str]) -> str:
    return "<br>".join(map(literal, lines))


def height(lines: int, size: float = FONT) -> float:
    return lines * size * LEADING


def cut(text: object, room: float, size: float = FONT) -> str:
    text = visible(text)
    return text if width(text, size) <= room else _start(text, room - size, size) + "…"


def abridged(names: Iterable[str], room: float, size: float = FONT) -> dict[str, str]:
    """Each name within two lines, or as many more as keep the names distinct.

    Hub names and paths differ at the end, so it is the start that is cut.
    """

    def end(name: str, lines: int) -> str:
        first = max(0, len(name) - int(lines * room / (0.29 * size)) - 1)  # No more could fit.
        shorter = ("…" * bool(start) + name[start:] for start in range(first, len(name)))
        return next((text for text in shorter if len(wrap(text, room, size)) <= lines), name)

    distinct = list(dict.fromkeys(names))
    for lines in range(2, 8):
        if len(set((short := {name: end(name, lines) for name in distinct}).values())) == len(distinct):
            return short
    return {name: name for name in distinct}
