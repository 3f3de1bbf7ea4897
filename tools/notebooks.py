"""Keep the chapters tidy and in step with the library: ``make sync``.

A code cell that opens with ``# source: dspark_mini.module.name`` is a definition cell. This script
fills it with that object's source, and one that opens with ``# exercise: name`` with its stub. It
puts a check after each task, and writes the setup cell. After an execution it records the running
time, and then removes the timestamps and progress bars.
"""

import inspect
import pkgutil
import re

import nbformat

from dspark_mini.coursework import TASKS
from dspark_mini.viz.interactive import SOLUTION
from tools import ROOT, chapter_times
from tools.setup_cell import put_setup_cell, setup_source, tagged

CHAPTERS = sorted(ROOT.glob("book/*.ipynb"))


def origin(cell):
    """The dotted name that a definition cell is copied from, or ``None`` for other cells."""
    marker = re.match(r"# source: ([\w.]+)", cell.source)
    return marker[1] if marker and cell.cell_type == "code" else None


def definition(name):
    """What the definition cell for ``name`` must hold."""
    return f"# source: {name}\n{inspect.getsource(pkgutil.resolve_name(name)).rstrip()}"


def task_of(cell):
    """The assignment or exercise that a cell holds, or ``None`` for other cells."""
    if cell.cell_type == "code" and (marker := re.match(r"# exercise: (\w+)", cell.source)):
        return TASKS[marker[1]]
    return next((t for t in TASKS.values() if t.origin and t.origin == origin(cell)), None)


def put_tasks(notebook):
    """Tag each task's cell, fill in the exercises, and follow each task with its check."""
    checks = {cell.metadata.get("task"): cell for cell in notebook.cells if tagged(cell, "check")}
    cells = []
    for cell in notebook.cells:
        if not tagged(cell, "check"):
            cells.append(cell)
        if task := task_of(cell):
            cell.metadata.update(task=task.name, tags=["assignment" if task.origin else "exercise"])
            if not task.origin:
                cell.source = f"# exercise: {task.name}\n{task.stub}"
            check = checks.get(task.name) or nbformat.v4.new_code_cell(id=f"check-{task.name}")
            check.metadata.update(task=task.name, tags=["check"])
            check.source = task.check
            cells.append(check)
    notebook.cells = cells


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
    put_tasks(notebook)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if name := origin(cell):
            cell.source = definition(name)
        if cell.cell_type == "code":
            if tagged(cell, "solution"):  # folded in Colab and in JupyterLab
                cell.metadata.update(cellView="form", jupyter={"source_hidden": True})
                cell.source = f"{SOLUTION}\n{cell.source.removeprefix(SOLUTION).lstrip()}"
            cell.outputs = [output for output in cell.outputs if not is_progress_bar(output)]
            if tagged(cell, "live"):  # a widget is blank without a kernel
                cell.outputs = []
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for chapter in CHAPTERS:
        sync(chapter)
    (ROOT / chapter_times.GUIDE).write_text(chapter_times.guide_text(), encoding="utf-8")
