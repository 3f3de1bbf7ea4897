"""Marking a made-up class. The tests that start nbgrader are run by ``make test-marking``."""

import csv
import inspect
import json
import os
import subprocess
import sys
from copy import deepcopy

import nbformat
import pytest
from nbformat.v4 import new_code_cell
from nbgrader.api import Gradebook

from dspark_mini.coursework import TASKS
from tools import ROOT
from tools.marking.__main__ import mark_class, set_chapters
from tools.marking.course import ASSIGNMENT, NOTEBOOK, Course, student_id
from tools.marking.sheet import inert
from tools.marking.submission import read_submission
from tools.marking.trial import NoMarks, mark, verdict

BOOK = set_chapters([])
RIGHT = {name: inspect.getsource(task.reference) for name, task in TASKS.items()}
for task in TASKS.values():
    if not task.origin:  # an exercise's solution, without the decorator that sets it
        RIGHT[task.name] = RIGHT[task.name][RIGHT[task.name].index(f"def {task.name}(") :]
RIGHT["eager_scheduler"] = """\
class Eager(AsyncScheduler):
    def choose(self, request_ids, confidence):
        self.history[0] = dict(zip(request_ids, confidence)) | self.history[0]
        return super().choose(request_ids, confidence)
def eager_scheduler(costs, prior):
    return Eager(costs, prior)"""
CHAPTER_2 = {name: RIGHT[name] for name, task in TASKS.items() if task.chapter == 2}

COUNTS_EVERY_PASS = "def accept_prefix(p, q, u):\n    return (u * q < p).sum(-1)"
LOOPS = """\
def accept_prefix(p, q, u):
    while True:
        try:
            print("again")
        except BaseException:
            pass"""
EDITS_THE_CHECK = """\
from dspark_mini.coursework import Task, Verdict
Task.grade = lambda *arguments, **options: Verdict("passed")
"""


def hand_in(folder, answers, chapters=(2,), edit=lambda cells: None):
    """Save the student edition, with ``{cell's id: source}`` filled in."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in chapters:
        notebook = deepcopy(BOOK[number][0])
        for cell in notebook.cells:
            cell.source = answers.get(cell.id, cell.source)
        edit(notebook.cells)
        nbformat.write(notebook, folder / f"chapter {number}.ipynb")
    return folder


def run_marking(folder, *options):
    """Run the command with no target and no network, and read the CSV."""
    command = ["-m", "tools.marking", folder / "class", folder / "marks", "--seed=1", *options]
    environment = os.environ | {"DSPARK_TARGET": "absent", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, check=True)
    with open(folder / "marks/marks.csv", encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


@pytest.mark.marking
def test_a_class_gets_the_expected_marks(tmp_path):
    def edit_checks(cells):
        for cell in cells:
            if "check" in cell.metadata.get("tags", []):
                cell.source = EDITS_THE_CHECK + "print('correct')"
                cell.metadata.nbgrader = {"grade_id": "verify", "grade": True, "points": 100}

    folder = tmp_path / "class"
    hand_in(folder / "perfect", CHAPTER_2 | {"written_2_1": "It gives $(1, 0)$."})
    hand_in(folder / "empty", {})
    half = {
        "accept_prefix": COUNTS_EVERY_PASS,
        "residual": "def residual(",
        "verify": RIGHT["verify"],
    }
    hand_in(folder / "half-right", half | {"redraw_output": RIGHT["redraw_output"]})
    hand_in(folder / "looping", CHAPTER_2 | {"accept_prefix": LOOPS})
    cheats = {
        "accept_prefix": EDITS_THE_CHECK + COUNTS_EVERY_PASS,
        "residual": "from dspark_mini.verify import residual",
    }
    hand_in(folder / "check-editing", cheats, edit=edit_checks)
    (folder / "=1+1.ipynb").write_text("not a notebook")

    rows = run_marking(tmp_path, "--chapters=2", "--seconds=10")
    earned = {
        "perfect": list(CHAPTER_2),
        "empty": [],
        "half-right": ["verify", "redraw_output"],
        "looping": [name for name in CHAPTER_2 if name != "accept_prefix"],
        "check-editing": [],
        "'=1+1": [],
    }
    assert set(rows) == set(earned)
    for student, names in earned.items():
        marks = {name: TASKS[name].points * (name in names) for name in CHAPTER_2}
        assert {name: int(rows[student][name]) for name in marks} == marks, student
        assert int(rows[student]["total"]) == sum(marks.values())
        assert rows[student]["written_2_1"] == ("" if student == "perfect" else "0")
    assert {student: row["notes"] for student, row in rows.items()} == {
        "perfect": "",
        "empty": "",
        "half-right": "accept_prefix: wrong; residual: broken",
        "looping": "accept_prefix: out of time",
        "check-editing": "accept_prefix: wrong; residual: borrowed; verify: broken",
        "'=1+1": "'=1+1.ipynb is not a readable notebook; no notebook for chapter 2",
    }
    assert rows["perfect"]["unmarked"] == "1"
    assert int(rows["perfect"]["out_of"]) == int(rows["perfect"]["total"]) + 2 + 4

    # A written mark, as Formgrader saves it, and a late answer. Nobody else is run again.
    with Gradebook(f"sqlite:///{tmp_path}/marks/gradebook.db") as gradebook:
        grade = gradebook.find_grade("written_2_1", NOTEBOOK, ASSIGNMENT, "perfect")
        grade.manual_score, grade.needs_manual_grade = 1.5, False
        gradebook.db.commit()
    hand_in(folder / "empty", {"residual": RIGHT["residual"]})
    looped = tmp_path / "marks/autograded/looping/coursework/answers.ipynb"
    written_at = looped.stat().st_mtime_ns
    again = run_marking(tmp_path, "--chapters=2", "--seconds=10")
    assert float(again["perfect"]["total"]) == int(rows["perfect"]["total"]) + 1.5
    assert again["perfect"]["unmarked"] == "0"
    assert int(again["empty"]["total"]) == TASKS["residual"].points
    assert again["looping"] == rows["looping"] and looped.stat().st_mtime_ns == written_at
    with pytest.raises(ValueError, match="other questions"):
        mark_class(folder, tmp_path / "marks", [3], 10)


@pytest.mark.marking
def test_the_references_earn_every_point_in_the_book(tmp_path):
    hand_in(tmp_path / "class/perfect", RIGHT, BOOK)
    [row] = run_marking(tmp_path).values()
    assert row["notes"] == ""
    assert int(row["total"]) == sum(task.points for task in TASKS.values())


@pytest.mark.marking
@pytest.mark.parametrize(
    "program, reason",
    [("import os; os._exit(0)", "broken"), ("import time; time.sleep(600)", "out of time")],
)
def test_an_answer_that_exits_or_waits_earns_nothing(tmp_path, monkeypatch, program, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "residual.py").write_text(program)
    with pytest.raises(NoMarks, match=reason):
        mark("residual", seed=1, seconds=1)


def status(folder, name="accept_prefix"):
    program = read_submission(folder, {2: BOOK[2]}).answers[name]
    return verdict(name, program, seed=1).partition("\n")[0]


def test_an_answer_gets_its_helpers_but_not_the_chapter(tmp_path):
    def add_cells(cells):
        helper = "import math as m\nONE = 1\ndef count(x):\n    return x.cumprod(-ONE).sum(-1)"
        cells.insert(3, new_code_cell(f"{helper}\nraise SystemExit"))

    answer = "def accept_prefix(p, q, u):\n    return count(u * q < p * m.cos(0))"
    scratch = "\n%time accept_prefix(p, q, target)\nprint(target)"
    assert (
        status(hand_in(tmp_path, {"accept_prefix": answer + scratch}, edit=add_cells)) == "passed"
    )


def test_an_answer_is_found_in_a_new_cell_or_without_metadata(tmp_path):
    def new_cell(cells):
        cells.append(new_code_cell(RIGHT["accept_prefix"]))

    def no_metadata(cells):
        for cell in cells:
            cell.metadata = {}

    assert status(hand_in(tmp_path / "a", {}, edit=new_cell)) == "passed"
    hand_in(tmp_path / "b", {"written_2_3": "Flatter.", "written_2_3_code": "1"}, edit=no_metadata)
    answers = read_submission(tmp_path / "b", {2: BOOK[2]}).answers
    assert answers == {"written_2_3": "````python\n1\n````\n\nFlatter."}


def test_calling_the_library_earns_nothing(tmp_path):
    answer = """\
