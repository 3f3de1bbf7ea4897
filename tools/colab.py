"""Rehearse Colab: ``make test-colab``.

Run this with the Python of an environment made from ``colab-requirements.txt``. Each notebook runs
on qwen3-mini in a folder that holds only it and the wheel, so its setup cell has to install the
library. It has a pretend T4. It fails if a cell does, if it mixes up the devices, or if any other
package is added, removed or changed.

Then pairs of notebooks want a drafter for a target that has none, with a stand-in for Drive that
is accepted or declined. The first of each pair trains it, and the second must not.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from importlib import metadata
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat.v4 import new_code_cell, new_notebook

from tools import ROOT
from tools.setup_cell import setup_source

PYTHON = "3.13"
REQUIREMENTS = Path(__file__).with_name("colab-requirements.txt")
START_GPU = "import pretend_gpu\npretend_gpu.start()"
CHECK_GPU = "assert not pretend_gpu.FAULTS, '\\n'.join(pretend_gpu.FAULTS)"
WANT_A_DRAFTER = """\
import sys
from pathlib import Path

import pretend_colab
from dspark_mini import Engine, colab, lab as lab_module, load_drafter, prepare
from dspark_mini.drafters.loading import default_drafter
from dspark_mini.prompts import shipped_prompts

sys.modules |= pretend_colab.modules({drive!r}, {downloads!r})
colab.MOUNT = Path("drive").absolute()
prepare.shipped_prompts = lambda split: shipped_prompts(split, 6)  # they run out before the time
if not {trains}:
    lab_module.prepare = lambda *arguments: None  # so the drafter must come from elsewhere
lab.prepare("dspark")
assert pretend_colab.ASKED == {asked}, pretend_colab.ASKED
Engine(target, load_drafter(default_drafter(target), target), "fixed").generate(["Hi"], 8)"""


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


def rehearse(cells, uploads, target="qwen3-mini", gpu=True):
    """Run a notebook's cells as if on a fresh machine, and return what went wrong."""
    if "dspark-mini" in installed():
        subprocess.run([sys.executable, "-m", "pip", "uninstall", "-qy", "dspark-mini"], check=True)
    # Numba's cache outlives that, and its folder would pass for the library.
    shutil.rmtree(Path(sysconfig.get_path("purelib")) / "dspark_mini", ignore_errors=True)
    before, faults = installed(), []
    if gpu:
        cells = [new_code_cell(START_GPU), *cells, new_code_cell(CHECK_GPU)]
    notebook = new_notebook(cells=cells)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        for path in [*uploads, *ROOT.glob("tools/pretend_*.py")]:
            shutil.copy(path, folder)
        env = os.environ | {"DSPARK_TARGET": str(target), "DSPARK_HOME": "", "HOME": home}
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
                print(f"It warns: {output.text.strip()}")
    return faults + install_faults(before, installed())


def rehearse_training_once(wheel, accepted):
    """Run two notebooks that need one drafter, and return what went wrong."""
    with tempfile.TemporaryDirectory() as kept, tempfile.TemporaryDirectory() as models:
        target = shutil.copytree(ROOT / "data/qwen3-mini", Path(models) / "untried")
        config = json.loads((target / "config.json").read_bytes())
        config["rms_norm_eps"] *= 2  # now no shipped drafter is for it
        (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
        offers = [["drive"], ["drive"]] if accepted else [["drive", "download"], []]
        for trains, asked in zip((True, False), offers, strict=True):
            places = {"drive": kept if accepted else None, "downloads": kept}
            source = WANT_A_DRAFTER.format(trains=trains, asked=asked, **places)
            cells = [new_code_cell(setup_source()), new_code_cell(source)]
            if faults := rehearse(cells, [wheel, *Path(kept).glob("*.zip")], target):
                return faults
    return []


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.colab", description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("parts", nargs="*", help="notebooks, or `drive` (default: all of them)")
    arguments = parser.parse_args()
    parts = arguments.parts or [*sorted(ROOT.glob("book/*.ipynb")), "drive"]
    paths = [Path(part) for part in parts if part != "drive"]
    for path in [arguments.wheel, *paths]:
        if not path.is_file():
            parser.error(f"{path} is missing.")
    if differences := unlike_colab(installed()):
        raise SystemExit(
            f"This environment is not like Colab's: {'; '.join(differences)}.\n"
            f"Delete _build/colab, and run `make test-colab COLAB_PYTHON=python{PYTHON}`."
        )

    runs, failed, wheel = {}, [], arguments.wheel
    for path in paths:
        runs[path.name] = partial(rehearse, nbformat.read(path, as_version=4).cells, [wheel])
        if path.stem == "playground":  # Colab may have no GPU to give, and a CPU has other kernels
            runs[f"{path.name} on a CPU"] = partial(runs[path.name], gpu=False)
    if "drive" in parts:
        runs["Drive accepted"] = partial(rehearse_training_once, wheel, accepted=True)
        runs["Drive declined"] = partial(rehearse_training_once, wheel, accepted=False)
    for name, run in runs.items():
        start = time.perf_counter()
        faults = run()
        verdict = "FAILED" if faults else "passed"
        print(f"{name} {verdict} in {time.perf_counter() - start:.0f} s", flush=True)
        if faults:
            print(*faults, sep="\n", flush=True)
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
