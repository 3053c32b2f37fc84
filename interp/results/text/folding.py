"""Which of a result's notes are shown, and which are folded away. `Result.notes` has them all."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from interp.results.contents import ResultContents
from interp.results.notes import gaps_on_input, twin_in_brief, twin_notes, twins_of

MOST_SHOWN = 3
#: Notes that most results have. They give way to warnings, as do the reasons for marks, which have a key of their own.
_ROUTINE = re.compile(r"were cut at|model-written sample|^[≡†]")


class FoldedNotes(NamedTuple):
    shown: list[str]
    folded: list[str]


def _in_words(note: str, result: ResultContents) -> str:
    """A metric's code name becomes its label. A name that is also a plain word, such as "loss", needs backticks."""
    labels = result._metric_labels

    def label(found: re.Match[str]) -> str:
        name = found[0].strip("`")
        return f"“{labels[name]}”" if name in labels else found[0]

    return re.sub(r"`\w+`|(?<![\w'\"=])[a-z]+_[\w-]+(?![\w'\"=])", label, note)


def folded_notes(
    results: Sequence[ResultContents], *, about_twins: bool = True, said: Collection[str] = ()
) -> FoldedNotes:
    """The notes of results that stand together, but for those that are `said` elsewhere.

    All that concerns the twins is shown as one short note. A page that describes them leaves out `about_twins`.
    """
    long = [note for x in results for note in (*twin_notes(x.provenance), *gaps_on_input(x.provenance))]

    def rank(note: str) -> tuple[bool, bool]:
        """Among several results, what holds for all comes before what needs its own section to be understood."""
        return any(note not in x.notes for x in results), bool(_ROUTINE.search(note))

    owners = {note: x for x in results for note in x.notes if note not in [*long, *said]}
    notes = [_in_words(note, owners[note]) for note in sorted(owners, key=rank)]
    if about_twins and (twins := twins_of(results[0].provenance)):
        gaps = gaps_on_input(results[0].provenance)
        notes.insert(0, " ".join([*(f"{label} is {twin_in_brief(twin)}" for label, twin in twins.items()), *gaps]))
        said = [*said, *gaps]
    notes = list(dict.fromkeys(notes))
    rest = [note for note in dict.fromkeys(long) if note not in said]
    return FoldedNotes(notes[:MOST_SHOWN], notes[MOST_SHOWN:] + rest)
