"""Give each HTML output of the notebooks a picture and a text, for viewers that show no HTML."""

import base64
import sys
from pathlib import Path

import nbformat

from dspark_mini.viz.images import compact_png
from tools import ROOT
from tools.browser import chromium, find_chromium

WIDTH, SCALE = 580, 1.6
PAGE = """<style>
body {{ margin: 0 }} .control, summary {{ display: none !important }}
pre {{ white-space: pre-wrap }}
table {{ border-collapse: collapse }} .mathjax_ignore {{ border: 0 !important }}
</style><main>{}</main>"""


def html_outputs(notebook):
    """Each cell with each of its outputs that is HTML."""
    pairs = ((cell, output) for cell in notebook.cells for output in cell.get("outputs", []))
    return [(cell, output) for cell, output in pairs if "text/html" in output.get("data", {})]


def add_static_forms(notebook, page):
    """A slider is drawn at the frame on which it opens. Printed text gets no picture."""
    for _, output in html_outputs(notebook):
        html = output.data["text/html"]
        page.set_content(PAGE.format(html.replace("<details>", "<details open>")))
        output.data["text/plain"] = page.inner_text("main").strip()
        if page.locator("img, table, .mathjax_ignore").count():
            picture = compact_png(page.locator("main").screenshot())
            output.data["image/png"] = base64.b64encode(picture).decode()
            output.metadata["image/png"] = {"width": WIDTH}


def new_page(browser):
    """A page that runs no script and fetches nothing."""
    size = {"width": WIDTH, "height": 900}
    return browser.new_page(
        viewport=size, device_scale_factor=SCALE, java_script_enabled=False, offline=True
    )


def main(paths):
    if not find_chromium():
        return print("Without chromium on the PATH, the outputs stay HTML only.", file=sys.stderr)
    with chromium() as browser:
        page = new_page(browser)
        for path in paths:
            notebook = nbformat.read(path, as_version=4)
            add_static_forms(notebook, page)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or sorted(ROOT.glob("book/*.ipynb")))
