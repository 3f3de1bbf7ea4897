"""What a chapter asks of a student, read from the chapter itself.

Run as a script, as by ``make sync``, it lists the questions in the manual.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

import nbformat

from dspark_mini.coursework import Task
from tools import ROOT
from tools.notebooks import CHAPTERS, task_of
from tools.setup_cell import tagged

PAGE = ROOT / "book/reference/coursework.md"
TABLE = re.compile(r"(?<=<!-- coursework: written by `make sync` -->).*?(?=<!-- end)", re.DOTALL)
OPENING = re.compile(r"^\*\*(?P<number>\d+)\. (?P<title>.+?)\*\*.*", re.MULTILINE | re.DOTALL)
FOLD = re.compile(r"</?details>|<summary>.*?</summary>")

#: A point for each.
PAPER_RUBRIC = (
    "Every part of the question has the right result.",
    "The working shows why, so that a reader could check it.",
)
EXPERIMENT_RUBRIC = (
    "The code measures what was asked, and changes one thing at a time.",
    "The answer gives its figures, and says what they were measured or simulated on.",
    "The conclusion follows from those figures, and allows for their noise.",
    "The answer explains why it comes out so.",
)


@dataclass(frozen=True)
class Question:
    """A task, which its check marks, or a written question, which a person marks.

    Attributes:
        name: The task's name, or ``written_2_1`` for exercise 1 of chapter 2.
        cell: The index of the task's cell, or of the cell that the written answer follows.
        text: A written question, in Markdown.
        reference: Its solution, in Markdown.
        rubric: What earns each of its points.
    """

    name: str
    cell: int
    task: Task | None = None
    text: str = ""
    reference: str = ""
    rubric: tuple[str, ...] = ()

    @property
    def points(self):
        return self.task.points if self.task else len(self.rubric)

    @property
    def rubric_text(self):
        lines = "".join(f"\n- {line}" for line in self.rubric)
        return f"**{self.points} points,** one for each of these:\n{lines}"

    @property
    def is_experiment(self):
        return self.rubric == EXPERIMENT_RUBRIC


def chapter_of(path):
    """A chapter's number, or ``None`` for the other notebooks."""
    number = re.match(r"\d+", path.name)
    return int(number[0]) if number else None


def questions(notebook, chapter):
    """The notebook's tasks, and its exercises that hold no task, in the order of the page."""
    cells = notebook.cells
    found = [Question(t.name, i, t) for i, cell in enumerate(cells) if (t := task_of(cell))]

    openings, started = {}, False
    for index, cell in enumerate(cells):
        if cell.cell_type == "markdown" and not tagged(cell, "solution"):
            _, heading, text = cell.source.rpartition("## Exercises\n")
            started = started or bool(heading)
            if started and (opening := OPENING.search(text)):
                openings[index] = opening

    for start, end in pairwise([*openings, len(cells)]):
        if not any(map(task_of, cells[start:end])):
            opening = openings[start]
            solutions = [i for i in range(start, end) if tagged(cells[i], "solution")]
            written = Question(
                f"written_{chapter}_{opening['number']}",
                solutions[0] - 1 if solutions else start,
                text=opening[0],
                reference="\n\n".join(as_markdown(cells[i]) for i in solutions),
                rubric=PAPER_RUBRIC if "paper" in opening["title"] else EXPERIMENT_RUBRIC,
            )
            found.append(written)
    return sorted(found, key=lambda question: question.cell)


def as_markdown(cell):
    """A cell's text without its fold, or its code in a fence."""
    if cell.cell_type == "code":
        return f"````python\n{cell.source}\n````"
    return FOLD.sub("", cell.source).strip()


def page_text():
    """The manual's page on coursework, with its table of points brought up to date."""
    rows = [["Chapter", "Assignments", "Coding exercise", "Written", "Points"], ["---"] * 5]
    for path in filter(chapter_of, CHAPTERS):
        asked = questions(nbformat.read(path, as_version=4), chapter_of(path))
        tasks = {f"`{q.name}` ({q.points})": q.task.origin for q in asked if q.task}
        row = [
            f"[{chapter_of(path)}](../{path.name})",
            ", ".join(text for text, origin in tasks.items() if origin),
            ", ".join(text for text, origin in tasks.items() if not origin),
            " + ".join(str(q.points) for q in asked if not q.task),
            str(sum(q.points for q in asked)),
        ]
        rows.append(row)
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return TABLE.sub(f"\n\n{table}\n\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
