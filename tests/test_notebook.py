"""The example notebook, in a kernel of its own, with the real models."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def test_the_tour_runs_and_shows_its_results(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples" / "tour.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)  # it is committed clean
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in data for data in shown) == 2
    [graph] = [d["text/plain"] for d in shown if d["text/plain"].startswith("SceneGraph")]
    assert len(graph.splitlines()) == 4
    lines = "".join(o.text for o in outputs if o.get("name") == "stdout").splitlines()
    assert sum(line.startswith("portrait/") for line in lines) >= 2
    [(about, caption)] = [line.split(": ") for line in lines if line.startswith("about ")]
    assert all(name in caption for name in about.removeprefix("about ").split(" and "))
    assert lines[-1] == "2 of 2 held-out photos are right"
    warnings = "".join(o.text for o in outputs if o.get("name") == "stderr")
    assert "deprecated" not in warnings and "no edges" not in warnings
