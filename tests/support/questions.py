"""Questions as the runner gets them, for tests of what lies beneath the public functions."""

from analyses.cli import report
from analyses.declaration import declarations
from interp.runner import answer_all


def question(name="confidence", models=None, **options):
    return declarations()[name].question(models=models, **options)


def report_section(name, models, **options):
    """The results and the skipped titles of one analysis, as `normscope report` asks it."""
    asked = [one for group in report.questions(models=models, **options) for one in group]
    return answer_all([one for one in asked if one.presentation.name == name])
