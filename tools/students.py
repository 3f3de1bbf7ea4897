"""Write the build-it-yourself edition: ``make students OUT=folder``."""

import argparse
import re
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell

from tools.notebooks import CHAPTERS
from tools.questions import chapter_of, questions
from tools.setup_cell import tagged

LOOKS_LIKE_A_SOLUTION = re.compile(r"<summary>\s*Solution|@title Solution|\w_solution\b")
NO_ANSWER = "*Your answer: double-click here, and replace this line.*"
NO_CODE = "# Your experiment. Copy the figures that you rely on into the answer below."
HOW_TO_WORK = """\
> **You build this one.** Replace each line marked `# your code here`, then run the cell and the \
check below it. Until you do, the library's code stands in, so Run All works from the start. Write \
each answer in the cell that is provided, and hand in this file. Marking tries your code on other \
inputs than the check does. It may use the chapter's imports and any functions that you add, but \
not `lab`, `target` or other results of the cells above."""


def answer_cell(make, source, name):
    """A cell that marking can find again, and that JupyterLab will not delete."""
    role = {"grade_id": name, "solution": True, "grade": False, "locked": False, "task": False}
    metadata = {"deletable": False, "nbgrader": role | {"schema_version": 3}}
    return make(source, id=name, metadata=metadata)


def answer_cells(question):
    """What takes the place of a task's cell, or follows a written question."""
    name, task = question.name, question.task
    if task:
        hints = [
            f"<details>\n<summary>Hint {number}</summary>\n\n{hint}\n\n</details>"
            for number, hint in enumerate(task.hints, 1)
        ]
        heading = [f"**Write `{name}`** ({task.points} points).", *hints]
        cells = [answer_cell(new_code_cell, task.stub, name)]
    else:
        heading = [question.rubric_text]
        cells = [answer_cell(new_markdown_cell, NO_ANSWER, name)]
        if question.is_experiment:
            cells.insert(0, answer_cell(new_code_cell, NO_CODE, f"{name}_code"))
    return [new_markdown_cell("\n\n".join(heading), id=f"about-{name}"), *cells]


def student_edition(path):
    """The notebook at ``path``, with stubs and answer cells, and with no solutions or outputs."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.pop("widgets", None)
    asked = {question.cell: question for question in questions(notebook, chapter_of(path))}
    cells = []
    for index, cell in enumerate(notebook.cells):
        question = asked.get(index)
        if not tagged(cell, "solution") and not (question and question.task):
            cells.append(cell)
        if question:
            cells += answer_cells(question)
    if asked:
        cells.insert(1, new_markdown_cell(HOW_TO_WORK, id="how-to-work"))

    for cell in cells:
        if found := LOOKS_LIKE_A_SOLUTION.search(cell.source):
            raise ValueError(f"{path} has {found[0]!r} in a cell that lacks the tag `solution`.")
        if cell.cell_type == "code":  # an output may be that of the instructor's own attempt
            cell.outputs, cell.execution_count = [], None
    notebook.cells = cells
    return notebook


def write_students(paths, folder):
    """Write a copy of each notebook into ``folder``, which must be new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists. Choose another place, or delete it first.")
    notebooks = {path.name: student_edition(path) for path in paths}
    folder.mkdir(parents=True, exist_ok=True)
    for name, notebook in notebooks.items():
        nbformat.write(notebook, folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.students", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder.expanduser()
    try:
        write_students(CHAPTERS, folder)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from None
    print(f"Wrote {len(CHAPTERS)} notebooks to {folder}.")
