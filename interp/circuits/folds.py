"""Which pairs are not independent: they share a fold, and one is not held out from a circuit that another chose.

A pair goes with one that has the same clean prompt, with its mirror (whose clean prompt is its corrupt one), and with
the rest of its `group`. Each is known by a digest of its text, which no tokenizer, BOS or metric changes.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from scipy.cluster.hierarchy import DisjointSet

if TYPE_CHECKING:  # A circuit opens without torch.
    from interp.data.batches import Unit

FOLDS = 16


def group_digest(group: str) -> str:
    return "group-" + hashlib.sha256(group.encode(errors="replace")).hexdigest()[:16]


def digests_of(unit: "Unit") -> set[str]:
    """The unit is not held out from a choice that was made on any of these."""
    group = None if unit.group is None else group_digest(unit.group)
    return {digest for digest in (*unit.known_as, unit.identity.corrupt, group) if digest}


def deal_folds(units: "Sequence[Unit]") -> dict[int, int]:
    """Each unit's fold, by its number. The order of the input does not matter."""
    joined, clean = DisjointSet(unit.digest for unit in units), {unit.identity.text for unit in units}
    for unit in units:
        mirror = unit.identity.corrupt if unit.identity.corrupt in clean else None
        group = None if unit.group is None else group_digest(unit.group)
        for digest in filter(None, (unit.identity.text, mirror, group)):
            joined.add(digest)
            joined.merge(unit.digest, digest)
    places: dict[str, int] = {}
    for digest in sorted(unit.digest for unit in units):
        places.setdefault(joined[digest], len(places))
    return {unit.number: places[joined[unit.digest]] % FOLDS for unit in units}
