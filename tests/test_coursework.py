"""The checks pass every right answer and no wrong one, and a notebook runs the reader's code."""

import re

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

from dspark_mini import DSparkError
from dspark_mini.coursework import TASKS
from dspark_mini.coursework.workbook import Workbook
from dspark_mini.lab import check
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.asynchronous import AsyncScheduler
from dspark_mini.verify import Draft
from tests import answers
from tests.answers import MISTAKES, built, edited, stub
from tools import ROOT
from tools.notebooks import task_of
from tools.setup_cell import tagged

ASSIGNMENTS = [name for name, task in TASKS.items() if task.origin]
EXERCISES = [name for name in TASKS if name not in ASSIGNMENTS]


@pytest.mark.parametrize("name", TASKS)
def test_the_reference_passes_and_the_stub_is_unanswered(name):
    task = TASKS[name]
    assert task.grade(task.reference, seed=1).status == "passed"
    assert task.grade(stub(name)).status == "unanswered"
    assert max(map(len, task.stub.splitlines())) <= 100


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_a_differently_written_answer_passes(name):
    assert TASKS[name].hints
    for seed in (0, 1):
        verdict = TASKS[name].grade(getattr(answers, name), seed)
        assert verdict, verdict.message


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_a_constant_and_plausible_mistakes_fail(name):
    assert len(MISTAKES[name]) >= 4
    for mistake in MISTAKES[name]:
        verdict = TASKS[name].grade(edited(getattr(answers, name), *mistake))
        assert verdict.status in ("wrong", "broken"), mistake
        assert "NameError" not in verdict.message and len(verdict.message) < 2000


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("verify", " * (accepted < lengths)[:, None]", ""),
        (
            "sample_in_order",
            "choices.append(choice)",
            "choices.append(choice); probs[-1] = sampler.probs(slot_logits)",
        ),
    ],
)
def test_a_silent_bias_in_the_librarys_own_code_is_caught(name, old, new):
    assert TASKS[name].grade(edited(TASKS[name].reference, old, new)).status == "wrong"


def test_a_failure_shows_the_smallest_input_and_both_results():
    lines = TASKS["expected_gain"].grade(lambda rates: 2.3).message.splitlines()
    shown = dict(line.strip().split(": ") for line in lines[1:])
    first, second = eval(shown["rates"])
    assert float(shown["expected"]) == pytest.approx(1 + first + first * second)
    assert shown["got"] == "2.3"


@pytest.mark.parametrize("name", EXERCISES)
def test_an_exercise_takes_any_container_and_no_constant(name):
    task, results = TASKS[name], []

    def recording(*arguments):
        results.append(task.reference(*arguments))
        return results[-1]

    assert task.grade(recording) and not task.grade(lambda *arguments: 2.3)
    if name != "better_q":  # which has no input
        assert not task.grade(lambda *arguments: results[0])
    if not hasattr(results[0], "choose"):
        for convert in (np.asarray, torch.as_tensor, lambda x: np.asarray(x).tolist()):
            assert task.grade(lambda *arguments, to=convert: to(task.reference(*arguments)))


def test_an_open_question_takes_any_valid_answer():
    pairs = {(0.9, 0.1): True, (0.71, 0.29): True, (0.7, 0.3): False, (5, 0): False, (2, -1): False}
    assert {q: bool(TASKS["better_q"].grade(lambda q=q: q)) for q in pairs} == pairs
    top_lengths = TASKS["top_lengths"]
    assert top_lengths.grade(lambda c, n: top_lengths.reference(c[::-1], n)[::-1], cases=200)
    assert not top_lengths.grade(lambda c, n: top_lengths.reference(c[:, ::-1], n))
    assert not TASKS["eager_scheduler"].grade(AsyncScheduler)


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        (0.7, torch.tensor(0.7), True),
        (np.array([3, 1, 1]), [3, 1, 1], True),
        ([torch.tensor(2.0), 1.5], (2, 1.5), True),
        ({"a": [1.0]}, {"a": torch.ones(1)}, True),
        ("cat", "cat", True),
        ("0.7", 0.7, False),
        (0.5, [0.5, 0.5], False),
        (float("nan"), 0.7, False),
        (11_796_481, 11_796_480, False),
        (None, 0.7, False),
    ],
)
def test_check_compares_values_and_not_containers(answer, expected, right):
    assert check(answer, expected) is right


