"""Prompts that bring material to work on, cut from responses that the target has written."""

import random
import re
import tomllib
from collections.abc import Iterable, Iterator

from dspark_mini.prompts import Prompt
from dspark_mini.storage import DATA

SHORTEST, LONGEST = 100, 400  #: The size of a piece of material, in characters.
#: Slips to plant in code that is to be fixed.
SLIPS = [(" + ", " - "), (" == ", " != "), (" < ", " > "), (" > ", " < "), ("[0]", "[1]")]
SLIPS += [(" += ", " = "), (" and ", " or "), ("True", "False"), ("not ", ""), (" * ", " + ")]


def write_tasks(exchanges: Iterable[tuple[Prompt, str]], seed: int = 0) -> Iterator[Prompt]:
    """At most one new prompt for each ``(prompt, response text)``, in the same domain and split.

    Keeping to the split means that no held-out prompt quotes a response that was trained on.
    """
    templates = tomllib.loads((DATA / "tasks.toml").read_text(encoding="utf-8"))
    rng = random.Random(seed)
    for source, response in exchanges:
        kind, material = _material(source, response, rng)
        if len(material) >= SHORTEST:
            choices = rng.sample(templates[kind], len(templates[kind]))
            tasks = (Prompt(choice.replace("{}", material), source.domain) for choice in choices)
            if task := next((task for task in tasks if task.split == source.split), None):
                yield task


def _material(source: Prompt, response: str, rng: random.Random) -> tuple[str, str]:
    """The kind of template to use, and the text to put in it."""
    if source.domain == "math":
        return "working", _up_to(f"{source.text}\n\n{response}", "\n")
    if source.domain != "code":
        return "passage", _up_to(rng.choice(response.split("\n\n")[:3]) + " ", ". ")
    block = re.search(r"```python\n(.*?)(```|$)", response, re.DOTALL)
    code = re.sub(r'\s*""".*?"""| *#[^\n]*', "", block[1] if block else "", flags=re.DOTALL)
    code = _up_to(re.sub(r"\n\s*\n", "\n", code), "\n")
    slips = [slip for slip in SLIPS if slip[0] in code]
    if slips and rng.random() < 0.4:
        return "bug", code.replace(*rng.choice(slips), 1)
    if rng.random() < 0.2:
        return "stub", code[: code.rfind("\n", 0, 2 * len(code) // 3)]
    return "code", code


def _up_to(text: str, ending: str) -> str:
    """The longest start of ``text`` that fits, and finishes with ``ending``."""
    return text[: text.rfind(ending, 0, LONGEST) + 1].strip()
