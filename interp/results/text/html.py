"""The HTML templates, and a result's summary as a fragment for a notebook."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from interp.results.contents import ResultContents
from interp.results.marks import MARKS
from interp.results.text import prose
from interp.results.text.folding import folded_notes

TEMPLATES = Environment(
    loader=PackageLoader("interp.results"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["visible"] = prose.visible
TEMPLATES.globals |= {"MARKS": MARKS, "mark_key": prose.mark_key}


def fragment(result: ResultContents) -> str:
    table = prose.comparison_table([result])
    return TEMPLATES.get_template("fragment.html").render(
        title=result._presentation.title,
        leading=prose.leading_tables(result),
        table=table,
        findings=prose.agreement(result),
        notes=folded_notes([result]),
        has_intervals=result.summary["low"].notna().any(),
    )
