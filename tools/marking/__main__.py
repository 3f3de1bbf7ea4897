"""Turn a folder of submissions into a CSV of marks. This runs the students' code."""

import argparse
from importlib.util import find_spec
from pathlib import Path

import nbformat

from tools.marking.submission import is_clutter, read_submission
from tools.notebooks import CHAPTERS
from tools.questions import chapter_of, questions
from tools.students import student_edition

SECONDS = 60


def set_chapters(numbers):
    """``{number: (the handout's notebook, its questions)}``, for those chapters or for all."""
    paths = {chapter_of(path): path for path in CHAPTERS if chapter_of(path)}
    if unknown := set(numbers) - set(paths):
        raise ValueError(f"There is no chapter {min(unknown)}. They run from 1 to {max(paths)}.")
    return {
        number: (student_edition(path), questions(nbformat.read(path, as_version=4), number))
        for number, path in paths.items()
        if number in numbers or not numbers
    }


def mark_class(folder, out, numbers=(), seconds=SECONDS, seed=None):
    """Mark each folder or notebook in ``folder`` as one student, into the course ``out``."""
    if not find_spec("nbgrader"):
        raise ValueError('Marking needs nbgrader. Install it with: pip install -e ".[marking]"')
    from tools.marking.course import Course, student_id
    from tools.marking.sheet import inert, write_sheet

    if seconds < 1 or (seed or 0) < 0:
        raise ValueError("The time limit must be at least 1 second, and a seed at least 0.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{out} is among the submissions. Put the marks somewhere else.")
    chapters, submissions = set_chapters(numbers), {}
    for path in sorted(folder.iterdir()):
        if not is_clutter(path.relative_to(folder)):
            name = path.name.removesuffix(".ipynb")
            if name in submissions:
                raise ValueError(f"{inert(name)} has both a folder and a notebook. Keep one.")
            submissions[name] = read_submission(path, chapters)
    if not submissions:
        raise ValueError(f"{folder} is empty. It should hold a folder for each student.")

    course = Course(out, [q for _, asked in chapters.values() for q in asked], seconds, seed)
    for count, (name, submission) in enumerate(submissions.items(), 1):
        print(f"{count}/{len(submissions)} {inert(name)}", flush=True)
        course.mark(student_id(name), submission)
    rows = write_sheet(course, submissions)
    print(f"Wrote {out / 'marks.csv'}.")
    if waiting := sum(row["unmarked"] for row in rows):
        print(f"Answers left for you to mark: {waiting}. Use Formgrader, then run this again.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.marking", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a folder or a notebook for each student")
    parser.add_argument("out", type=Path, help="a new folder, or that of an earlier run")
    parser.add_argument("--chapters", type=int, nargs="*", default=(), help="default: all")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for each answer")
    parser.add_argument("--seed", type=int, help="for the tests' inputs; default: a secret one")
    given = parser.parse_args()
    try:
        folders = given.folder.expanduser(), given.out.expanduser()
        mark_class(*folders, given.chapters, given.seconds, given.seed)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from None
