"""Keep the chapters tidy and in step with the library: ``make sync``.

A code cell that opens with ``# source: dspark_mini.module.name`` is a definition cell. This script
fills it with that object's source, and writes the setup cell. After an execution it records the
running time, and then removes the timestamps and progress bars.
"""

import inspect
import pkgutil
import re

import nbformat

from tools import ROOT, chapter_times
from tools.setup_cell import put_setup_cell, setup_source

CHAPTERS = sorted(ROOT.glob("book/*.ipynb"))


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


def sync(path, root=ROOT):
    """Rewrite one notebook. If it is a chapter of ``root`` that has just run, record its time."""
    notebook = nbformat.read(path, as_version=4)
    is_chapter = path.resolve() in root.resolve().glob("book/[0-9]*.ipynb")
    if is_chapter and (run := chapter_times.measure(notebook)):
        chapter_times.record(path.stem, run, root)
        chapter_times.put_running_time(notebook, run)
    put_setup_cell(notebook, setup_source(root))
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
    (ROOT / chapter_times.GUIDE).write_text(chapter_times.guide_text(), encoding="utf-8")
