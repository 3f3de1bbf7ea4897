"""The book's colours. Each kind of token also has a cue that does not rely on colour."""

from html import escape

from IPython.display import HTML

INK, GREY = "#1f2933", "#616e7c"
BLUE, GREEN, ORANGE, RED, PURPLE = "#2563b0", "#1b7f4b", "#b45f06", "#c0392b", "#7048b6"
SERIES = [BLUE, ORANGE, GREEN, PURPLE, RED, GREY]
#: A drafter has the same colour in every chart of drafters.
DRAFTERS = {"n-gram": GREY, "Eagle3": GREEN, "DFlash": ORANGE, "DSpark": BLUE}

#: For each kind of token: its fill, its line colour, and its other cue as CSS.
KINDS = {
    "plain": ("#eef1f4", GREY, ""),
    "anchor": ("#ffffff", INK, f"outline:2px solid {INK};outline-offset:-2px"),
    "drafted": ("#e1edfb", BLUE, f"outline:1px dashed {BLUE};outline-offset:-1px"),
    "accepted": ("#d7f2e1", GREEN, f"border-bottom:2px solid {GREEN}"),
    "rejected": ("#fbe0dd", RED, f"text-decoration:line-through {RED} 2px"),
    "unverified": ("#ffffff", GREY, f"color:{GREY};font-style:italic;outline:1px dotted {GREY}"),
    "corrected": ("#fde9c8", ORANGE, f"border-bottom:3px double {ORANGE}"),
    "bonus": ("#ebe2fa", PURPLE, "font-weight:700"),
}


def as_text(text: str) -> str:
    """Make ``text`` inert in HTML. Wrapping each TeX delimiter hides it from MathJax."""
    return escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def card(body: str) -> HTML:
    """Wrap trusted HTML in a light panel that looks the same in light and dark themes."""
    style = (
        f"background:#fff;color:{INK};border:1px solid #d9dee4;border-radius:6px;padding:12px;"
        "font:14px/1.5 system-ui,sans-serif;overflow-x:auto"
    )
    return HTML(f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>')


def caption(text: str) -> str:
    """A line of small print."""
    return f'<div style="color:{GREY};font-size:12px;margin-top:6px">{as_text(text)}</div>'


def grid(rows: list[list[str]], header: list[str] | None = None) -> str:
    """A table of trusted HTML cells, under a header of plain text."""
    titles = [f'<b style="font-size:12px">{as_text(title)}</b>' for title in header or []]
    cells = "".join(f"<div>{cell}</div>" for row in [titles, *rows] for cell in row)
    columns = f"grid-template-columns:repeat({len(rows[0])},auto);justify-content:start"
    return f'<div style="display:grid;{columns};gap:4px 14px;align-items:baseline">{cells}</div>'
