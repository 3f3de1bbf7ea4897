"""The setup cell, the address that it installs from, and the checks of the Colab rehearsal."""

import importlib.util
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import nbformat
import pytest
import yaml
from IPython.core.inputtransformer2 import TransformerManager
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from dspark_mini.model.loading import DEFAULT_TARGETS, TARGETS
from dspark_mini.prepare import MINUTES
from tools.address import set_address
from tools.colab import install_faults, unlike_colab
from tools.notebooks import CHAPTERS, sync
from tools.setup_cell import setup_source, tagged

CONFIG = "title: A book  # a comment\nsphinx:\n  recursive_update: true\n"
URL = "https://github.com/owner/name"
WHEEL = "dspark_mini-0.1.0-py3-none-any.whl"


@pytest.fixture
def root(tmp_path):
    """A project with no address, one chapter and a landing page."""
    (tmp_path / "book").mkdir()
    (tmp_path / "_config.yml").write_text(CONFIG)
    for name, tags in {"01_one": ["setup"], "intro": []}.items():
        cells = [new_markdown_cell("# Title"), new_code_cell("old = 1", metadata={"tags": tags})]
        nbformat.write(new_notebook(cells=cells), tmp_path / "book" / f"{name}.ipynb")
    return tmp_path


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def run_cell(root, monkeypatch):
    """Run the cell with stand-ins for pip and the library, and return the calls to pip."""
    monkeypatch.chdir(root)
    lab = SimpleNamespace(Lab=lambda *choices: SimpleNamespace(target=choices))
    monkeypatch.setitem(sys.modules, "dspark_mini.lab", lab)

    def run(installed=False, pip_works=True):
        calls, names = [], {}
        shell = SimpleNamespace(run_line_magic=lambda _, line: calls.append(line.format(**names)))
        names["get_ipython"] = lambda: shell
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda _: installed or (calls and pip_works))
            exec(TransformerManager().transform_cell(setup_source(root)), names)
        assert names["target"] == ("default", "")
        return calls

    return run


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_every_notebook_starts_with_the_setup_cell(path):
    first = next(cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert tagged(first, "setup") and first.source == setup_source(), "Run `make sync`."


def test_the_cell_prefers_the_library_then_a_wheel_then_the_repository(root, run_cell):
    set_address(URL, root=root)
    assert run_cell() == [f"install -q --no-deps git+{URL}@main"]
    (root / WHEEL).touch()
    (root / WHEEL.replace("0.1.0", "0.2.0").replace(".whl", " (1).whl")).touch()
    assert run_cell() == [f"install -q --no-deps {WHEEL}"]
    assert run_cell(installed=True) == []


def test_the_cell_stops_if_there_is_nothing_to_install_or_pip_fails(root, run_cell):
    with pytest.raises(RuntimeError, match="Upload the wheel"):
        run_cell()
    (root / WHEEL).touch()
    with pytest.raises(RuntimeError, match="Upload the wheel"):
        run_cell(pip_works=False)


def test_sync_replaces_the_cell_or_adds_a_hidden_one(root):
    for name, rest in {"01_one": [], "intro": ["old = 1"]}.items():
        path = root / "book" / f"{name}.ipynb"
        sync(path, root)
        sync(path, root)
        cells = nbformat.read(path, 4).cells
        assert [cell.source for cell in cells] == ["# Title", setup_source(root), *rest]
        assert tagged(cells[1], "remove-cell") == bool(rest)


def test_the_cell_passes_ruff_with_a_long_address(root):
    set_address(f"https://github.com/{'o' * 39}/{'n' * 60}", root=root)
    for check in (["check", "--select=E,F,I,B", "--ignore=E402"], ["format", "--check"]):
        options = ["--isolated", "--no-cache", "--line-length=100", root / "book"]
        subprocess.run([sys.executable, "-m", "ruff", *check, *options], check=True)


@pytest.mark.parametrize("url", [URL, f"{URL}/", f" {URL}.git\n", "git@github.com:owner/name.git"])
def test_the_address_reaches_the_buttons_and_every_notebook(root, url):
    set_address(url, "release/1.0", root)
    config = (root / "_config.yml").read_text()
    assert config.startswith(CONFIG)
    assert yaml.safe_load(config)["repository"] == {"url": URL, "branch": "release/1.0"}
    assert "colab_url" in yaml.safe_load(config)["launch_buttons"]
    for name in ("01_one", "intro"):
        cell = nbformat.read(root / "book" / f"{name}.ipynb", 4).cells[1]
        assert f'"git+{URL}@release/1.0"' in cell.source


def test_a_second_address_replaces_the_first_and_keeps_other_settings(root):
    (root / "_config.yml").write_text(f"launch_buttons:\n# why\n  thebe: true\n{CONFIG}".rstrip())
    set_address(URL, "1.10", root)
    once = files(root)
    set_address("https://github.com/other/place", "dev", root)
    assert not any(URL.encode() in content for content in files(root).values())
    set_address(URL, "1.10", root)
    assert files(root) == once
    config = yaml.safe_load((root / "_config.yml").read_text())
    assert config["launch_buttons"]["thebe"] and config["repository"]["branch"] == "1.10"


@pytest.mark.parametrize(
    ("url", "branch"),
    [
        ("", "main"),
        ("owner/name", "main"),
        ("https://github.com/owner", "main"),
        ("https://github.com/owner/.git", "main"),
        ("https://example.org/owner/name", "main"),
        ("https://token@github.com/owner/name", "main"),
        (f"{URL}/tree/main", "main"),
        (f'{URL}"', "main"),
        (URL, ""),
        (URL, "my branch"),
    ],
)
def test_a_bad_address_changes_nothing(root, url, branch):
    before = files(root)
    with pytest.raises(ValueError, match="Expected"):
        set_address(url, branch, root)
    assert files(root) == before


def test_the_rehearsal_notices_any_change_but_the_librarys_arrival():
    before = {"numpy": "2.1.3", "torch": "2.11.0"}
    assert install_faults(before, before | {"dspark-mini": "0.1.0"}) == []
    assert install_faults(before, {"numpy": "2.1.4", "torch": "2.11.0", "rich": "1"}) == [
        "numpy went from 2.1.3 to 2.1.4",
        "rich went from absent to 1",
        "the setup cell did not install the library",
    ]


def test_the_rehearsal_refuses_other_versions():
    versions = {"python": "3.12.1", "numpy": "2.10.0", "huggingface-hub": "1.27.3"}
    differences = unlike_colab(versions)
    assert {"python is 3.12.1, not 3.13", "numpy is 2.10.0, not 2.1"} < set(differences)
    assert "torch is absent, not 2.11" in differences
    assert not any("huggingface" in difference for difference in differences)


def test_the_form_offers_known_targets_and_says_what_each_costs():
    choices = json.loads(re.search(r"# @param (\[.*\])", setup_source())[1])
    assert {*DEFAULT_TARGETS.values(), "default"} <= set(choices) <= {*TARGETS, "default"}
    for name in set(choices) - {"default"}:
        assert re.search(rf"# @markdown - `{name}` .*download", setup_source())
    assert f"about {MINUTES:g} minutes" in setup_source()
