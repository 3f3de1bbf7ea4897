"""nbgrader's gradebook as a CSV file, with a row for each student."""

import csv
import re

import nbformat
from nbgrader.api import Gradebook

from tools.marking.course import ASSIGNMENT, NOTEBOOK, student_id

#: Why an answer that was attempted can earn nothing.
REASONS = ("wrong", "broken", "borrowed", "out of time")


def inert(text):
    """Text that neither a spreadsheet nor a terminal will act on."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return re.sub(r"^(?=\s*[-=+@])", "'", text)


def row(course, gradebook, name, submission):
    """One student's marks. A written answer's is blank until a person gives it."""
    student, notes = student_id(name), list(submission.notes)
    marks = dict.fromkeys((question.name for question in course.questions), None)
    if course.notebook("autograded", student).exists():
        for grade in gradebook.find_submission_notebook(NOTEBOOK, ASSIGNMENT, student).grades:
            if grade.manual_score is not None or grade.auto_score is not None:
                marks[grade.name] = grade.score
            if grade.manual_score is not None and grade.needs_manual_grade:
                notes.append(f"{grade.name}: marked by hand before the latest submission")
        for cell in nbformat.read(course.notebook("autograded", student), as_version=4).cells:
            for output in cell.get("outputs", []):
                if (reason := output.get("evalue", "").partition("\n")[0]) in REASONS:
                    notes.append(f"{cell.metadata.nbgrader.grade_id}: {reason}")
    else:
        notes.append("nbgrader could not run this submission")

    given = [mark for mark in marks.values() if mark is not None]
    return {
        "student": inert(name),
        "total": f"{sum(given):g}",
        "out_of": sum(question.points for question in course.questions),
        "unmarked": len(marks) - len(given),
        **{question: "" if mark is None else f"{mark:g}" for question, mark in marks.items()},
        "notes": inert("; ".join(notes)),
    }


def write_sheet(course, submissions):
    """Write ``marks.csv`` for ``{student's name: submission}``, and return its rows."""
    with Gradebook(f"sqlite:///{course.folder / 'gradebook.db'}", "dspark-mini") as gradebook:
        rows = [row(course, gradebook, *student) for student in submissions.items()]
    # Quoted, since a spreadsheet may also split at semicolons. Excel needs the byte order mark.
    with open(course.folder / "marks.csv", "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(rows)
    return rows
