"""Results as HTML: one page that opens offline, or a fragment for a notebook."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from interp.files import staged
from interp.results.text import prose

if TYPE_CHECKING:
    from interp.results.result import Result

_TEMPLATES = Environment(
    loader=PackageLoader("interp.results"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["visible"] = prose.visible


def fragment(result: "Result") -> str:
    remarks = prose.agreement(result) + result.notes
    table = prose.comparison_table([result])
    return _TEMPLATES.get_template("fragment.html").render(
        title=result._presentation.title, table=table, remarks=remarks
    )


def _size(result: "Result") -> str:
    first = next(iter(result.provenance.values()))
    return f"{first['inputs']:,} inputs, {first['tokens']:,} tokens"


def write_page(
    path: Path, leading: Sequence["Result"], source: str, skipped: Mapping[str, str], further: Sequence["Result"] = ()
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
    html = _TEMPLATES.get_template("report.html").render(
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
