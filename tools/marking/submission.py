"""Take a student's answers out of their notebooks. Nothing is run here."""

import ast
from dataclasses import dataclass, field

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from dspark_mini.coursework import TASKS
from tools.questions import as_markdown
from tools.students import NO_ANSWER, NO_CODE

DEFINITIONS = ast.FunctionDef | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom


@dataclass
class Submission:
    """What one student handed in.

    Attributes:
        answers: For each question that was attempted, a program or some Markdown.
        attachments: For each written question, the pictures that were pasted into the answer.
        notes: What the marker should know about the files.
    """

    answers: dict = field(default_factory=dict)
    attachments: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)


def is_clutter(path):
    """Whether a relative path is one that Jupyter, git or an archiver left behind."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def read_submission(path, chapters):
    """Read a student's folder or single notebook. File names do not matter.

    Args:
        path: The folder or file.
        chapters: ``{number: (the handout's notebook, its questions)}``.
    """
    submission, notebooks = Submission(), []
    for file in sorted(path.rglob("*.ipynb")) if path.is_dir() else [path]:
        if not is_clutter(file.relative_to(path)):
            try:
                notebooks.append((file.name, read_cells(file)))
            except Exception:  # a damaged file can fail in any way
                submission.notes.append(f"{file.name} is not a readable notebook")

    for number, (handout, questions) in chapters.items():
        names = {question.name for question in questions}
        copies = [
            (file, cells, answers_in(cells, handout, questions))
            for file, cells in notebooks
            if names & set(map(role, cells))
        ]
        if not copies:
            submission.notes.append(f"no notebook for chapter {number}")
            continue
        file, cells, answers = max(copies, key=lambda copy: len(copy[2]))
        if len(copies) > 1:
            submission.notes.append(f"{len(copies)} copies of chapter {number}: marked {file}")
        submission.answers |= answers
        submission.attachments |= {role(c): c.attachments for c in cells if c.attachments}
    return submission


def read_cells(file):
    """A notebook's cells, rebuilt from the parts that marking reads, so that all are valid."""
    cells = []
    for cell in nbformat.read(file, as_version=4).cells:
        source = cell.source.encode(errors="replace").decode()
        pictures = nbformat.v4.new_markdown_cell(attachments=cell.get("attachments", {}))
        parts = {"id": str(role(cell)), "cell_type": cell.cell_type, "metadata": {}}
        cells.append(nbformat.NotebookNode(parts, source=source, attachments=pictures.attachments))
    return cells


def role(cell):
    """The question that a cell answers. Some editors drop the metadata, and some the id."""
    return cell.metadata.get("nbgrader", {}).get("grade_id") or cell.get("id")


def answers_in(cells, handout, questions):
    """``{question's name: answer}``, without the questions that were left as they came."""
    answers = {}
    for question in questions:
        if question.task:
            answer = program(question.task, cells, handout.cells)
        else:
            parts = (c for c in cells if role(c) in (question.name, f"{question.name}_code"))
            edited = (c for c in parts if c.source.strip() not in ("", NO_ANSWER, NO_CODE))
            answer = "\n\n".join(map(as_markdown, edited))
        if answer:
            answers[question.name] = answer
    return answers


def program(task, cells, handout_cells):
    """A task's cell, under the imports, helpers and constants that it uses. Empty if unanswered.

    The chapter's other code is left out: it is slow, it needs the target, and it holds the checks.
    """
    edited = [c for c in cells if c.cell_type == "code" and c.source.strip() not in ("", task.stub)]
    own = [cell for cell in edited if role(cell) == task.name]
    defining = [
        cell
        for cell in own[::-1] + edited  # the last copy of its own cell; or else a new cell
        if any(isinstance(s, DEFINITIONS) and s.name == task.name for s in statements(cell))
    ]
    if not (answer := next(iter(defining + own), None)):
        return ""

    at = next(index for index, cell in enumerate(cells) if cell is answer)
    context = [*handout_cells, *cells[at + 1 :], *cells[:at]]  # the last to bind a name wins
    offered = {name: s for cell in context for s in statements(cell) for name in offers(s)}
    for other in TASKS.values():  # these are the library's, so that a mistake costs only once
        if other.chapter == task.chapter:
            offered.pop(other.name, None)

    used = []

    def gather(node):
        for name in names_in(node, ast.Load):
            if statement := offered.pop(name, None):
                gather(statement)
                used.append(ast.unparse(statement))

    used += [ast.unparse(s) for name, s in offered.items() if name.endswith("*")]
    for statement in statements(answer):
        gather(statement)
    return "\n".join([*dict.fromkeys(used), "", "", as_python(answer)]).strip()


def as_python(cell):
    """A cell's code, with IPython's ``%`` lines as calls, which fail harmlessly."""
    try:
        return TransformerManager().transform_cell(cell.source)
    except (SyntaxError, RuntimeError):
        return cell.source


def statements(cell):
    """A cell's top-level statements. It has none if it is not valid code."""
    try:
        return ast.parse(as_python(cell)).body if cell.cell_type == "code" else []
    except (SyntaxError, ValueError, RecursionError):
        return []


def offers(statement):
    """The names that a statement binds, if it is an import, a definition or a plain constant."""
    if isinstance(statement, DEFINITIONS):
        return [statement.name]
    if isinstance(statement, IMPORTS):
        names = [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
        return [f"{statement.module}.*"] if names == ["*"] else names
    if not isinstance(statement, ast.Assign) or names_in(statement, ast.Load):
        return []
    return names_in(statement, ast.Store)


def names_in(node, use):
    """The variables that some code reads (``ast.Load``) or sets (``ast.Store``)."""
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)]
