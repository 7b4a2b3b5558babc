"""The quickstart notebook runs in a real kernel, in an empty folder and without standard input."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples/quickstart.ipynb"


def test_the_notebook_is_valid_and_stores_no_output():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.full
def test_the_notebook_goes_from_data_to_a_race_to_a_chat(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ESPALIER_MODEL", str(tiny.model()))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    *_, race, table, chat = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    progress = "".join(output.text for output in race)  # it is plain text, and has no blocks of HTML
    assert "Round 1 of 4" in progress and "Report: " in progress and "\x1b" not in progress
    shown = table[-1].data["text/plain"]
    assert "train.lr-0.001" in shown and "train.lr-0.0001" in shown
    conversation = "".join(output.text for output in chat if output.get("name") == "stdout")
    assert "> Mexico\n" in conversation and "> Iceland\n" in conversation
    assert (tmp_path / "outputs/quickstart/report.html").is_file()