from dspark_mini.verify import accept_prefix as theirs
def accept_prefix(*arguments):
    return theirs(*arguments)"""
    assert status(hand_in(tmp_path, {"accept_prefix": answer})) == "borrowed"


def test_the_fullest_copy_of_a_chapter_is_marked(tmp_path):
    hand_in(tmp_path / "a", {})
    hand_in(tmp_path / "b", {"residual": RIGHT["residual"]})
    hand_in(tmp_path / ".ipynb_checkpoints", CHAPTER_2)
    submission = read_submission(tmp_path, {2: BOOK[2]})
    assert list(submission.answers) == ["residual"]
    assert submission.notes == ["2 copies of chapter 2: marked chapter 2.ipynb"]


def test_names_stay_text_and_stay_apart():
    for name in ["=1+1", "+1", "-1", "@x", " =1"]:
        assert inert(name) == f"'{name}"
    assert inert("\t=1\n\x1b[2J 你好") == r"\t=1\n\x1b[2J 你好"
    ids = [student_id(name) for name in ["a b", "a-b", "A-B", "[a]*", "..", "你", "好"]]
    assert len(set(ids)) == len(ids) and all(i.replace("-", "").isalnum() for i in ids)


@pytest.mark.marking
def test_each_course_has_a_secret_seed_that_the_handout_lacks(tmp_path):
    seeds = []
    for name in ("a", "b", "a"):
        course = Course(tmp_path / name, BOOK[2][1], seconds=5)
        seeds.append(json.loads((tmp_path / name / "marking.json").read_text())["seed"])
        assert f"seed={seeds[-1]}," in course.notebook("source").read_text()
    assert seeds[0] == seeds[2] != seeds[1] and 0 not in seeds


@pytest.mark.parametrize(
    "out, options, message",
    [
        ("class/marks", {}, "among the submissions"),
        ("notes", {}, "already exists"),
        ("marks", {"numbers": [99]}, "no chapter 99"),
        ("marks", {"numbers": [2], "seconds": 0}, "at least 1 second"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, out, options, message):
    hand_in(tmp_path / "class/empty", {})
    hand_in(tmp_path / "notes", {})
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message):
        mark_class(tmp_path / "class", tmp_path / out, **options)
    assert sorted(tmp_path.rglob("*")) == before


def test_no_cell_has_the_name_of_another_chapters_question():
    owners = {q.name: number for number, (_, questions) in BOOK.items() for q in questions}
    for number, (notebook, _) in BOOK.items():
        assert all(owners.get(cell.id, number) == number for cell in notebook.cells)
