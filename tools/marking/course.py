"""The nbgrader course: one short notebook that holds a student's answers and the hidden tests."""

import hashlib
import json
import logging
import re
import secrets
import shutil
import warnings
from contextlib import suppress

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from nbgrader.converters import Autograde, GenerateAssignment, NbGraderException
from nbgrader.coursedir import CourseDirectory
from traitlets.config import PyFileConfigLoader

from tools import ROOT

ASSIGNMENT, NOTEBOOK = "coursework", "answers"
FORMAT = 1  #: The version of ``marking.json`` and of the folder around it.
CONFIG = """\
from pathlib import Path

c = get_config()
c.CourseDirectory.root = str(Path(__file__).resolve().parent)
c.CourseDirectory.course_id = "dspark-mini"
c.CourseDirectory.release_directory = "blank"  # not for release: it has the reference answers
c.ClearSolutions.code_stub = {"python": "# No answer."}
c.Execute.timeout = None  # each test limits its own answer
"""
SETUP = f"""\
import os
import sys

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
sys.path.insert(0, {str(ROOT)!r})
%xmode Minimal
from tools.marking.trial import mark"""


def student_id(name):
    """A name that is safe in a path, a pattern and an address, and that no other name shares."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return name if plain == name else f"{plain}-{digest[:8]}".lstrip("-")


def source_notebook(questions, seed, seconds):
    """The instructor's version of the notebook, from which nbgrader learns the points."""

    def cell(make, source, name, points=None, solution=False):
        role = {"grade_id": name, "solution": solution, "locked": not solution, "task": False}
        role |= {"grade": False} if points is None else {"grade": True, "points": points}
        return make(source, id=name, metadata={"nbgrader": role | {"schema_version": 3}})

    cells = [cell(new_code_cell, SETUP, "setup")]
    for question in questions:
        name, points = question.name, question.points
        # A heading of just the name would take the HTML id by which Formgrader saves the mark.
        about = f"### Question `{name}`\n\n{question.text}"
        cells.append(cell(new_markdown_cell, about, f"about-{name}"))
        if question.task:
            cells += [
                cell(new_code_cell, "", f"code-{name}", solution=True),
                cell(new_code_cell, f"mark({name!r}, {seed=}, {seconds=})", name, points),
            ]
        else:
            rubric = f"{question.rubric_text}\n\n**Reference answer.**\n\n{question.reference}"
            cells += [
                cell(new_markdown_cell, "", name, points, solution=True),
                cell(new_markdown_cell, rubric, f"rubric-{name}"),
            ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


class Course:
    """A folder that nbgrader's commands and its Formgrader can open. It is made on first use.

    Args:
        folder: A new or empty folder, or one that was made for the same questions and limit.
        questions: What is marked.
        seconds: The processor time that each answer may take.
        seed: Makes the tests' inputs. Left out, it is drawn at random once, and kept.
    """

    def __init__(self, folder, questions, seconds, seed=None):
        self.folder, self.questions = folder.resolve(), questions
        record = self.folder / "marking.json"
        points = {question.name: question.points for question in questions}
        wanted = {"format": FORMAT, "points": points, "time limit": seconds}
        wanted |= {} if seed is None else {"seed": seed}
        if record.exists():
            settings = json.loads(record.read_text(encoding="utf-8"))
            if changed := [key for key in wanted if wanted[key] != settings.get(key)]:
                what = {"points": "other questions"}.get(changed[0], f"another {changed[0]}")
                raise ValueError(f"{folder} was marked with {what}. Choose another folder.")
            return
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} already exists, and holds no marks. Choose another folder.")

        settings = {"seed": 1 + secrets.randbelow(2**31)} | wanted  # the handout's checks use 0
        path = self.notebook("source")
        path.parent.mkdir(parents=True)
        nbformat.write(source_notebook(questions, settings["seed"], seconds), path)
        (self.folder / "nbgrader_config.py").write_text(CONFIG, encoding="utf-8")
        self._run(GenerateAssignment)
        record.write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def notebook(self, step, student="."):
        """Where the notebook is, at one of nbgrader's steps."""
        return self.folder / step / student / ASSIGNMENT / f"{NOTEBOOK}.ipynb"

    def mark(self, student, submission):
        """Run a student's answers, unless these same answers have been run already."""
        notebook = nbformat.read(self.notebook("blank"), as_version=4)
        cells = {cell.metadata.nbgrader.grade_id: cell for cell in notebook.cells}
        for name, answer in submission.answers.items():
            if f"code-{name}" in cells:  # saved for its test, and not run by this kernel
                cells[f"code-{name}"].source = f"%%writefile {name}.py\n{answer}"
            else:
                cells[name].source = answer
                cells[name].attachments = submission.attachments.get(name, {})

        path, text = self.notebook("submitted", student), nbformat.writes(notebook)
        marked = self.notebook("autograded", student)
        finished = marked.with_name("finished")  # an interrupted run leaves the notebook too
        if finished.exists() and path.exists() and path.read_text(encoding="utf-8") == text:
            return
        shutil.rmtree(marked.parent, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        with suppress(NbGraderException):  # nbgrader has logged why, and the sheet will say so
            self._run(Autograde, student)
            finished.touch()

    def _run(self, converter, student="*"):
        config = PyFileConfigLoader("nbgrader_config.py", str(self.folder)).load_config()
        config.CourseDirectory.update(assignment_id=ASSIGNMENT, student_id=student)
        config.Execute.extra_arguments = ["--log-level=ERROR"]
        log = logging.getLogger(__name__)
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="nbgrader")  # on its own use of SQLAlchemy
            converter(coursedir=CourseDirectory(config=config), config=config, log=log).start()
