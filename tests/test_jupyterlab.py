"""Notebooks and Formgrader in a real JupyterLab, driven in Chromium. Run by ``make test-lab``."""

import csv
import json
import os
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browsing import chromium
from tools import ROOT
from tools.marking.__main__ import mark_class
from tools.setup_cell import tagged
from tools.students import NO_ANSWER, student_edition

PATIENCE = 300  # seconds, for a busy machine
SCREENSHOTS = ROOT / "_build/screenshots"
pytestmark = pytest.mark.browser
browser = pytest.fixture(chromium, scope="module")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def submissions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("class")
    handout = nbformat.writes(student_edition(ROOT / "book/03_collisions.ipynb"))
    (folder / "written.ipynb").write_text(handout.replace(NO_ANSWER, "I think so.", 1))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, submissions):
    """The folder and address of a JupyterLab with no personal settings, in a folder of marks."""
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("marks")
    mark_class(submissions, folder, [3])
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "DSPARK_HOME"]
    environment = dict.fromkeys(places, str(home)) | {"DSPARK_TARGET": "qwen3-mini"}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",  # the default one asks the package index
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.news_url=None",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not list(home.glob("jpserver-*-open.html")):  # written once it is listening
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield folder, json.loads(next(home.glob("jpserver-*.json")).read_text())
        finally:
            process.terminate()


def visit(browser, server, path, height):
    _, info = server
    page = browser.new_page(viewport={"width": 1000, "height": height})
    page.route(lambda url: not url.startswith(info["url"]), lambda route: route.abort())
    page.goto(f"{info['url']}{path}?token={info['token']}")
    return page


def run_all(browser, server, name, *extra):
    """Open one of the book's notebooks, with ``extra`` cells, and choose Run All Cells."""
    folder, _ = server
    notebook = nbformat.read(ROOT / "book" / name, 4)
    notebook.cells += map(nbformat.v4.new_code_cell, [*extra, "print('The', 'end.')"])
    nbformat.write(notebook, folder / name)

    # JupyterLab draws only the cells that are in view, so the window is as tall as the notebook.
    page = visit(browser, server, f"doc/tree/{name}", height=16_000)
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status == 'idle'", timeout=PATIENCE * 1000)
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    failure = page.locator(".jp-OutputArea .ansi-red-fg")
    page.get_by_text("The end.").or_(failure).first.wait_for(timeout=PATIENCE * 1000)
    assert not failure.count(), page.locator(".jp-OutputArea", has=failure).all_inner_texts()

    cells = page.locator(".jp-Notebook .jp-Cell")
    expect(cells).to_have_count(len(notebook.cells))
    return list(zip(notebook.cells, cells.all(), strict=True))


@pytest.fixture(scope="module")
def chapter(browser, server):
    return run_all(
        browser,
        server,
        "03_collisions.ipynb",
        "explore(lambda n=2, k=0.25: f'{n} and {k} give {k / (n - 1)}', n=(1, 9), k=(0, 1, 0.05))",
    )


def test_a_widget_draws_at_once_and_responds(chapter):
    shown = next(shown for cell, shown in chapter if tagged(cell, "live"))
    picture = shown.locator(".jupyter-widgets img")
    expect(picture).to_be_visible()
    first = picture.get_attribute("src")
    shown.locator(".noUi-handle").first.press("PageUp")
    expect(picture).not_to_have_attribute("src", first)
    shown.screenshot(path=SCREENSHOTS / "widget.png")


def test_a_widget_starts_at_its_defaults_and_survives_an_error(chapter):
    _, shown = chapter[-2]
    expect(shown).to_contain_text("2 and 0.25 give 0.25")
    for key, text in [("ArrowLeft", "ZeroDivisionError"), ("End", "9 and 0.25 give 0.03125")]:
        shown.locator(".noUi-handle").first.press(key)
        expect(shown).to_contain_text(text)


def test_no_solution_or_its_output_shows_until_it_is_opened(chapter):
    solutions = [(cell, shown) for cell, shown in chapter if tagged(cell, "solution")]
    labels = {"Solution", "# @title Solution", "The solution's output"}
    for _, shown in solutions:
        lines = {line.strip() for line in shown.inner_text().splitlines()}
        assert {line for line in lines if any(map(str.isalpha, line))} <= labels
        assert not shown.locator("img:visible").count()

    _, experiment = solutions[-1]
    experiment.screenshot(path=SCREENSHOTS / "solution_closed.png")
    for opener in ("summary", ".jp-InputPlaceholder .jp-Placeholder-content"):
        before = experiment.inner_text()
        experiment.locator(opener).click()
        expect(experiment).not_to_have_text(before, use_inner_text=True)
    expect(experiment.locator("details > :not(summary)").first).to_be_visible()
    experiment.screenshot(path=SCREENSHOTS / "solution_open.png")


def test_the_playground_takes_the_readers_settings(browser, server):
    cells = run_all(browser, server, "playground.ipynb")
    shown = next(shown for cell, shown in cells if tagged(cell, "live"))
    expect(shown).to_contain_text("scheduler fixed, temperature 0.7, seed 0.")
    response = shown.locator(".widget-html-content > div").first
    first = response.text_content()
    shown.get_by_label("prompt").fill("What is 12 + 30?")
    shown.get_by_label("prompt").press("Enter")
    expect(response).not_to_have_text(first)

    shown.locator(".noUi-handle").first.press("Home")
    shown.get_by_label("scheduler").select_option("prefix")
    expect(shown).to_contain_text("scheduler prefix, temperature 0,", timeout=PATIENCE * 1000)
    for key in ("Home", "ArrowRight"):
        shown.locator(".stepper input").press(key)
    expect(shown.locator(".frame:visible")).to_contain_text("Round 2")
    shown.screenshot(path=SCREENSHOTS / "playground.png")

    shown.get_by_label("drafter").select_option("ngram")
    expect(shown).to_contain_text("needs a drafter with")
    shown.get_by_label("scheduler").select_option("default")
    expect(shown).to_contain_text("Drafter ngram, scheduler default")


def test_a_mark_typed_into_formgrader_reaches_the_csv(browser, server, submissions):
    folder, _ = server
    page = visit(browser, server, "lab/workspaces/marking", height=1200)
    page.get_by_role("menuitem", name="Nbgrader").click(timeout=PATIENCE * 1000)
    page.locator(".lm-Menu").get_by_text("Formgrader", exact=True).click()
    form = page.frame_locator("iframe")
    for link in ("Manual Grading", "coursework", "answers", "Submission #1"):
        form.get_by_role("link", name=link).click()
    expect(form.locator("input#written_3_3")).to_have_attribute("placeholder", "0")
    expect(form.locator("body")).to_contain_text("I think so.")
    with page.expect_response(lambda response: response.request.method == "PUT"):
        form.locator("input#written_3_1").fill("1.5")
        form.locator("input#written_3_1").blur()
    page.screenshot(path=SCREENSHOTS / "formgrader.png")

    mark_class(submissions, folder, [3])
    [row] = csv.DictReader((folder / "marks.csv").read_text("utf-8-sig").splitlines())
    assert (row["written_3_1"], row["total"], row["unmarked"]) == ("1.5", "1.5", "0")
