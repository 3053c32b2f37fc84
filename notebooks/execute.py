"""Run notebooks, and store their outputs in a form that GitHub shows.

    python notebooks/execute.py [NOTEBOOK ...]

With no names, all are run. GitHub does not draw plotly's figures, so each is stored as a PNG, which needs Chrome or
Chromium. Progress bars and timings are dropped. A notebook runs in a temporary folder, and is not changed if it fails.
"""

import asyncio
import base64
import io
import json
import sys
import tempfile
from pathlib import Path

import kaleido
import nbformat
from nbclient import NotebookClient
from PIL import Image

from interp.files import staged

PLOTLY = "application/vnd.plotly.v1+json"
SCALE = 1.25


def _stored(png):
    """A picture as base 64, in 256 colours, which makes it about a third of the size."""
    smaller = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize(dither=Image.Dither.NONE).save(smaller, "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


async def _freeze(outputs):
    async with kaleido.Kaleido(mathjax=False) as browser:
        for output in outputs:
            figure = {part: output.data[PLOTLY][part] for part in ("data", "layout")}
            figure["layout"].pop("updatemenus", None)  # A menu means nothing in a picture.
            size = {side: figure["layout"].get(side, usual) for side, usual in (("width", 760), ("height", 420))}
            png = await browser.calc_fig(figure, opts={"format": "png", "scale": SCALE, **size})
            output.data, output.metadata = {"image/png": _stored(png)}, {"image/png": size}


def _is_kept(output):
    """plotly also sends its whole library, as a script, ahead of the first figure."""
    data = output.get("data", {})
    is_script = PLOTLY not in data and "<script" in data.get("text/html", "")
    is_progress = output.get("name") == "stderr" or output.get("metadata", {}).get("progress")
    return not (is_progress or is_script)


def execute(path):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        outputs = json.dumps([*filter(_is_kept, cell.outputs)]).replace(f"{Path(folder).resolve()}/", "")
        cell.outputs = nbformat.from_dict(json.loads(outputs))
    asyncio.run(_freeze([output for cell in cells for output in cell.outputs if PLOTLY in output.get("data", ())]))
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    with staged(path) as scratch:
        nbformat.write(notebook, scratch)


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parent.glob("*.ipynb")):
        execute(path)
        print(f"{path}: {path.stat().st_size / 1e3:.0f} kB")
