"""The page that `normscope reproduce` writes for each paper, as Markdown and as terminal text."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analyses.reproduce.claims import AbsentError, Claim, Column, Measured, Paper
from analyses.reproduce.experiments import slug
from analyses.reproduce.run import SectionResults
from interp.results.marks import MARKS
from interp.results.notes import checkpoint_notes
from interp.results.result import Result, compare
from interp.results.text.prose import visible
from interp.results.text.tables import Cell, Number, markdown, markdown_cell, rounded

_LEGEND = "Brackets hold 95% intervals, and a dash marks a figure that has no meaning for a checkpoint."
_MARKS = (
    f"{MARKS['algebra'][0]} marks a figure that holds by algebra in an LN-free model or under frozen norms, and "
    f"{MARKS['built in'][0]} one that a twin's recipe decides, wholly or in part."
)
_WIDTH = 110


def _read(claim: Claim, found: Column) -> Any:
    try:
        return claim.read(found)
    except AbsentError:
        return None


def _cell(claim: Claim, value: Any, signed: bool = False) -> Cell:
    percent = "(%)" in claim.what
    if isinstance(value, Measured):
        return rounded(*value.draws.table().iloc[0][["value", "low", "high"]], signed=signed, percent=percent)
    if isinstance(value, float):
        return rounded(value, math.nan, math.nan, percent=percent) if not math.isnan(value) else None
    return value


def _difference(claim: Claim, value: Any, base: Any) -> Cell:
    if isinstance(value, Measured) and isinstance(base, Measured) and value.basis == base.basis:
        return _cell(claim, value - base, signed=True) if value.draws.n == base.draws.n else None
    return None


@dataclass(frozen=True)
class _Row:
    claim: Claim
    title: str
    values: list[Cell]
    differences: list[Cell]  # From the first column, whose own is None.


def _rows(outcome: SectionResults) -> Iterator[_Row]:
    """Differences are given between checkpoints of one shape, where they say what a change to the model did."""
    checkpoints = [found.checkpoint for found in outcome.columns]
    shapes, has_twin = [one and one.shape for one in checkpoints], any(one and one.twin for one in checkpoints)
    for claim in outcome.section.claims:
        values = [_read(claim, found) for found in outcome.columns]
        differences = [
            _difference(claim, value, values[0]) if index and shapes[index] == shapes[0] else None
            for index, value in enumerate(values)
        ]
        marks = {value.mark for value in values if isinstance(value, Measured)} & MARKS.keys()
        marks = marks or {"built in"} if claim.built_in and has_twin else marks
        title = " ".join([claim.what, *(MARKS[kind][0] for kind in sorted(marks))])
        yield _Row(claim, title, [_cell(claim, value) for value in values], differences)


def _protocol(outcome: SectionResults) -> str:
    """What was really read, which is less than the size asks for if the text is short."""
    sizes = []
    for part in outcome.section.figures:
        records = [(found, found.results[part]) for found in outcome.columns if part in found.results]
        if records and records[0][0].checkpoint:
            record = records[0][1].provenance[records[0][0].label]
            noun = "pairs" if "pairs" in record else "documents"
            sizes.append((part, f"{record['inputs']:,} {noun}, {record['tokens']:,} tokens"))
        elif records:
            sizes.append((part, f"{next(iter(records[0][1].provenance.values()))['inputs']} seeds"))
    groups = {size: ", ".join(part for part, other in sizes if other == size) for _, size in sizes}
    return f"Theirs: {outcome.section.theirs} Ours: {'; '.join(f'{size} ({of})' for size, of in groups.items())}."


def _notices(outcomes: Sequence[SectionResults]) -> list[str]:
    """Which columns are twins, and any overflow: a mean that is not finite is never left unexplained."""
    columns = [found for outcome in outcomes for found in outcome.columns]
    twins = {f.label: {"twin": f.checkpoint.twin, "notes": []} for f in columns if f.checkpoint and f.checkpoint.twin}
    lost = [
        f"{found.label}, {part}: {note}"
        for found in columns
        for part, result in found.results.items()
        for note in result.notes
        if "overflow" in note or "diverged" in note
    ]
    return [*checkpoint_notes(twins), *lost, _MARKS, _LEGEND]


def _not_run(paper: Paper, outcomes: Sequence[SectionResults]) -> list[str]:
    skipped = {what: why for outcome in outcomes for what, why in outcome.skipped.items()}
    return [f"{what}: {why}" for what, why in {**skipped, **paper.not_run}.items()]


def as_markdown(paper: Paper, outcomes: Sequence[SectionResults], source: str) -> str:
    blocks = [f"# {paper.citation}", *map(markdown_cell, [source, *_notices(outcomes)])]
    for outcome in (outcome for outcome in outcomes if outcome.columns):
        rows, labels = list(_rows(outcome)), [found.label for found in outcome.columns]
        table: list[Sequence[Cell]] = [["Claim", "Published", *labels, "Note"]]
        table += [[row.title, row.claim.published, *row.values, row.claim.note] for row in rows]
        blocks += [f"## {outcome.section.title}", markdown_cell(_protocol(outcome)), "\n".join(markdown(table, []))]
        if paired := [index for index in range(len(labels)) if any(row.differences[index] for row in rows)]:
            table = [["Paired difference", *(f"{labels[index]} − {labels[0]}" for index in paired)]]
            table += [[row.title, *(row.differences[i] for i in paired)] for row in rows if any(row.differences)]
            blocks.append("\n".join(markdown(table, [])))
    blocks += ["## Not run", "\n".join(f"- {markdown_cell(line)}" for line in _not_run(paper, outcomes))]
    return "\n\n".join(blocks) + "\n"


def _plain(cell: Cell) -> str:
    if isinstance(cell, Number):
        return cell.value + (f" [{', '.join(cell.bounds)}]" if cell.bounds else "")
    return "–" if cell is None else visible(cell)


def _wrapped(text: str, first: str = "") -> str:
    return textwrap.fill(visible(text), _WIDTH, initial_indent=first, subsequent_indent=" " * len(first))


def as_plain_text(paper: Paper, outcomes: Sequence[SectionResults], source: str) -> str:
    """A few lines for each claim, since a table of them would be wider than a terminal."""
    lines = [paper.citation, "=" * len(paper.citation), *(_wrapped(n, "* ") for n in [source, *_notices(outcomes)])]
    for outcome in (outcome for outcome in outcomes if outcome.columns):
        title, labels = outcome.section.title, [visible(found.label) for found in outcome.columns]
        lines += ["", title, "-" * len(title), _wrapped(_protocol(outcome)), ""]
        width = max(map(len, ["published", *labels]))
        for row in _rows(outcome):
            ours = [
                _plain(value) + (f"   minus {labels[0]}: {_plain(difference)}" if difference else "")
                for value, difference in zip(row.values, row.differences, strict=True)
            ]
            entries = [("published", row.claim.published), *zip(labels, ours, strict=True), ("note", row.claim.note)]
            lines += [row.title, *(_wrapped(text, f"  {name:{width}}  ") for name, text in entries if text)]
    return "\n".join([*lines, "", "Not run", "-------", *(_wrapped(n, "* ") for n in _not_run(paper, outcomes)), ""])


def compared_parts(outcomes: Sequence[SectionResults]) -> Iterator[tuple[Path, Result, list[str]]]:
    """Each part with its checkpoints side by side: its folder's name, the result, and the views to draw.

    Options can follow a model's depth. Checkpoints whose options differ from the first's get a folder of their own.
    """
    for outcome in outcomes:
        for part, views in outcome.section.figures.items():
            groups: dict[str, list[Column]] = {}
            for found in (found for found in outcome.columns if part in found.results):
                groups.setdefault(json.dumps(found.results[part].options, sort_keys=True), []).append(found)
            for index, group in enumerate(groups.values()):
                results = [found.results[part] for found in group]
                result = compare(*results) if len(results) > 1 else results[0]
                name = f"{part}-{index + 1}-{slug(group[0].label)}" if index else part
                yield Path(name), result, [view for view in views if view in result.views]
