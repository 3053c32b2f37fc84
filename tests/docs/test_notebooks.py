"""Every notebook runs from top to bottom, on tiny models, and stores its figures in a form that GitHub shows."""

import base64
import json
import os
import re
import runpy

import nbformat
import pytest
from browser import needs_browser
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from paths import ROOT

import analyses

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


@pytest.fixture(scope="session")
def kernel():
    """One kernel runs all the notebooks, because importing torch takes longer than most of them."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(env=os.environ | {"OMP_NUM_THREADS": "1"})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_a_figure(folder, tmp_path, kernel, path):
    notebook = nbformat.read(path, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODELS = {[str(folder()), str(folder('gpt2-ln-free'))]!r}"
    parameters.source += "\nTHEORY, TRAINING = dict(width=8, depths=[1, 2], seeds=2), dict(steps=2, seeds=1)"
    parameters.source += "\nTOKENS = 512" * (path.stem == "05-twins")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n__import__('os').chdir({str(tmp_path)!r})"))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"text/html", "application/vnd.plotly.v1+json"} <= shown


@pytest.mark.slow
def test_progress_is_neither_red_nor_left_behind(folder, kernel):
    source = f"""import analyses, interp.progress
analyses.confidence({str(folder())!r}, max_docs=2)
for _ in interp.progress.progress_bar("Counting", range(3), delay=0):
    interp.progress.say("Kept.")"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = notebook.cells[0].outputs
    assert {output.output_type for output in outputs} == {"display_data"}
    assert [output.data for output in outputs[-4:]] == [{}, *[{"text/plain": "Kept."}] * 3]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_are_small_and_static(path):
    stored = json.dumps([cell.get("outputs") for cell in nbformat.read(path, 4).cells])
    assert not re.search(r"plotly\.v1|<script|\W/(home|root|tmp|Users)/", stored), "Store them with `make notebooks`."
    assert path.stat().st_size < 1.5e6


@pytest.mark.slow
@needs_browser
def test_execute_stores_pictures_and_leaves_a_failing_notebook_alone(tmp_path):
    execute, path = runpy.run_path(str(FOLDER / "execute.py"))["execute"], tmp_path / "a.ipynb"
    source = "import os, sys, plotly.graph_objects as go\nprint('progress', file=sys.stderr)\n"
    source += "print(os.path.abspath('out'))\ngo.Figure(go.Bar(y=[1, 2]))"
    notebook = nbformat.v4.new_notebook(metadata=nbformat.read(NOTEBOOKS[0], 4).metadata)
    notebook.cells = [nbformat.v4.new_code_cell(source)]
    nbformat.write(notebook, path)
    execute(path)
    text, figure = nbformat.read(path, 4).cells[0].outputs
    assert text.text == "out\n"
    assert list(figure.data) == ["image/png"]
    assert base64.b64decode(figure.data["image/png"]).startswith(b"\x89PNG")

    notebook.cells = [nbformat.v4.new_code_cell("1 / 0")]
    nbformat.write(notebook, path)
    before = path.read_bytes()
    with pytest.raises(CellExecutionError):
        execute(path)
    assert path.read_bytes() == before


def test_the_course_calls_every_analysis():
    code = "\n".join(c.source for path in NOTEBOOKS for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    assert set(re.findall(r"analyses\.(\w+)\(", code)) == set(analyses.__all__)
