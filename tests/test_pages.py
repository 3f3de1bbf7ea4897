"""The built book, in Chromium. Run by ``make test-book``."""

from pathlib import Path

import pytest

from tests.browsing import chromium

ROOT = Path(__file__).parent.parent
SOURCES = sorted([*ROOT.glob("book/*.ipynb"), *ROOT.glob("book/reference/*.md")])
pytestmark = pytest.mark.browser
browser = pytest.fixture(chromium, scope="module")


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_page(browser, source):
    page, outside, errors = browser.new_page(), [], []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith("file:"), refuse)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.goto((ROOT / "_build/html" / source.relative_to(ROOT)).with_suffix(".html").as_uri())

    formulas = page.locator("article .math").count()
    assert formulas or not source.stem[0].isdigit()
    if formulas:
        page.locator("article .math mjx-container").nth(formulas - 1).wait_for(state="attached")
    assert page.locator("[data-mjx-error], mjx-merror").count() == 0

    steppers = page.locator(".stepper").all()
    assert steppers or source.suffix == ".md"
    for stepper in steppers:
        pictures = []
        for key in ("Home", "ArrowRight"):
            stepper.locator("input").press(key)
            pictures.append(
                stepper.locator(".frame:visible > :not(:first-child)").last.screenshot()
            )
        assert pictures[0] != pictures[1]

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert outside == []
    assert [error for error in errors if "THEBE_JS_URL" not in error] == []  # the theme's own slip
    page.close()
