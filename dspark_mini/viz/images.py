"""A chart as an image, and as the numbers that it shows."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from PIL import Image

DPI = 170
MOST_POINTS = 400  #: A longer line is thinned to about this many numbers.


def compact_png(png: bytes) -> bytes:
    """The same picture in 256 colours, which takes about a third of the room."""
    picture, packed = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(packed, "png")
    return packed.getvalue()


def image(figure: Figure, description: str) -> str:
    """A figure as an ``img`` element that carries its own pixels."""
    pixels = io.BytesIO()
    figure.savefig(pixels, format="png", dpi=DPI, facecolor="white")
    source = "data:image/png;base64," + base64.b64encode(compact_png(pixels.getvalue())).decode()
    width = round(figure.get_figwidth() * 108)
    return (
        f'<img src="{source}" alt="{escape(description)}" width="{width}" style="max-width:100%">'
    )


def numbers_in(figure: Figure) -> dict[str, dict[str, float | None]]:
    """The value at each place, for every line and every set of bars."""
    found: dict[str, dict[str, float | None]] = {}
    for ax in figure.axes:
        for line in ax.lines:
            if not (name := str(line.get_label())).startswith("_"):
                points = np.asarray(line.get_xydata())
                points = points[:: 1 + len(points) // MOST_POINTS]
                found[name] = {f"{x:g}": rounded(y) for x, y in points}
        for group in ax.containers:
            if isinstance(group, BarContainer):
                flat = group.orientation == "horizontal"
                places = [t.get_text() for t in (ax.yaxis if flat else ax.xaxis).get_ticklabels()]
                values = map(rounded, np.asarray(group.datavalues))
                if len(places) == len(group):
                    found[str(group.get_label())] = dict(zip(places, values, strict=True))
    return found


def rounded(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, int | float | np.number):
        return float(f"{value:.5g}") if np.isfinite(value) else None
    return str(value)
