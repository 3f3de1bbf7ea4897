"""The committed notebooks: in step with the library, executed, and complete."""

import ast
import json
import re
from itertools import pairwise

import nbformat
import pytest

from dspark_mini.coursework import TASKS
from tools.notebooks import CHAPTERS, definition, origin, task_of

NOTEBOOKS = {path.stem: nbformat.read(path, as_version=4) for path in CHAPTERS}
NUMBERED = [name for name in NOTEBOOKS if name[0].isdigit()]

#: What each chapter builds in view.
CORE = {
    1: ["DecoderLayer", "plain_decode"],
    2: ["accept_prefix", "residual", "verify", "speculative_decode", "lookup", "NgramDrafter"],
    3: ["fork_at", "second_slot_acceptance"],
    4: ["make_block", "Backbone", "sample_in_parallel"],
    5: ["label_slots", "packing_mask", "packed_hidden", "draft_losses", "batch_losses"],
    6: ["MarkovHead", "sample_in_order", "RNNHead"],
    7: ["EagleLayer", "unrolled_hidden"],
    8: ["ConfidenceHead", "StaticThreshold", "calibration_error", "fit_temperatures"],
    9: ["rank", "throughput", "PrefixScheduler"],
    10: ["best_budget", "LossyGlobalSearch", "LossyDeeperFirst", "audit"],
    11: ["AsyncScheduler", "best_slots"],
    12: ["OnlineCosts"],
    13: ["Matches", "LookupHead", "LookupDrafter"],
}


def code_cells(name):
    return [cell for cell in NOTEBOOKS[name].cells if cell.cell_type == "code"]


def tagged(name, tag):
    return [cell for cell in code_cells(name) if tag in cell.metadata.get("tags", [])]


@pytest.mark.parametrize("name", NUMBERED)
def test_definition_cells_equal_the_library(name):
    cells = [cell for cell in code_cells(name) if origin(cell)]
    assert [origin(cell).split(".")[-1] for cell in cells] == CORE[int(name[:2])]
    for cell in cells:
        assert cell.source == definition(origin(cell)), "Out of step: run `make sync`."


@pytest.mark.parametrize("name", NUMBERED)
def test_nothing_is_imported_before_the_chapter_that_builds_it(name):
    code = "\n".join(cell.source for cell in code_cells(name))
    imports = re.findall(r"from dspark_mini\S* import (\([^)]*\)|.*)", code)
    unbuilt = {core for number, names in CORE.items() if number >= int(name[:2]) for core in names}
    assert not unbuilt & set(re.findall(r"\w+", " ".join(imports)))


@pytest.mark.parametrize("name", NUMBERED)
def test_each_definition_is_used_by_the_cells_below_it(name):
    aside = tagged(name, "solution") + tagged(name, "check")
    cells = [cell for cell in code_cells(name) if cell not in aside]
    for index, cell in enumerate(cells):
        if origin(cell):
            defined, below = origin(cell).split(".")[-1], cells[index + 1 :]
            assert any(re.search(rf"(?<![\w.`]){defined}\b", other.source) for other in below)


@pytest.mark.parametrize("name", NUMBERED)
def test_each_task_is_set_in_its_chapter_and_then_checked(name):
    cells = NOTEBOOKS[name].cells
    found = [(task_of(cell), cell, below) for cell, below in pairwise(cells) if task_of(cell)]
    wanted = [task.name for task in TASKS.values() if task.chapter == int(name[:2])]
    assert sorted(task.name for task, _, _ in found) == sorted(wanted)
    for task, cell, below in found:
        assert cell.metadata.task == below.metadata.task == task.name
        assert below.source == task.check, "Out of step: run `make sync`."
        assert task.origin or cell.source.endswith(task.stub), "Out of step: run `make sync`."


def nodes(name, kind):
    """The syntax nodes of one kind in a chapter's own cells, apart from its solutions."""
    aside = tagged(name, "solution") + tagged(name, "setup")
    trees = [ast.parse(c.source) for c in code_cells(name) if c not in aside and not origin(c)]
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


@pytest.mark.parametrize("name", NUMBERED)
def test_a_failed_claim_says_what_it_was(name):
    bare = [ast.unparse(node) for node in nodes(name, ast.Assert) if not node.msg]
    assert not bare, "Use lab.expect."


@pytest.mark.parametrize("name", ["intro", *NUMBERED])
def test_sampled_text_names_its_seed(name):
    for call in nodes(name, ast.Call):
        if getattr(call.func, "attr", None) in ("generate", "stream"):
            assert re.search(r"\bseed=|temperature=0\b(?!\.)", ast.unparse(call))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_chapter_prepares_just_the_drafters_that_it_loads(name):
    code = "\n".join(cell.source for cell in code_cells(name))
    prepared = re.findall(r'"(\w+)"', "".join(re.findall(r"lab\.prepare\(.*", code)))
    assert set(prepared) == set(re.findall(r'load_drafter\("(\w+)"', code)) - {"ngram"}


@pytest.mark.parametrize("name", NUMBERED)
def test_anatomy(name):
    assert [cell.source for cell in tagged(name, "setup")] == [code_cells(NUMBERED[0])[0].source]
    assert len(tagged(name, "solution")) == 3 and tagged(name, "live")
    assert not tagged(name, "skip-execution")
    assert 'type=\\"range\\"' in json.dumps(NOTEBOOKS[name])


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_outputs_are_from_one_clean_run(name):
    cells = code_cells(name)
    counts = [cell.execution_count for cell in cells]
    assert counts == list(range(1, len(cells) + 1)), "Run `make book TARGET=smollm2-135m`."
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert "jupyter.widget" not in json.dumps(outputs)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_figure_has_a_static_form(name):
    outputs = [output for cell in code_cells(name) for output in cell.outputs]
    figures = [
        o.data for o in outputs if "mathjax_ignore" in o.get("data", {}).get("text/html", "")
    ]
    assert figures and all("image/png" in data for data in figures), "Execute it with Chromium."


@pytest.mark.parametrize("name", NUMBERED)
def test_figures_come_with_their_numbers(name):
    assert '"numbers":' in json.dumps(NOTEBOOKS[name])
