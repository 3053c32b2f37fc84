"""MkDocs hooks that gather the manual's pages: the README, `docs/`, the notebooks and the API reference.

The site has the repository's own folders, so one relative link works both there and on GitHub.
"""

from importlib import import_module
from pathlib import Path

import nbformat
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PUBLISHED = ["README.md", "CHANGELOG.md", "CITATION.cff", "notebooks/README.md", "benchmarks/*.py"]
PUBLISHED += [f"docs/**/*.{suffix}" for suffix in ("md", "png", "svg")]


class Notebook(File):
    """A notebook as a page, with the outputs that it stores."""

    def is_documentation_page(self):
        return True


def _fenced(text, language="text"):
    return f"````{language}\n{text.rstrip()}\n````"


def _output(output):
    data = output.get("data", {})
    if "image/png" in data:
        return f'<img alt="A figure" src="data:image/png;base64,{data["image/png"].strip()}">'
    if "text/html" in data:
        return f'<div class="output">{data["text/html"]}</div>'
    return _fenced(output.get("text") or data.get("text/plain", ""))


def _notebook(path, config):
    parts = []
    for cell in nbformat.read(path, 4).cells:
        is_code = cell.cell_type == "code"
        parts += [_fenced(cell.source, "python"), *map(_output, cell.outputs)] if is_code else [cell.source]
    return Notebook.generated(config, f"notebooks/{path.name}", content="\n\n".join(parts))


def _reference(name, config):
    package = import_module(name)
    entries = [
        f"::: {getattr(package, public).__module__}.{public}\n    options:\n      heading: {name}.{public}\n"
        for public in package.__all__
    ]
    page = "\n".join([f"# `{name}`\n", package.__doc__, *entries])
    return File.generated(config, f"reference/{name}.md", content=page)


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    pages = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    notebooks = [_notebook(path, config) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
    config.nav.insert(1, {"Notebooks": ["notebooks/README.md", *(notebook.src_uri for notebook in notebooks)]})
    return Files([*theme, *pages, *notebooks, _reference("analyses", config), _reference("interp", config)])
