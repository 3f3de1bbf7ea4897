"""Write the API page, from the names that the chapters and the manual use: ``make sync``."""

import inspect
import pkgutil
import re
from collections import defaultdict

import nbformat

import dspark_mini
from tools import ROOT

PAGE = "book/reference/api.md"
INTRODUCTION = """\
# API reference

These are the names that the chapters and the manual use. Everything else in the package is \
internal, and may change in any release. To read the source, start from \
[the map of the core](extending.md#the-core-in-reading-order).

Shapes use `B` for requests, `T` for context tokens, `K` for draft positions, `A` for anchors, `N` \
for the tokens of a flat batch, `D` for width, `f` for feature layers, `r` for a head's rank, `V` \
for the vocabulary and `S` for the draft vocabulary.
"""
#: Each section, and the parts of the package that are in it.
SECTIONS = {
    "Decoding": ["engine", "decode", "completion", "sampling", "verify", "errors"],
    "Targets and prompts": ["model", "prompts"],
    "Drafters": ["drafters"],
    "Training": ["training", "prepare"],
    "Scheduling": ["scheduling", "calibration"],
    "Measuring": ["evaluation"],
    "Notebooks": ["lab", "coursework", "viz"],
}
#: What the manual names in its prose, or describes as the result of something else.
ALSO = """
completion.Round coursework.Task coursework.Verdict lab.check
drafters.checkpoint.export_model drafters.classic.ClassicDrafter
drafters.loading.default_drafter evaluation.confidence.fit_calibration evaluation.exactness.Audit
calibration.Calibration model.tokenizer.Tokenizer model.tokenizer.TextStream prepare.prepare
prompts.read_prompts prompts.read_prompt_files scheduling.protocol.Scheduler
training.pipeline.train_drafter training.recipe.Recipe
"""


def used_names():
    """The dotted name of everything that a page imports, defines or calls on a module."""
    texts = [path.read_text(encoding="utf-8") for path in ROOT.glob("book/reference/*.md")]
    for path in ROOT.glob("book/*.ipynb"):
        texts.append("\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells))
    names = {f"dspark_mini.{name}" for name in [*dspark_mini.__all__, *ALSO.split()]}
    for text in texts:
        names.update(re.findall(r"^# source: ([\w.]+)", text, re.MULTILINE))
        for module, members in re.findall(r"from (dspark_mini\S*) import (\([^)]*|[\w, ]+)", text):
            for member in re.findall(r"\w+", members):
                called = re.findall(rf"(?<![\w.]){member}(\.\w+)\(", text)
                is_module = inspect.ismodule(pkgutil.resolve_name(f"{module}.{member}"))
                names.update(f"{module}.{member}{end}" for end in (called if is_module else [""]))
    return names


def documented():
    """``{module: its functions and classes that are used}``, under the module that defines each."""
    members = defaultdict(set)
    for thing in map(pkgutil.resolve_name, used_names()):
        if inspect.isfunction(thing) or inspect.isclass(thing):
            members[thing.__module__].add(thing.__name__)
    return members


def page_text():
    """What the page must hold."""
    members, parts = documented(), [INTRODUCTION]
    for title, packages in SECTIONS.items():
        found = [m for package in packages for m in sorted(members) if m.split(".")[1] == package]
        entries = (
            f".. automodule:: {m}\n   :members: {', '.join(sorted(members[m]))}\n" for m in found
        )
        parts.append(f"## {title}\n\n```{{eval-rst}}\n{''.join(entries)}```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / PAGE).write_text(page_text(), encoding="utf-8")
