"""Write every chart, diagram and table of the book as a file, for lectures: ``make figures``.

A file is named for its chapter and section, and a slider gives one for each frame.
``captions.csv`` says what each shows, and where it was measured.
"""

import base64
import re
import sys
from html import unescape
from pathlib import Path

import nbformat
import pandas as pd

from dspark_mini import DSparkError
from dspark_mini.evaluation.records import write_table
from dspark_mini.storage import atomic, require_unused
from tools import ROOT
from tools.setup_cell import tagged

IMAGE = re.compile(r'<img src="data:image/(png|svg)(?:\+xml)?;base64,([^"]+)" alt="([^"]*)"')
#: A caption, or the title of the frame on which a slider opens.
NOTE = re.compile(r'(?<! hidden>)<div class="note"[^>]*>(.*?)</div>')


def slug(heading):
    return "-".join(re.findall(r"[a-z0-9]+", heading.lower().replace("'", ""))[:8])


def pictures(output):
    """The suffix, bytes and caption of each image in an output, or else of its static form."""
    html, static = output.data.get("text/html", ""), output.data.get("image/png")
    found = [(kind, data, unescape(alt)) for kind, data, alt in IMAGE.findall(html)]
    notes = [unescape(re.sub("<[^>]*>", "", note)) for note in NOTE.findall(html)]
    if static and not found:  # tokens, or a table
        found = [("png", static, " ".join(notes))]
    footer = [note for note in notes[-1:] if not any(note in alt for _, _, alt in found)]
    return [(kind, base64.b64decode(data), ". ".join([alt, *footer])) for kind, data, alt in found]


def figures(path):
    """The file name, bytes and caption of each figure in a notebook, apart from its solutions."""
    heading, count = "", 0
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "markdown":
            heading = [heading, *re.findall(r"^#+ (?:\d+\. )?(.*)", cell.source, re.MULTILINE)][-1]
        for output in [] if tagged(cell, "solution") else cell.get("outputs", []):
            if frames := pictures(output) if "data" in output else []:
                count += 1
                name = f"{path.stem.split('_')[0]}-{count:02}-{slug(heading)}"
                for number, (kind, data, caption) in enumerate(frames, 1):
                    yield f"{name}{f'-{number}' * (len(frames) > 1)}.{kind}", data, caption


def write_figures(out, notebooks):
    """Fill the new folder ``out``, and return how many figures there were."""
    require_unused(out)
    found = [figure for path in notebooks for figure in figures(path)]
    with atomic(out) as scratch:
        scratch.mkdir()
        for name, data, _ in found:
            (scratch / name).write_bytes(data)
        captions = [(name, caption) for name, _, caption in found]
        write_table(scratch / "captions.csv", pd.DataFrame(captions, columns=["file", "caption"]))
    return len(found)


if __name__ == "__main__":
    try:
        count = write_figures(Path(sys.argv[1]), sorted(ROOT.glob("book/*.ipynb")))
    except DSparkError as error:
        sys.exit(str(error))
    print(f"Wrote {count} figures to {sys.argv[1]}.")
