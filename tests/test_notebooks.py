"""Every notebook runs from top to bottom, on tiny models."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_a_figure(folder, tmp_path, monkeypatch, path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODELS = {[str(folder()), str(folder('gpt2-ln-free'))]!r}"
    parameters.source += "\nTHEORY, TRAINING = dict(width=8, depths=[1, 2], seeds=2), dict(steps=2, seeds=1)"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"text/html", "application/vnd.plotly.v1+json"} <= shown
