"""Rehearse Colab: ``make test-colab``.

Run this with the Python of an environment made from ``colab-requirements.txt``. Each notebook runs
on qwen3-mini in a folder that holds only it and the wheel, so its setup cell has to install the
library. It has a pretend T4. It fails if a cell does, if it mixes up the devices, or if any other
package is added, removed or changed.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from tools import ROOT

PYTHON = "3.13"
REQUIREMENTS = Path(__file__).with_name("colab-requirements.txt")
START_GPU = "import pretend_gpu\npretend_gpu.start()"
CHECK_GPU = "assert not pretend_gpu.FAULTS, '\\n'.join(pretend_gpu.FAULTS)"


def canonical(name):
    """A package's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def installed():
    """The version of Python, and of every package in this environment."""
    packages = {canonical(package.name): package.version for package in metadata.distributions()}
    return packages | {"python": sys.version.split()[0]}


def unlike_colab(versions):
    """What keeps an environment with these versions from standing in for Colab."""
    pins = re.findall(r"(?m)^(\S+)==([\d.]+)\.\*$", REQUIREMENTS.read_text(encoding="utf-8"))
    return [
        f"{name} is {versions.get(canonical(name), 'absent')}, not {wanted}"
        for name, wanted in [("python", PYTHON), *pins]
        if not versions.get(canonical(name), "").startswith(f"{wanted}.")
    ]


def install_faults(before, after):
    """How ``after`` differs from ``before`` plus the library."""
    faults = [
        f"{name} went from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
        for name in sorted({*before, *after} - {"dspark-mini"})
        if before.get(name) != after.get(name)
    ]
    return faults + ["the setup cell did not install the library"] * ("dspark-mini" not in after)


def rehearse(path, wheel):
    """Run one notebook as if on a fresh machine, and return what went wrong."""
    if "dspark-mini" in installed():
        subprocess.run([sys.executable, "-m", "pip", "uninstall", "-qy", "dspark-mini"], check=True)
    before, faults = installed(), []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        shutil.copy(wheel, folder)
        notebook = nbformat.read(shutil.copy(path, folder), as_version=4)
        shutil.copy(ROOT / "tools/pretend_gpu.py", folder)
        first, last = map(nbformat.v4.new_code_cell, (START_GPU, CHECK_GPU))
        notebook.cells = [first, *notebook.cells, last]
        env = os.environ | {"DSPARK_TARGET": "qwen3-mini", "DSPARK_HOME": home}
        env |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": "", "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
        try:
            NotebookClient(notebook, timeout=1200, kernel_name="python3").execute(
                cwd=folder, env=env
            )
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            faults.append(str(error))
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr" and "Warning" in output.text:
                print(f"{path.name} warns: {output.text.strip()}")
    return faults + install_faults(before, installed())


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.colab", description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("notebooks", type=Path, nargs="*", help="default: all of the book's")
    arguments = parser.parse_args()
    paths = arguments.notebooks or sorted(ROOT.glob("book/*.ipynb"))
    for path in [arguments.wheel, *paths]:
        if not path.is_file():
            parser.error(f"{path} is missing.")
    if differences := unlike_colab(installed()):
        raise SystemExit(
            f"This environment is not like Colab's: {'; '.join(differences)}.\n"
            f"Delete _build/colab, and run `make test-colab COLAB_PYTHON=python{PYTHON}`."
        )

    failed = []
    for path in paths:
        start = time.perf_counter()
        faults = rehearse(path, arguments.wheel)
        verdict = "FAILED" if faults else "passed"
        print(f"{path.name} {verdict} in {time.perf_counter() - start:.0f} s", flush=True)
        if faults:
            print(*faults, sep="\n", flush=True)
            failed.append(path.name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
