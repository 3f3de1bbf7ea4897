"""Keep the chapters tidy and in step with the library: ``make sync``.

A code cell that opens with ``# source: dspark_mini.module.name`` is a definition cell. This script
fills it with that object's source, and removes the timestamps and progress bars of an execution.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import nbformat

CHAPTERS = sorted((Path(__file__).parent.parent / "book").glob("*.ipynb"))


def origin(cell):
    """The dotted name that a definition cell is copied from, or ``None`` for other cells."""
    marker = re.match(r"# source: ([\w.]+)", cell.source)
    return marker[1] if marker and cell.cell_type == "code" else None


def definition(name):
    """What the definition cell for ``name`` must hold."""
    return f"# source: {name}\n{inspect.getsource(pkgutil.resolve_name(name)).rstrip()}"


def is_progress_bar(output):
    """Whether an output only reports progress. Warnings stay, for tests to find."""
    return output.get("name") == "stderr" and re.search(r"^\s*$|%\||^Timing this", output.text)


def sync(path):
    """Rewrite one notebook."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if name := origin(cell):
            cell.source = definition(name)
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_progress_bar(output)]
            if "live" in cell.metadata.get("tags", []):  # a widget is blank without a kernel
                cell.outputs = []
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for chapter in CHAPTERS:
        sync(chapter)
