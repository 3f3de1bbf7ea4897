"""Set the repository's public address: ``make address URL=https://github.com/OWNER/NAME``.

The address is kept in ``_config.yml``, where it turns on the book's Colab buttons. The setup cells
take it from there. Nothing is fetched, so the repository need not exist yet.
"""

import argparse
import re

import nbformat
import yaml

from tools import ROOT
from tools.setup_cell import put_setup_cell, setup_source

GITHUB = re.compile(
    r"(?:https://github\.com/|git@github\.com:)"
    r"([a-z0-9][a-z0-9-]*/(?!\.+(?:git)?/?$)[\w.-]+?)(?:\.git)?/?",
    re.ASCII | re.IGNORECASE,
)
#: Narrower than git's own rule, since the name goes into a URL and a shell command.
BRANCH = re.compile(r"\w[\w-]*(?:[./][\w-]+)*", re.ASCII)


def with_address(config, url, branch):
    """The text of ``_config.yml`` with this address, and its other settings as they were."""
    repository = GITHUB.fullmatch(url.strip())
    if not repository:
        raise ValueError(
            f"Expected an address like https://github.com/OWNER/NAME, got {url!r}. "
            "The Colab buttons work only with GitHub."
        )
    if not BRANCH.fullmatch(branch):
        raise ValueError(f"Expected the name of a branch or tag, such as main, got {branch!r}.")

    settings = yaml.safe_load(config)
    changes = {
        "repository": {"url": f"https://github.com/{repository[1]}", "branch": branch},
        "launch_buttons": {"colab_url": "https://colab.research.google.com"},
    }
    for key, values in changes.items():
        entry = yaml.safe_dump({key: (settings.get(key) or {}) | values}, sort_keys=False)
        config = re.sub(rf"(?m)^{key}:.*\n(?:(?:#.*\n|\n)* .*\n)*", "", config.rstrip() + "\n")
        config += entry
    return config


def set_address(url, branch="main", root=ROOT):
    """Write the address into ``_config.yml`` and into every notebook's setup cell."""
    path = root / "_config.yml"
    config = with_address(path.read_text(encoding="utf-8"), url, branch)
    notebooks = {file: nbformat.read(file, as_version=4) for file in root.glob("book/*.ipynb")}
    path.write_text(config, encoding="utf-8")
    for file, notebook in notebooks.items():
        put_setup_cell(notebook, setup_source(root))
        nbformat.write(notebook, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.address", description=__doc__)
    parser.add_argument("url", help="the repository on GitHub")
    parser.add_argument("--branch", default="main", help="a branch or tag (default: main)")
    arguments = parser.parse_args()
    try:
        set_address(arguments.url, arguments.branch)
    except ValueError as error:
        raise SystemExit(error) from None
    print("Set the address in _config.yml and in the notebooks. Commit and push them.")
