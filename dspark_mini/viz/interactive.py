"""What a reader drags or opens: precomputed sliders, live widgets and folded solutions."""

import base64
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import DisplayFormatter
from IPython.display import HTML, display
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure

from dspark_mini.viz.images import image, numbers_in
from dspark_mini.viz.style import as_text, caption, card

SOLUTION = "# @title Solution"  #: The first line of a code cell whose output is folded.

_SHOW_FRAME = (
    "this.closest('.stepper').querySelectorAll('.frame').forEach("
    "(frame,i)=>frame.hidden=i!=this.value)"
)


def slider(quantity: str, last: int, start: int, on_input: str) -> str:
    """A named slider from 0 to ``last``, which runs the trusted script ``on_input``."""
    return (
        '<label class="control" style="display:flex;gap:10px;align-items:center;margin-bottom:6px">'
        f'<span>{as_text(quantity)}</span><input type="range" min="0" max="{last}" value="{start}" '
        'autocomplete="off" style="flex:1;min-width:0;max-width:360px" '
        f'data-lm-suppress-shortcuts="true" oninput="{on_input}"></label>'
    )


def stepper(
    frames: Mapping[str, str],
    start: int = 0,
    footer: str = "",
    quantity: str = "Frame",
    numbers: Any = None,
) -> HTML:
    """A slider over ``{title: trusted HTML}`` frames. It needs no kernel and no network.

    It opens on the frame ``start``, which is also the one that gets printed, and is labelled with
    the ``quantity`` that it changes.
    """
    start = min(start, len(frames) - 1)
    panels = (
        f'<div class="frame"{" hidden" * (i != start)}><div class="note" '
        f'style="font-weight:600;margin-bottom:6px">{as_text(title)}</div>{body}</div>'
        for i, (title, body) in enumerate(frames.items())
    )
    control = slider(quantity, len(frames) - 1, start, _SHOW_FRAME)
    return card(f'<div class="stepper">{control}{"".join(panels)}</div>{footer}', numbers)


def sweep(
    draw: Callable[[Any], Figure],
    values: Iterable[Any],
    title: str,
    start: int = 0,
    quantity: str = "Frame",
    note: str = "",
) -> HTML:
    """A slider over ``draw(value)``, above a ``note``. ``title`` is a format for the value."""
    frames, numbers = {}, {}
    for value in values:
        figure, text = draw(value), title.format(value)
        frames[text], numbers[str(value)] = image(figure, text), numbers_in(figure)
    return stepper(frames, start, caption(note) if note else "", quantity, numbers)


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
