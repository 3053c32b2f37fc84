"""Align two prompts of unequal length on what they share. A token's *partner* is its place in the other prompt.

The words that the prompts share are partners. Between them lie spans that differ, such as two names, and those align
at their last token, where a model gathers a word's meaning. The longer span's first tokens have no partner.
"""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int

WordIds = tuple[int, ...]
NO_PARTNER = -1


def _joins(character: str) -> bool:
    """Whether a character can be a part of a longer word. Chinese has no spaces, so each of its tokens is a word."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"


def words_of(ids: Sequence[int], pieces: Sequence[str]) -> list[WordIds]:
    words: list[WordIds] = []
    for token, (before, piece) in zip(ids, pairwise(["", *pieces]), strict=True):
        if _joins(piece[:1]) and (before == " " or _joins(before[-1:])):
            words[-1] += (token,)
        else:
            words.append((token,))
    return words


def _shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _distances(same: Bool[np.ndarray, "a b"]) -> Int[np.ndarray, "a+1 b+1"]:
    """Levenshtein's distance between every start of one list and every start of the other."""
    steps = np.arange(same.shape[1] + 1)
    rows = [steps]
    for equal in same:
        above = rows[-1]
        reached = np.append(above[0] + 1, np.minimum(above[1:] + 1, above[:-1] + ~equal))
        rows.append(np.minimum.accumulate(reached - steps) + steps)
    return np.stack(rows)


def _shared_words(a: Sequence[WordIds], b: Sequence[WordIds]) -> list[tuple[int, int]] | None:
    """The words that the fewest changes leave in place, or None if equally few changes give one two partners."""
    start, end = _shared_start(a, b), _shared_start(a[::-1], b[::-1])
    if start + end > min(len(a), len(b)):
        return None
    inner_a, inner_b = a[start : len(a) - end], b[start : len(b) - end]
    same = np.array([x == y for x in inner_a for y in inner_b], bool).reshape(len(inner_a), len(inner_b))
    before, after = _distances(same), _distances(same[::-1, ::-1])[::-1, ::-1]
    inner = np.argwhere(same & (before[:-1, :-1] + after[1:, 1:] == before[-1, -1])) + start
    if (np.diff(inner, axis=0) < 1).any():
        return None
    first, last = [(n, n) for n in range(start)], [(len(a) + n, len(b) + n) for n in range(-end, 0)]
    return [*first, *((i, j) for i, j in inner.tolist()), *last]


def _within_span(a: WordIds, b: WordIds) -> list[int]:
    """Tokens with which both spans start are partners too, unless one is a span's last."""
    start = _shared_start(a[:-1], b[:-1])
    from_the_end = [index + len(b) - len(a) for index in range(start, len(a))]
    return [*range(start), *(index if index >= start else NO_PARTNER for index in from_the_end)]


def align(a: Sequence[WordIds], b: Sequence[WordIds]) -> Int[np.ndarray, " position"] | None:
    """For each token of `a`, its partner's position in `b` or NO_PARTNER. None if they align in several ways."""
    if (shared := _shared_words(a, b)) is None:
        return None
    edges = [(0, 0), *(edge for i, j in shared for edge in ((i, j), (i + 1, j + 1))), (len(a), len(b))]
    partners, offset = list[int](), 0
    for (i, j), (next_i, next_j) in pairwise(edges):
        ours, theirs = sum(a[i:next_i], ()), sum(b[j:next_j], ())
        partners += [index if index == NO_PARTNER else offset + index for index in _within_span(ours, theirs)]
        offset += len(theirs)
    return np.array(partners)
