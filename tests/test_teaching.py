"""Student notebooks, and the running times in the teaching guide."""

import inspect
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from dspark_mini.coursework import TASKS
from tools import ROOT
from tools.chapter_times import END, GUIDE, START, TIMES, guide_text, markdown_table, measure
from tools.notebooks import CHAPTERS, sync, task_of
from tools.questions import PAGE, chapter_of, page_text, questions
from tools.setup_cell import tagged
from tools.students import NO_ANSWER, write_students


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    folder = tmp_path_factory.mktemp("class") / "week one"
    subprocess.run([sys.executable, "-m", "tools.students", folder], cwd=ROOT, check=True)
    return folder


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_students_get_stubs_and_no_solutions_or_outputs(students, path):
    ours, theirs = nbformat.read(path, 4), nbformat.read(students / path.name, 4)
    nbformat.validate(theirs)
    kept = [cell for cell in ours.cells if not tagged(cell, "solution")]
    wanted = [task.stub if (task := task_of(cell)) else cell.source for cell in kept]
    added = ("about-", "written_", "how-to-work")
    assert [cell.source for cell in theirs.cells if not cell.id.startswith(added)] == wanted
    assert not any(cell.get("outputs") for cell in theirs.cells)

    text = "\n".join(cell.source for cell in theirs.cells)
    for task in filter(None, map(task_of, ours.cells)):
        assert all(f"</summary>\n\n{hint}\n\n</details>" in text for hint in task.hints)
        assert inspect.getsource(task.reference).strip() not in text
    for question in questions(ours, chapter_of(path)):
        assert question.task or question.reference[:80] not in text


@pytest.mark.parametrize("path", list(filter(chapter_of, CHAPTERS)), ids=lambda path: path.stem)
def test_each_written_question_has_an_answer_cell_and_a_reference(students, path):
    number, cells = chapter_of(path), nbformat.read(students / path.name, 4).cells
    written = [q for q in questions(nbformat.read(path, 4), number) if not q.task]
    assert [(q.name, q.points) for q in written] == [
        (f"written_{number}_1", 2),
        (f"written_{number}_3", 4),
    ]
    ids = [cell.id for cell in cells]
    for question in written:
        assert question.reference and "<details>" not in question.reference
        assert question.text in cells[ids.index(f"about-{question.name}") - 1].source
        assert cells[ids.index(question.name)].source == NO_ANSWER


def test_no_student_cell_needs_a_name_from_a_solution(students):
    undefined_names = ["check", "--isolated", "--no-cache", "--select=F821", students]
    subprocess.run([sys.executable, "-m", "ruff", *undefined_names], check=True)


@pytest.mark.parametrize("name", ["02_exact_guessing.ipynb", "09_scheduling.ipynb"])
def test_run_all_works_with_nothing_answered(students, monkeypatch, name):
    monkeypatch.setenv("DSPARK_TARGET", "qwen3-mini")
    notebook = nbformat.read(students / name, 4)
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=students)
    checks = [cell for cell in notebook.cells if tagged(cell, "check")]
    printed = ["".join(output.text for output in cell.outputs) for cell in checks]
    assert len(printed) > 1 and all("not attempted yet" in text for text in printed)
    assert "the library's code" in printed[0]
    assert measure(notebook)["target"] == "qwen3-mini"


def test_students_work_is_never_overwritten(tmp_path):
    work = tmp_path / CHAPTERS[0].name
    work.write_text("my answers")
    for place in (tmp_path, work):
        with pytest.raises(ValueError, match="already exists"):
            write_students(CHAPTERS, place)
    assert list(tmp_path.iterdir()) == [work] and work.read_text() == "my answers"


@pytest.mark.parametrize(
    "cell",
    [
        new_markdown_cell("<details>\n<summary>Solution</summary>"),
        new_code_cell("# @title Solution"),
    ],
)
def test_an_untagged_solution_stops_the_command(tmp_path, cell):
    nbformat.write(new_notebook(cells=[cell]), tmp_path / "leaky.ipynb")
    with pytest.raises(ValueError, match="leaky.ipynb .* lacks the tag"):
        write_students([CHAPTERS[0], tmp_path / "leaky.ipynb"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def executed(target="small", last_second=12):
    """A notebook whose setup cell took 2.5 s, and whose other cell started at second 5."""

    def stamps(start, end):
        times = {"iopub.status.busy": start, "iopub.status.idle": end}
        return {"execution": {key: f"2027-01-01T00:00:{t:09.6f}Z" for key, t in times.items()}}

    line = new_output("stream", text=f"Target: {target}, float32, on CPU, 2 threads\n")
    setup = new_code_cell("lab", metadata=stamps(0, 2.5) | {"tags": ["setup"]}, outputs=[line])
    return new_notebook(cells=[setup, new_code_cell("x", metadata=stamps(5, last_second))])


def test_sync_records_the_latest_run_of_each_chapter_and_target(tmp_path):
    for name, text in {"_config.yml": "title: A", GUIDE: f"a\n{START}\nold\n{END}\nb\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / TIMES).parent.mkdir(parents=True)
    for name, notebook in [
        ("book/01_a", executed(last_second=50)),
        ("book/01_a", executed()),
        ("book/01_a", executed("tiny", last_second=5.5)),
        ("book/10_b", executed(last_second=22.5)),
        ("10_b", executed(last_second=40)),  # a copy, outside the book
    ]:
        path = tmp_path / f"{name}.ipynb"
        nbformat.write(notebook, path)
        sync(path, tmp_path)
        sync(path, tmp_path)
        assert "iopub" not in path.read_text(encoding="utf-8")

    assert pd.read_csv(tmp_path / TIMES).seconds.tolist() == [9.5, 20, 3]
    table = markdown_table(tmp_path)
    assert table.splitlines() == [
        "| Chapter | `small` in float32 (CPU, 2 threads) | `tiny` in float32 (CPU, 2 threads) |",
        "| --- | --- | --- |",
        "| [1](../01_a.ipynb) | 10 s | 3 s |",
        "| [10](../10_b.ipynb) | 20 s | not run |",
    ]
    assert guide_text(tmp_path) == f"a\n{START}\n\n{table}\n\n{END}\nb\n"


def test_a_run_that_failed_or_stopped_has_no_time():
    failed, stopped = executed(), executed()
    failed.cells[1].outputs = [new_output("error", ename="E", evalue="", traceback=[])]
    del stopped.cells[1].metadata["execution"]
    assert measure(failed) is None and measure(stopped) is None


def test_the_guide_shows_the_recorded_times():
    assert (ROOT / GUIDE).read_text(encoding="utf-8") == guide_text(), "Run `make sync`."


def test_the_manual_lists_what_the_chapters_set():
    text = PAGE.read_text(encoding="utf-8")
    assert text == page_text(), "Run `make sync`."
    assert all(f"`{name}` ({task.points})" in text for name, task in TASKS.items())
