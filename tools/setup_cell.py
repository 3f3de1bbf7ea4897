"""The cell that every notebook starts with. ``make sync`` writes it into them."""

import nbformat
import yaml

from tools import ROOT

# The pattern skips the copies that a second download makes, as in "...-any (1).whl", which pip
# refuses. %pip does not raise when it fails, hence the second look.
TEMPLATE = """\
from glob import glob
from importlib.util import find_spec

if not find_spec("dspark_mini"):  # as on Colab, whose own packages stay as they are
    repository = "REPOSITORY"
    if source := max(glob("dspark_mini-*-any.whl"), default=repository):
        %pip install -q --no-deps {source}
    if not find_spec("dspark_mini"):
        raise RuntimeError("Not installed. Upload the wheel (`make wheel`) beside this notebook.")

from dspark_mini.lab import Lab

# On a GPU the target is qwen3-0.6b, whose drafters must be trained. Lab("smollm2-135m") has them.
# To keep yours, mount Drive and add: %env DSPARK_HOME=/content/drive/MyDrive/dspark
lab = Lab()  # Lab("qwen3-mini") needs no download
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
    cell.source = source
    if not tagged(cell, "remove-cell"):  # folded on the web page, and open in the notebook
        cell.metadata.tags = ["setup", "hide-input"]
        prompts = {f"code_prompt_{verb.lower()}": f"{verb} the setup" for verb in ("Show", "Hide")}
        cell.metadata.mystnb = prompts
