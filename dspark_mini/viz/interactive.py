"""Sliders: precomputed ones for the static page, and live ones for a running kernel."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any

from IPython.display import HTML, display
from matplotlib.figure import Figure

from dspark_mini.viz.style import as_text, card

_SHOW_FRAME = (
    "this.closest('.stepper').querySelectorAll('.frame').forEach("
    "(frame,i)=>frame.style.display=i==this.value?'block':'none')"
)


def stepper(frames: Mapping[str, str], start: int = 0, footer: str = "") -> HTML:
    """A slider over ``{title: trusted HTML}`` frames. It needs no kernel and no network."""
    slider = (
        f'<label style="display:flex;gap:10px;align-items:center;margin-bottom:6px">Drag '
        f'<input type="range" min="0" max="{len(frames) - 1}" value="{start}" autocomplete="off" '
        f'style="flex:1;max-width:360px" data-lm-suppress-shortcuts="true" oninput="{_SHOW_FRAME}">'
        "</label>"
    )
    panels = (
        f'<div class="frame" style="display:{"block" if i == start else "none"}">'
        f'<div style="font-weight:600;margin-bottom:6px">{as_text(title)}</div>{body}</div>'
        for i, (title, body) in enumerate(frames.items())
    )
    return card(f'<div class="stepper">{slider}{"".join(panels)}</div>{footer}')


def image(figure: Figure, description: str) -> str:
    """A figure as an ``img`` element that carries its own pixels."""
    pixels = io.BytesIO()
    figure.savefig(pixels, format="png", dpi=130, facecolor="white")
    source = "data:image/png;base64," + base64.b64encode(pixels.getvalue()).decode()
    style = f"width:{figure.get_figwidth() * 96:.0f}px;max-width:100%"
    return f'<img src="{source}" alt="{escape(description)}" style="{style}">'


def sweep(draw: Callable[[Any], Figure], values: Iterable[Any], title: str, start: int = 0) -> HTML:
    """A slider over ``draw(value)``. ``title`` is a format string for the value."""
    titles = {title.format(value): value for value in values}
    return stepper({text: image(draw(value), text) for text, value in titles.items()}, start)


def explore(draw: Callable[..., Any], **controls: Any) -> None:
    """Live ipywidgets controls for ``draw``, which runs when the button is pressed."""
    from ipywidgets import interactive

    def redraw(**values: Any) -> None:
        result = draw(**values)
        display(card(image(result, "Your settings")) if isinstance(result, Figure) else result)

    panel = interactive(redraw, {"manual": True, "manual_name": "Run"}, **controls)
    # A widget would swallow an error, so try the starting values here, where it is raised.
    draw(**{name: control.value for name, control in zip(controls, panel.children, strict=False)})
    display(panel)
