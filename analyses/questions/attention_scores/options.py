"""The options of `attention_scores`, and the tokens of an input that they name."""

from typing import NamedTuple

from interp.components import Head
from interp.data.batches import Unit
from interp.data.positions import Places, positions_at
from interp.errors import NormscopeError
from interp.runner import Options


class Compared(NamedTuple):
    """One input's positions."""

    queries: list[int]
    keys: list[int]
    against: list[int]


class AttentionScoreOptions(Options):
    heads: list[Head] | None
    query: Places
    key: Places
    against: Places
    top: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads == []:
            raise NormscopeError("heads is empty. Give at least one, or None for all.")

    def compared_in(self, unit: Unit) -> Compared:
        queries = positions_at(unit, self.query, "query")
        against = [] if self.against is None else positions_at(unit, self.against, "against")
        keys = [key for key in positions_at(unit, self.key, "key") if key not in against]
        if not keys:
            raise NormscopeError(f"key and against are the same token in input {unit.number}, so nothing differs.")
        if (needed := max([keys[0], *against])) > queries[-1]:
            raise NormscopeError(
                f"In input {unit.number} the key at position {needed} comes after the query at {queries[-1]}, which "
                "cannot see it. Did you swap query and key?"
            )
        return Compared(queries, [key for key in keys if key <= queries[-1]], against)
