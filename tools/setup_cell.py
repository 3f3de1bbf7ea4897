"""The cell that every notebook starts with. ``make sync`` writes it into them."""

import nbformat
import yaml

from tools import ROOT

# Colab shows the comments that start with @ as a form, and elsewhere the two names are edited.
# The pattern skips the copies that a second download makes, as in "...-any (1).whl", which pip
# refuses. %pip does not raise when it fails, hence the second look.
TEMPLATE = """\
# @title Setup
from glob import glob
from importlib.util import find_spec

# @markdown **The target.** `default` is `qwen3-0.6b` on a GPU, and otherwise `smollm2-135m`.
# @markdown - `qwen3-0.6b` downloads 1.5 GB. From chapter 4 on, it trains three drafters as they
# @markdown are needed, for about 20 minutes each. Drive or a file keeps them for next time.
# @markdown - `smollm2-135m` downloads 270 MB, and its drafters are ready.
# @markdown - `qwen3-mini` needs no download and no training, but it writes nonsense.
target_name = "default"  # @param ["default", "qwen3-0.6b", "smollm2-135m", "qwen3-mini"]
# @markdown **Optional:** the hub id or folder of somebody else's drafter for that target.
drafters_from = ""  # @param {type: "string"}

if not find_spec("dspark_mini"):  # as on Colab, whose own packages stay as they are
    repository = "REPOSITORY"
    if source := max(glob("dspark_mini-*-any.whl"), default=repository):
        %pip install -q --no-deps {source}
    if not find_spec("dspark_mini"):
        raise RuntimeError("Not installed. Upload the wheel (`make wheel`) beside this notebook.")

from dspark_mini.lab import Lab

lab = Lab(target_name, drafters_from)
target = lab.target"""


def setup_source(root=ROOT):
    """The cell's text, with the address that ``_config.yml`` holds, if it holds one."""
    config = yaml.safe_load((root / "_config.yml").read_text(encoding="utf-8"))
    address = config.get("repository")
    requirement = f"git+{address['url']}@{address.get('branch', 'main')}" if address else ""
    return TEMPLATE.replace("REPOSITORY", requirement)


def tagged(cell, tag):
    """Whether a cell has a tag."""
    return tag in cell.metadata.get("tags", [])


def put_setup_cell(notebook, source):
    """Fill in the setup cell. A notebook that has none gets one that its web page leaves out."""
    cell = next((cell for cell in notebook.cells if tagged(cell, "setup")), None)
    if cell is None:
        cell = nbformat.v4.new_code_cell(id="setup", metadata={"tags": ["setup", "remove-cell"]})
        code = (i for i, other in enumerate(notebook.cells) if other.cell_type == "code")
        notebook.cells.insert(next(code, len(notebook.cells)), cell)
    cell.source, cell.metadata.cellView = source, "form"
    if not tagged(cell, "remove-cell"):  # folded on the web page, and open in the notebook
        cell.metadata.tags = ["setup", "hide-input"]
        prompts = {f"code_prompt_{verb.lower()}": f"{verb} the setup" for verb in ("Show", "Hide")}
        cell.metadata.mystnb = prompts
