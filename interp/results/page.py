"""Results as one HTML page that opens offline. `text/report_text.py` writes its sentences."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.files import staged
from interp.results import explorer
from interp.results.downloads import detailed_tables, links
from interp.results.figures.plotting import colour_order, drawn
from interp.results.figures.sizes import PHONE, SCREEN
from interp.results.notes import gaps_on_input, twin_notes
from interp.results.result import Result
from interp.results.text import prose, report_text, tables
from interp.results.text.folding import MOST_SHOWN, FoldedNotes, folded_notes
from interp.results.text.html import TEMPLATES

_UNFOLDED = 2  # Figures of a section that show without a click. These are also laid out for a phone.


def _figures(result: Result, checkpoints: Sequence[str]) -> list[dict[str, Any]]:
    figures = []
    for place, name in enumerate(result.views):
        sizes = [SCREEN, PHONE] if place < _UNFOLDED else [SCREEN]
        views, plots = zip(*(drawn(result, name, size, order=checkpoints) for size in sizes), strict=True)
        layouts = [json.loads(plot.to_json()) for plot in plots]
        figures.append({"file": f"{result.analysis}-{name}", "view": name, "title": views[0].title, "layouts": layouts})
    return figures


def _section(result: Result, said: Collection[str], checkpoints: Sequence[str]) -> dict[str, Any]:
    table = prose.comparison_table([result])
    return {
        "presentation": result._presentation,
        "prompt": report_text.example_prompt(result),
        "leading": prose.leading_tables(result),
        "table": table,
        "downloads": links(result.analysis, lambda kind: tables.render_comparison(table, kind, [result])),
        "findings": prose.findings(result) if table.paired else prose.agreement(result),
        "notes": folded_notes([result], about_twins=False, said=said),
        "explorer": Markup(explorer.frame(result) if explorer.serves(result) else ""),
        "figures": _figures(result, checkpoints),
        "tables": detailed_tables(result),
        "origin": report_text.origin(result),
        "call": report_text.call(result),
    }


def _opening_notes(leading: Sequence[Result], described: Collection[str]) -> tuple[FoldedNotes, list[str]]:
    """The notes that hold for all the leading results, as they are shown and as the results have them."""
    common = [note for note in leading[0].notes if all(note in result.notes for result in leading)]
    rest = [note for note in leading[0].notes if note not in common]
    notes = folded_notes(leading[:1], about_twins=False, said=[*rest, *described])
    gaps = [note for note in gaps_on_input(leading[0].provenance) if note in common]
    ordered = [*gaps, *(note for note in [*notes.shown, *notes.folded] if note not in gaps)]
    return FoldedNotes(ordered[:MOST_SHOWN], ordered[MOST_SHOWN:]), common


def _checkpoints(entries: Mapping[str, dict[str, Any]]) -> pd.DataFrame:
    """A row for each checkpoint: what it is, and how it ran."""
    rows = [
        {
            "Checkpoint": label,
            "Family": entry["family"],
            "Norms": report_text.norms_in_words(entry),
            "Revision": (entry.get("revision") or "")[:12],
            "Weights": entry["weights_hash"][:12],
            "Ran in": f"{entry['dtype']}, {entry['device']}",
        }
        for label, entry in entries.items()
    ]
    return pd.DataFrame(rows)


def write_page(
    path: Path,
    leading: Sequence[Result],
    source: str,
    skipped: Mapping[str, str],
    further: Sequence[Result] = (),
    pending: Sequence[str] = (),
) -> None:
    """Write the page. The `leading` results all read `source`, and the `further` ones may have inputs of their own.

    `skipped` gives, for an analysis's title, why it ran on no checkpoint. `pending` says what is still to come.
    """
    results = [*leading, *further]
    entries = {label: entry for result in results for label, entry in result.provenance.items()}
    notes, common = _opening_notes(leading, twin_notes(entries))
    opening, checkpoints = prose.comparison_table(results, headline=True, overall=True), _checkpoints(entries)
    # For each line of the opening table, the analysis that it comes from.
    owners = [x._presentation for x in results for _ in prose.comparison_table([x], headline=True, overall=True).lines]
    order = colour_order(results)
    html = TEMPLATES.get_template("report.html").render(
        labels=list(leading[0].provenance),
        source=source,
        findings=report_text.opening(results) if results[1:] else [],
        table=opening,
        owners=owners,
        downloads=links("summary", lambda kind: tables.render_comparison(opening, kind, leading[:1])),
        described={label: report_text.described(label, entry) for label, entry in entries.items()},
        notes=notes,
        pending=pending,
        terms=report_text.terms(results),
        sections=[_section(result, [*common, *twin_notes(entries)], order) for result in results],
        unfolded=_UNFOLDED,
        skipped=skipped,
        checkpoints=checkpoints,
        checkpoint_downloads=links("checkpoints", lambda kind: tables.render_frame(checkpoints, kind)),
        versions=next(iter(leading[0].provenance.values()))["versions"],
        plotly=Markup(get_plotlyjs()),
    )
    with staged(path) as scratch:
        scratch.write_text(html, encoding="utf-8")
