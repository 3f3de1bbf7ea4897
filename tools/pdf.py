"""Print the built book as one PDF, with Chromium: ``make pdf``."""

import sys
from pathlib import Path

import yaml

from dspark_mini import __version__
from dspark_mini.storage import atomic
from tools import ROOT
from tools.browser import chromium

HERE = Path(__file__).parent
FOOTER = (
    '<div style="width:100%;text-align:center;font:8px sans-serif;color:#616e7c">'
    '<span class="pageNumber"></span></div>'
)


def pages(built):
    """The name and HTML of each page, in the order of the table of contents."""
    toc = yaml.safe_load((ROOT / "_toc.yml").read_text(encoding="utf-8"))
    names = [toc["root"], *(entry["file"] for part in toc["parts"] for entry in part["chapters"])]
    return [(name, (built / f"{name}.html").read_text(encoding="utf-8")) for name in names]


def print_book(browser, built, out):
    """Join the pages inside the first chapter's, which has the styles and MathJax, and print it."""
    page, parts = browser.new_page(color_scheme="light", reduced_motion="reduce"), pages(built)
    page.goto((built / f"{parts[1][0]}.html").resolve().as_uri())
    page.add_style_tag(path=HERE / "pdf.css")
    page.evaluate((HERE / "pdf.js").read_text(encoding="utf-8"), [parts, __version__])
    margins = {"top": "16mm", "bottom": "18mm", "left": "18mm", "right": "18mm"}
    frame = {"header_template": "<span></span>", "footer_template": FOOTER}
    with atomic(out) as scratch:
        page.pdf(
            path=scratch,
            format="A4",
            margin=margins,
            print_background=True,
            outline=True,
            tagged=True,
            display_header_footer=True,
            **frame,
        )
    page.close()


if __name__ == "__main__":
    with chromium() as running:
        print_book(running, ROOT / "_build/html", Path(sys.argv[1]))
    print(f"Wrote {sys.argv[1]}.")
