"""The book's colours and panels.

Each kind of token has a cue that does not rely on colour, and a tag that keeps one where styles are
removed, as in GitHub's viewer.
"""

from collections.abc import Iterable
from html import escape
from typing import Any

from IPython.display import HTML

INK, GREY = "#1f2933", "#616e7c"
BLUE, GREEN, ORANGE, RED, PURPLE = "#2563b0", "#1b7f4b", "#b45f06", "#c0392b", "#7048b6"
TEAL, PINK, GOLD, BROWN, SKY = "#0e9aa7", "#d6539b", "#c9a100", "#7a4b2a", "#6aaef0"
SERIES = [BLUE, ORANGE, GREEN, PURPLE, RED, GREY, TEAL, PINK, GOLD, BROWN, SKY, INK]
#: A drafter has the same colour in every chart, and so has its head.
DRAFTERS = {"n-gram": GREY, "Eagle3": GREEN, "DFlash": ORANGE, "DSpark": BLUE}
DRAFTERS |= {"DSpark + lookup": PURPLE, "no head": ORANGE, "Markov": BLUE, "RNN": SKY}
#: And so has a policy.
POLICIES = {"plain": INK, "length 1": GOLD, "whole block": RED, "Algorithm 1": TEAL}
POLICIES |= {"asynchronous": BROWN, "default": PINK}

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
TAGS = {"accepted": "ins", "rejected": "del", "unverified": "i", "corrected": "b", "bonus": "b"}
SMALL = "clamp(11px,3vw,13px)"  #: A font size that gives way on a phone.


def colours(names: Iterable[str]) -> list[str]:
    """A colour for each name: a drafter's or a policy's own, or else one that is still free."""
    known = [(DRAFTERS | POLICIES).get(name) for name in names]
    taken = {*DRAFTERS.values(), *known} if any(known) else set()
    free = [colour for colour in SERIES if colour not in taken] or SERIES
    spare = iter(free * len(known))
    return [colour or next(spare) for colour in known]


def as_text(text: str) -> str:
    """Make ``text`` inert in HTML. Wrapping each TeX delimiter hides it from MathJax."""
    return escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def card(body: str, numbers: Any = None) -> HTML:
    """Wrap trusted HTML in a light panel that looks the same in light and dark themes.

    The ``numbers`` that it shows are saved beside it, in the notebook's metadata.
    """
    style = (
        f"background:#fff;color:{INK};border:1px solid #d9dee4;border-radius:6px;"
        "padding:min(12px,2vw);font:14px/1.5 system-ui,sans-serif;overflow-x:auto"
    )
    html = f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'
    return HTML(html, metadata=None if numbers is None else {"numbers": numbers})


def caption(text: str) -> str:
    """A line of small print."""
    style = f"color:{GREY};font-size:12px;margin-top:6px"
    return f'<div class="note" style="{style}">{as_text(text)}</div>'


def grid(rows: list[list[str]], header: list[str] | None = None) -> str:
    """A table of trusted HTML cells, under a header of plain text."""
    plain = "background:none;color:inherit;border:0;text-align:left"
    cell = f"{plain};padding:2px min(14px,1.6vw) 2px 0;white-space:normal;max-width:none"

    def line(tag: str, texts: Iterable[str], align: str) -> str:
        style = f"{cell};vertical-align:{align}"
        cells = "".join(f'<{tag} style="{style}">{text}</{tag}>' for text in texts)
        return f'<tr style="{plain}">{cells}</tr>'

    titles = line("th", map(as_text, header), "bottom") if header else ""
    body = "".join(line("td", row, "baseline") for row in rows)
    style = f"{plain};margin:0;width:auto;table-layout:auto;font-size:{SMALL}"
    return f'<table style="{style}">{titles}{body}</table>'
