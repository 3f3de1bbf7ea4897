"""What a reader drags or opens: precomputed sliders, live widgets and folded solutions."""

import base64
import inspect
import io
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import DisplayFormatter
from IPython.display import HTML, display
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure

from dspark_mini.viz.style import as_text, card

SOLUTION = "# @title Solution"  #: The first line of a code cell whose output is folded.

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
    """Live controls for ``draw``, which runs at once, and again whenever a control changes.

    Args:
        draw: Returns a figure, or anything else that a cell can show. Each control starts at its
            parameter's default, if there is one.
        controls: For a parameter of ``draw``, a range ``(low, high, step)``, a list of choices, a
            string or a widget, as in ``ipywidgets.interact``.
    """
    import ipywidgets

    parameters, inputs = inspect.signature(draw).parameters, {}
    for name, control in controls.items():
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        inputs[name] = widget = ipywidgets.interactive.widget_from_abbrev(control, default)
        widget.description, widget.style.description_width = widget.description or name, "initial"
        widget.continuous_update = False  # wait for the slider's release, or for Enter

    def drawing() -> str:
        result = draw(**{name: widget.value for name, widget in inputs.items()})
        if isinstance(result, Figure):
            result = card(image(result, "Your settings"))
        return _as_html(DisplayFormatter().format(result)[0])

    def redraw(_: object) -> None:
        picture.value = f'<div style="opacity:0.4">{picture.value}</div>'
        try:
            picture.value = drawing()
        except Exception as error:  # nothing else would show it: no cell is running
            picture.value = card(as_text(f"{type(error).__name__}: {error}")).data

    picture = ipywidgets.HTML(drawing())
    for widget in inputs.values():
        widget.observe(redraw, "value")
    display(ipywidgets.VBox([*inputs.values(), picture]))


def fold_solutions() -> None:
    """From now on, fold the output of each cell whose first line is :data:`SOLUTION`.

    Metadata cannot do this, as JupyterLab unfolds a cell's output whenever it runs the cell.
    """
    shell = get_ipython()
    if shell and _mark_solution not in shell.input_transformers_cleanup:
        shell.register_magic_function(_run_folded, "cell", "folded")
        shell.input_transformers_cleanup.append(_mark_solution)


def _mark_solution(lines: list[str]) -> list[str]:
    return ["%%folded\n", *lines[1:]] if lines[:1] == [SOLUTION + "\n"] else lines


def _run_folded(_: str, code: str) -> None:
    with capture_output(stderr=False) as captured:
        result = get_ipython().run_cell(code, silent=code.rstrip().endswith(";"))
    printed = [{"text/plain": captured.stdout}] if captured.stdout else []
    if body := "".join(map(_as_html, printed + [output.data for output in captured.outputs])):
        display(HTML(f"<details><summary>The solution's output</summary>{body}</details>"))
    result.raise_error()


def _as_html(formats: Mapping[str, Any]) -> str:
    """One output, given by MIME type, as HTML."""
    if "text/html" in formats:
        return formats["text/html"]
    if png := formats.get("image/png"):
        png = base64.b64encode(png).decode() if isinstance(png, bytes) else png
        return f'<img src="data:image/png;base64,{png}" alt="A figure">'
    return f"<pre>{as_text(formats.get('text/plain', ''))}</pre>"
