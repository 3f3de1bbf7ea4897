"""The numbers in a committed notebook's outputs, and the sentences that rest on them."""

import re
from functools import cache
from html import unescape

import nbformat
import pandas as pd

from tools.notebooks import CHAPTERS

#: The chapter, the words of the claim, and a function of a ``Page`` that asserts it.
CLAIMS = []
NUMBER = r"([-+]?[\d.]*\d(?:e-\d+)?)"


def claim(chapter, words):
    """Tie the decorated check to the prose that says ``words``."""
    return lambda check: CLAIMS.append((chapter, words, check))


class Page:
    """A notebook as it is published. Its methods take the id of a cell."""

    def __init__(self, path):
        cells = nbformat.read(path, as_version=4).cells
        self.prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        self.outputs = {cell.id: cell.get("outputs", []) for cell in cells}

    def _figure(self, cell):
        (output,) = [output for output in self.outputs[cell] if "data" in output]
        return output

    def table(self, cell, keys=1):
        """The number that opens each entry of a table, indexed by its first ``keys`` columns."""
        rows = re.findall(r"(?s)<tr.*?</tr>", self._figure(cell).data["text/html"])
        entries = [re.findall(r"(?s)<t[hd][^>]*>(.*?)</t[hd]>", row) for row in rows]
        header, *body = [[unescape(re.sub("<[^>]*>", "", e)) for e in row] for row in entries]
        table = pd.DataFrame(body, columns=header).set_index(header[:keys])
        return table.apply(lambda column: column.str.extract(f"^{NUMBER}")[0]).astype(float)

    def chart(self, cell, frame=None):
        """A column for each series, and a row for each place. A slider needs a ``frame``."""
        numbers = self._figure(cell).metadata["text/html"]["numbers"]
        table = pd.DataFrame(numbers if frame is None else numbers[frame], dtype=float)
        # A notebook stores its keys as sorted text, in which 16 comes before 2.
        return table.sort_index(key=lambda i: i.str.extract(NUMBER, expand=False).astype(float))

    def said(self, cell, pattern):
        """The numbers at the ``#`` signs of ``pattern``, wherever a cell's text has it."""
        text = "\n".join(o.get("text") or o.data["text/plain"] for o in self.outputs[cell])
        found = re.finditer(NUMBER.join(map(re.escape, pattern.split("#"))), " ".join(text.split()))
        numbers = [float(group) for match in found for group in match.groups()]
        assert numbers, f"{cell} does not say {pattern!r}."
        return numbers


@cache
def page(chapter):
    """The page of that number, or of that name."""
    (path,) = [path for path in CHAPTERS if path.name.startswith(f"{chapter:0>2}")]
    return Page(path)
