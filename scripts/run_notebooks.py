"""Runs the notebooks on the bundled models, and saves them with their pictures.

python scripts/run_notebooks.py [FILE ...]
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def executed(file: Path) -> nbformat.NotebookNode:
    """Without progress bars and notices, which name paths of this machine."""
    notebook = nbformat.read(file, as_version=4)
    NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": file.parent}}).execute()
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(executed(file), file)
