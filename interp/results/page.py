"""Results as HTML: one page that opens offline."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from interp.files import staged
from interp.results.result import Result
from interp.results.text import prose
from interp.results.text.html import TEMPLATES


def _size(result: Result) -> str:
    first = next(iter(result.provenance.values()))
    return f"{first['inputs']:,} inputs, {first['tokens']:,} tokens"


def write_page(
    path: Path, leading: Sequence[Result], source: str, skipped: Mapping[str, str], further: Sequence[Result] = ()
) -> None:
    """The opening table compares the `leading` results, which all read `source`. The `further` ones only get sections.

    `skipped` gives, for an analysis's title, why it ran on no checkpoint.
    """
    from plotly.offline import get_plotlyjs

    results = [*leading, *further]
    common = [note for note in leading[0].notes if all(note in result.notes for result in leading)]
    if len(leading) > 1 and any(entry.get("twin") for entry in leading[0].provenance.values()):
        common += [caveat for result in leading if (caveat := result._presentation.views[0].twin_caveat)]
    sections = [
        {
            "presentation": result._presentation,
            "table": prose.comparison_table([result]),
            "findings": prose.findings(result),
            "notes": [note for note in result.notes if note not in common],
            "figures": [json.loads(result.plot(view).to_json()) for view in result.views],
            "options": result.options,
            "size": _size(result),
        }
        for result in results
    ]
    html = TEMPLATES.get_template("report.html").render(
        table=prose.comparison_table(leading, headline=True),
        notes=common,
        sections=sections,
        skipped=skipped,
        source=f"{source} ({_size(leading[0])})",
        provenance={label: entry for result in leading for label, entry in result.provenance.items()},
        plotly=Markup(get_plotlyjs()),
    )
    with staged(path) as scratch:
        scratch.write_text(html, encoding="utf-8")
