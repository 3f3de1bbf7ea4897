"""The manual agrees with the library and with the recorded tables."""

import ast
import re

import pytest

from dspark_mini.cli import app
from dspark_mini.evaluation.records import recorded
from tools import ROOT, api, claims, results

MODULES = [p for p in (ROOT / "dspark_mini").rglob("[a-z]*.py") if p.parent.name != "cli"]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_results_page_is_what_the_tables_give():
    assert page(results.PAGE) == results.page_text(), "Out of step: run `make sync`."


@pytest.mark.parametrize(
    "ours, verdict", [(0.13, "reproduced"), (0.05, "partly"), (-0.01, "not at this scale")]
)
def test_verdicts(ours, verdict):
    assert claims.by_size(ours, theirs=0.16) == verdict


def test_a_claim_of_two_parts_needs_the_size_of_both():
    sinks, climbs = claims.by_size(0.09, 0.09), claims.by_size(0.05, 0.21)
    assert claims.by_parts(sinks, climbs) == "partly" == claims.by_parts(sinks, claims.NO)
    assert claims.by_parts(sinks, sinks) == "reproduced"


def test_the_readme_repeats_the_recorded_figures():
    lengths = recorded("table1").query("domain == 'mean' and temperature == 0.7").accepted_length
    races = [recorded(name).set_index("decoder") for name in ("race", "race_greedy")]
    columns = ["against_transformers", "speedup"]
    ratios = [ratio for race in races for ratio in race.loc["dspark-lookup, scheduled", columns]]
    for figure in [*map("{:.2f}".format, lengths), *map("{:.1f}x".format, ratios)]:
        assert figure in page("README.md")


def test_the_api_reference_has_what_the_pages_use():
    assert page(api.PAGE) == api.page_text(), "Out of step: run `make sync`."
    assert set(re.findall(r"automodule:: (\S+)", page(api.PAGE))) == set(api.documented())


def test_every_public_definition_has_a_docstring():
    undocumented = [
        f"{path.name}: {node.name}"
        for path in MODULES
        for node in ast.parse(page(path)).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        if not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_every_command_is_described():
    text = page("book/reference/commands.md")
    assert all(f"`{command.name}" in text for command in app.registered_commands)
