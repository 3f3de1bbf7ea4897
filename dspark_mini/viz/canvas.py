"""Boxes, arrows and labels, drawn as SVG."""

import base64
import math
from collections.abc import Sequence
from html import escape

from IPython.display import HTML

from dspark_mini.viz.style import GREY, INK, KINDS, caption, card

WIDTH = 380  #: Narrow enough to be read whole on a phone.


class Canvas:
    """A drawing ``WIDTH`` units wide. Every shape is placed by its centre."""

    def __init__(self, height: int) -> None:
        self.height = height
        self.shapes: list[str] = []

    def label(
        self, x: float, y: float, text: str, colour: str = GREY, align: str = "middle"
    ) -> None:
        """Text, with line breaks where it has them."""
        rows = text.split("\n")
        for index, row in enumerate(rows):
            top = y + 16 * (index - (len(rows) - 1) / 2) + 4.5
            self.shapes.append(
                f'<text x="{x}" y="{top}" fill="{colour}" text-anchor="{align}">'
                f"{escape(row)}</text>"
            )

    def box(self, x: float, y: float, text: str, kind: str = "plain", width: float = 52) -> None:
        """A box in the colours of a kind of token, as tall as its text needs."""
        fill, line, _ = KINDS[kind]
        height = 28 + 16 * text.count("\n")
        dashes = {"drafted": "5 3", "unverified": "1 3"}.get(kind, "none")
        self.shapes.append(
            f'<rect x="{x - width / 2}" y="{y - height / 2}" width="{width}" height="{height}" '
            f'rx="5" fill="{fill}" stroke="{line}" stroke-dasharray="{dashes}" '
            f'stroke-width="{2 if kind == "anchor" else 1}"/>'
        )
        self.label(x, y, text, INK)

    def row(
        self, xs: Sequence[float], y: float, texts: Sequence[str], kinds: str | Sequence[str]
    ) -> None:
        """Boxes side by side, of one kind or of one kind each."""
        kinds = [kinds] * len(texts) if isinstance(kinds, str) else kinds
        for x, text, kind in zip(xs, texts, kinds, strict=False):
            self.box(x, y, text, kind)

    def arrow(self, *points: tuple[float, float], colour: str = GREY) -> None:
        """A line through ``points``, with a head at the last."""
        (x0, y0), (x1, y1) = points[-2:]
        angle = math.degrees(math.atan2(y1 - y0, x1 - x0))
        path = " ".join(f"{x},{y}" for x, y in points)
        self.shapes.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.3"/>'
            f'<path d="M0,0 L-7,-3.5 L-7,3.5 Z" fill="{colour}" '
            f'transform="translate({x1},{y1}) rotate({angle:.0f})"/>'
        )

    def down(self, xs: Sequence[float], top: float, bottom: float) -> None:
        """A vertical arrow at each of ``xs``."""
        for x in xs:
            self.arrow((x, top), (x, bottom))

    def show(self, note: str) -> HTML:
        """The finished drawing above its caption. As an image, it survives any viewer's filter."""
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {self.height}" '
            f'width="{1.2 * WIDTH:.0f}" font-size="13" font-family="Arial,Helvetica,sans-serif">'
            f'<rect width="100%" height="100%" fill="#fff"/>{"".join(self.shapes)}</svg>'
        )
        source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
        picture = f'<img src="{source}" alt="{escape(note)}" style="max-width:100%">'
        return card(picture + caption(note))
