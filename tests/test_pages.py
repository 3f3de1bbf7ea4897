"""The built book, in Chromium. Run by ``make test-book``."""

from pathlib import Path

import pytest

from tests.browsing import chromium
from tools.pdf import pages, print_book

ROOT = Path(__file__).parent.parent
SOURCES = sorted([*ROOT.glob("book/*.ipynb"), *ROOT.glob("book/reference/*.md")])
pytestmark = pytest.mark.browser
browser = pytest.fixture(chromium, scope="module")


def address(source):
    return (ROOT / "_build/html" / source).with_suffix(".html").as_uri()


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_page(browser, source):
    page, outside, errors = browser.new_page(), [], []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith("file:"), refuse)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.goto(address(source.relative_to(ROOT)))

    formulas = page.locator("article .math").count()
    assert formulas or not source.stem[0].isdigit()
    if formulas:
        page.locator("article .math mjx-container").nth(formulas - 1).wait_for(state="attached")
    assert page.locator("[data-mjx-error], mjx-merror").count() == 0

    steppers = page.locator(".stepper").all()
    assert steppers or source.suffix == ".md"
    for stepper in steppers:
        label = stepper.locator("label").inner_text().strip()
        assert label not in ("", "Frame", "Drag")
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


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_no_figure_frame_or_table_is_cut_off_on_a_phone(browser, source):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto(address(source.relative_to(ROOT)))
    page.locator(".frame").evaluate_all("frames => frames.forEach(frame => frame.hidden = false)")
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    cut_off = page.locator(".cell_output .mathjax_ignore[style], article .table").evaluate_all(
        "all => all.map(e => [e.scrollWidth - e.clientWidth, e.getBoundingClientRect().right - 390,"
        " e.innerText.slice(0, 80)]).filter(([inside, outside]) => inside > 1 || outside > 0)"
    )
    assert cut_off == []
    page.close()


def test_the_race_replays_and_ends_with_the_same_text_in_both_lanes(browser):
    page = browser.new_page(reduced_motion="reduce")
    page.goto(address("book/intro"))
    time, unwritten = page.locator(".race input"), page.locator(".race [data-ms][style*=color]")
    opening = unwritten.count()
    time.press("Home")
    assert unwritten.count() > opening > 0
    page.get_by_role("button", name="Replay").click()
    page.wait_for_function("time => time.value == time.max", arg=time.element_handle())
    assert unwritten.count() == 0
    plain, dspark = page.locator(".race .lane > :last-child").all_inner_texts()
    assert plain == dspark
    page.close()


def test_a_search_for_a_term_finds_the_glossary_first(browser):
    page = browser.new_page()
    page.goto(f"{address('search')}?q=STS")
    assert "notation" in page.locator("ul.search li a").first.get_attribute("href")
    page.close()


def test_the_pdf_has_every_page_and_figure(browser, tmp_path):
    print_book(browser, built := ROOT / "_build/html", out := tmp_path / "book.pdf")
    printed, charts = out.read_bytes(), sum(html.count("<img") > 0 for _, html in pages(built))
    assert printed.count(b"/Type /Page\n") > 4 * len(pages(built))
    assert printed.count(b"/Subtype /Image") > 2 * charts
