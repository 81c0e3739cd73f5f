"""Gives the notebooks their shared first cell, runs them on the bundled models, and saves them with their pictures.

python scripts/run_notebooks.py [FILE ...]
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
FIRST_CELL = (FOLDER / "first_cell.py").read_text().strip()


def code_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def executed(notebook: nbformat.NotebookNode, folder: Path) -> nbformat.NotebookNode:
    """Run in `folder`, and without progress bars and notices, which name paths of this machine."""
    NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    for cell in code_cells(notebook):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:] or NOTEBOOKS):
        notebook = nbformat.read(file, as_version=4)
        first = code_cells(notebook)[0]
        first.source = FIRST_CELL
        with tempfile.TemporaryDirectory() as scratch:
            executed(notebook, Path(scratch))
        first.outputs = []  # They name this machine's jax and devices.
        nbformat.write(notebook, file)
