"""Write the notebooks without their solutions: ``make students OUT=folder``."""

import argparse
import re
from pathlib import Path

import nbformat

from tools import ROOT
from tools.setup_cell import tagged

LOOKS_LIKE_A_SOLUTION = re.compile(r"<summary>\s*Solution|@title Solution|\w_solution\(")


def without_solutions(path):
    """The notebook at ``path``, with no solution cells and no outputs."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [cell for cell in notebook.cells if not tagged(cell, "solution")]
    for cell in notebook.cells:
        if found := LOOKS_LIKE_A_SOLUTION.search(cell.source):
            raise ValueError(f"{path} has {found[0]!r} in a cell that lacks the tag `solution`.")
        if cell.cell_type == "code":  # an output may be that of the instructor's own attempt
            cell.outputs, cell.execution_count = [], None
    return notebook


def write_students(paths, folder):
    """Write a copy of each notebook into ``folder``, which must be new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists. Choose another place, or delete it first.")
    notebooks = {path.name: without_solutions(path) for path in paths}
    folder.mkdir(parents=True, exist_ok=True)
    for name, notebook in notebooks.items():
        nbformat.write(notebook, folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.students", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    folder, paths = parser.parse_args().folder.expanduser(), sorted(ROOT.glob("book/*.ipynb"))
    try:
        write_students(paths, folder)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from None
    print(f"Wrote {len(paths)} notebooks to {folder}.")
