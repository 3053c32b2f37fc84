"""Column names as words for a reader."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from interp.components import head_name
from interp.results.contents import ResultContents
from interp.results.views import listed

_SPELLINGS = {
    word.lower(): word for word in ("DLA", "NMAE", "MLP", "MLPs", "KL", "PMI", "FF", "ECE", "SD", "LN", "IOI")
}
_SPELLINGS |= {"n": "n", "k": "k", "id": "ID"}


def readable(column: object) -> str:
    """`by_mlps` becomes "By MLPs". A name that is no lower-case identifier was written for a reader, and stays."""
    name = str(column)
    if not (name.isidentifier() and name.isascii() and name.islower()):
        return name
    first, *rest = name.replace("_", " ").split()
    return " ".join([_SPELLINGS.get(first, first.capitalize()), *(_SPELLINGS.get(word, word) for word in rest)])


def row_names(table: pd.DataFrame, columns: Sequence[str]) -> tuple[str, pd.Series]:
    """What the rows are, such as "Head", and each one's name from these columns, such as "a9.h9"."""
    spellings = {
        ("layer", "head"): ("Head", lambda layer, head: head_name(int(layer), int(head))),
        ("layer", "neuron"): ("Neuron", lambda layer, neuron: f"m{layer:.0f}.n{neuron:.0f}"),
        ("sender", "receiver"): ("Edge", "{} → {}".format),
    }
    parts, rest = {}, list(columns)
    for pair, (subject, spell) in spellings.items():
        if set(pair) <= set(rest) and table[list(pair)].notna().all(axis=None):
            parts[subject] = list(map(spell, table[pair[0]], table[pair[1]]))
            rest = [name for name in rest if name not in pair]
    parts |= {readable(name): list(map(str, table[name])) for name in rest}
    names = [", ".join(words) for words in zip(*parts.values(), strict=True)]
    return ", ".join(parts), pd.Series(names, index=table.index, dtype=object)


def column_titles(result: ResultContents, table: str) -> dict[str, str]:
    """The axis titles, with units, that the result's figures give to the columns of one of its tables.

    A title serves as a header only if every figure agrees on it, and it names no other column.
    """
    found: dict[str, set[str]] = defaultdict(set)
    for view in result._views.values():
        drawn = [view.x, *listed(getattr(view, "y", None)), *listed(getattr(view, "value", None))]
        for column in drawn if view.table == table else ():
            if column in view.labels and column not in view.ticks:
                found[column].add(view.labels[column])
    agreed = {column: titles.pop() for column, titles in found.items() if len(titles) == 1}
    unique = {column: title for column, title in agreed.items() if list(agreed.values()).count(title) == 1}
    return {column: title[:1].upper() + title[1:] if title[:1].isascii() else title for column, title in unique.items()}
