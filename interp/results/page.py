"""Results as one HTML page that opens offline. `text/report_text.py` writes its sentences."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.files import staged
from interp.results import explorer
from interp.results.contents import ResultContents
from interp.results.figures.drawing import draw
from interp.results.figures.plotting import chosen_view, colour_order
from interp.results.figures.sizes import PHONE, SCREEN
from interp.results.result import Result
from interp.results.text import prose, report_text, tables
from interp.results.text.html import TEMPLATES
from interp.results.text.selection import Selection

_UNFOLDED = 2  # Figures of a section that show without a click. These are also laid out for a phone.
_MOST_ROWS = 1000  # Of a table that the page holds for download.


def _downloads(name: str, content: Callable[[str], bytes]) -> list[dict[str, str]]:
    """Links that hold a table as CSV and as LaTeX."""
    return [
        {"label": label, "file": name + kind, "url": f"data:{mime};base64,{base64.b64encode(content(kind)).decode()}"}
        for label, kind, mime in (("CSV", ".csv", "text/csv"), ("LaTeX", ".tex", "application/x-tex"))
    ]


def _detailed_tables(result: ResultContents) -> dict[str, list[dict[str, str]]]:
    """Each table's downloads. A long table has none, and nor has one with the input's text, since pages get shared."""

    def links(name: str) -> list[dict[str, str]]:
        return _downloads(f"{result.analysis}-{name}", lambda kind: tables.render(result, name, kind))

    shareable = {name: table for name, table in result.tables.items() if "text" not in table and len(table)}
    return {name: links(name) if len(table) <= _MOST_ROWS else [] for name, table in shareable.items()}


def _figures(result: Result, checkpoints: Sequence[str]) -> list[dict[str, Any]]:
    figures = []
    for place, name in enumerate(result.views):
        sizes, drawn = [SCREEN, PHONE] if place < _UNFOLDED else [SCREEN], chosen_view(result, name, None)
        layouts = [json.loads(draw(*drawn, size, colour_order=checkpoints).to_json()) for size in sizes]
        figures.append({"file": f"{result.analysis}-{name}", "view": name, "title": drawn[0].title, "layouts": layouts})
    return figures


def _section(result: Result, common_notes: Sequence[str], checkpoints: Sequence[str]) -> dict[str, Any]:
    table = prose.comparison_table([result])
    return {
        "presentation": result._presentation,
        "table": table,
        "downloads": _downloads(result.analysis, lambda kind: tables.render_comparison(table, kind, result.notes)),
        "findings": prose.findings(result),
        "notes": [note for note in result.notes if note not in common_notes],
        "explorer": Markup(explorer.frame(result) if explorer.serves(result) else ""),
        "figures": _figures(result, checkpoints),
        "tables": _detailed_tables(result),
        "origin": report_text.origin(result),
        "call": report_text.call(result),
    }


def _checkpoints(results: Sequence[ResultContents]) -> pd.DataFrame:
    """A row for each checkpoint: what it is, and how it ran."""
    entries = {label: entry for result in results for label, entry in result.provenance.items()}
    rows = [
        {
            "Checkpoint": label,
            "Family": entry["family"],
            "Norms": entry["norm_state"],
            "Revision": (entry.get("revision") or "")[:12],
            "Weights": entry["weights_hash"][:12],
            "Ran in": f"{entry['dtype']}, {entry['device']}",
        }
        for label, entry in entries.items()
    ]
    return pd.DataFrame(rows)


def write_page(
    path: Path, leading: Sequence[Result], source: str, skipped: Mapping[str, str], further: Sequence[Result] = ()
) -> None:
    """Write the page. The `leading` results all read `source`, and the `further` ones may have inputs of their own.

    `skipped` gives, for an analysis's title, why it ran on no checkpoint.
    """
    results = [*leading, *further]
    common = [note for note in leading[0].notes if all(note in result.notes for result in leading)]
    opening, checkpoints = prose.comparison_table(results, headline=True, overall=True), _checkpoints(results)
    # For each line of the opening table, the analysis that it comes from.
    owners = [x._presentation for x in results for _ in prose.comparison_table([x], headline=True, overall=True).lines]
    order = colour_order(results)
    html = TEMPLATES.get_template("report.html").render(
        labels=list(leading[0].provenance),
        source=source,
        findings=report_text.opening(results) if results[1:] else [],
        table=opening,
        owners=owners,
        downloads=_downloads(
            "summary", lambda kind: tables.render_comparison(opening, kind, tables.mark_key(opening) + common)
        ),
        notes=common,
        terms=report_text.terms(results),
        sections=[_section(result, common, order) for result in results],
        unfolded=_UNFOLDED,
        skipped=skipped,
        checkpoints=checkpoints,
        checkpoint_downloads=_downloads(
            "checkpoints", lambda kind: tables.render_frame(checkpoints, kind, Selection())
        ),
        versions=next(iter(leading[0].provenance.values()))["versions"],
        plotly=Markup(get_plotlyjs()),
    )
    with staged(path) as scratch:
        scratch.write_text(html, encoding="utf-8")