def verdicts(verify):
    """What a verifier makes of two guesses that the target rules out."""
    return verify(Draft.certain([[1, 1]]), torch.eye(2)[[0, 0, 0]], Sampler(seed=0))


def test_a_right_answer_runs_below_and_returns_tensors(capsys):
    book = Workbook()
    accepted, token = verdicts(book.use("verify", answers.verify))
    assert (accepted.dtype, accepted.tolist(), token.tolist()) == (torch.long, [0], [0])
    assert "run your code" in capsys.readouterr().out


def test_the_library_stands_in_and_calls_the_readers_wrong_answer():
    book = Workbook()
    book.use("accept_prefix", lambda p, q, u: [p.shape[1]] * len(p))
    verify = book.use("verify", stub("verify"))
    assert verdicts(verify)[0] == 2
    assert book.whose_code().endswith("your wrong accept_prefix; the library's verify.")
    book.use("accept_prefix", answers.accept_prefix)
    assert verdicts(verify)[0] == 0
    book.use("verify", verify)  # running the check again must not credit the reader
    assert book.authors["verify"] == "the library's"


@pytest.mark.parametrize("body", ["1 / 0", "None", "'two'", "[-1] * len(p)", "p[:, 0] + 0.01", "p"])
def test_the_library_stands_in_for_what_cannot_run(body):
    book = Workbook()
    book.use("accept_prefix", built("answer", f"answer = lambda p, q, u: {body}"))
    assert book.authors == {"accept_prefix": "the library's"}


def test_an_answer_that_fails_later_hands_over_and_says_so(capsys):
    book = Workbook()
    residual = book.use("residual", answers.residual)  # NumPy has no bfloat16
    p = torch.tensor([[0.5, 0.5]], dtype=torch.bfloat16)
    assert residual(p, p[:, :1], torch.tensor([[0]])).tolist() == [[0, 0.5]]
    assert "From here on" in capsys.readouterr().out and "library's residual" in book.whose_code()


def test_a_mistake_is_charged_to_one_assignment_only():
    scheduler = edited(answers.PrefixScheduler, "break", "break")
    scope = scheduler.choose.__globals__
    scope["rank"] = broken = stub("rank")
    assert TASKS["PrefixScheduler"].grade(scheduler) and scope["rank"] is broken


def test_a_failed_claim_stops_only_the_books_own_code(capsys):
    book = Workbook()
    assert book.use("rank", TASKS["rank"].reference) is TASKS["rank"].reference
    with pytest.raises(AssertionError, match="Two is three"):
        book.expect(False, "Two is three.")
    book.use("throughput", answers.throughput)
    book.expect(False, "Two is three.")
    assert "Two is three. This notebook is running" in capsys.readouterr().out


def test_grading_is_silent_and_leaves_the_global_random_state(capsys):
    before = torch.get_rng_state()
    TASKS["MarkovHead"].grade(answers.MarkovHead)
    assert torch.equal(before, torch.get_rng_state()) and not capsys.readouterr().out
    with pytest.raises(DSparkError, match="no task 'verfy'"):
        Workbook().grade("verfy", None)


def test_chapter_2_runs_to_its_end_on_a_verifier_that_accepts_everything(monkeypatch):
    monkeypatch.setenv("DSPARK_TARGET", "qwen3-mini")
    notebook = nbformat.read(ROOT / "book/02_exact_guessing.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not tagged(cell, "solution")]
    for cell in notebook.cells:
        if (task := task_of(cell)) and task.name != "verify":
            cell.source = task.stub
        elif task:
            cell.source = re.sub(r"accepted = accept_prefix.*", "accepted = lengths", cell.source)
    NotebookClient(notebook, kernel_name="python3").execute()

    [board] = [cell.outputs[-1] for cell in notebook.cells if "lab.scoreboard" in cell.source]
    text = " ".join(re.sub(r"<[^>]*>", " ", board.data["text/html"]).split())
    [length] = re.findall(r"n-gram, our loop \* (\d\.\d\d)", text)
    assert float(length) > 3  # a right verifier gets about 1.4
    assert "your wrong verify" in text
