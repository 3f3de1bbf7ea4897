"""Remake the tables in ``data/results`` from the shipped weights: ``make results``.

Each table is replaced as soon as its run is complete. If this is interrupted, the same command
carries on. A timed run during which the machine changed its speed is thrown away, and repeated.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from dspark_mini import DSparkError
from dspark_mini.cli.experiment import EXPERIMENTS
from dspark_mini.evaluation.records import fingerprint
from dspark_mini.storage import DATA, atomic, digest, remove
from tools import ROOT, public_prompts

WORK, PROMPTS = ROOT / "_build/results", ROOT / "_build/public-prompts"
DRAFTERS = DATA / "drafters/smollm2-135m"
DRIFT, ATTEMPTS = 0.15, 3  #: How far the machine's speed may change over a run, and the tries.
PUBLIC = "--prompts math.jsonl --prompts code.jsonl --prompts chat.jsonl"
LARGER = "--target HuggingFaceTB/SmolLM2-360M-Instruct"


class Run(NamedTuple):
    """A command of ``dspark``, the tables that it writes, and whether it goes by the clock."""

    command: str
    tables: tuple[str, ...]
    timed: bool = True


def experiment(name, options="", timed=True):
    return Run(f"experiment {name} {options}".strip(), EXPERIMENTS[name].tables, timed)


def saving(table, command, timed=True):
    return Run(f"{command} --save {table}.csv", (table,), timed)


def repeated(option, values):
    return " ".join(f"--{option} {value}" for value in values.split())


RACE = f"bench {repeated('drafter', 'dspark-lookup dspark eagle3')} {PUBLIC} --per-domain 10"
RACE += " --requests 0 --no-whole-block --thin 10"
RUNS = [
    experiment("ablations", timed=False),
    experiment("blocks", timed=False),
    experiment("data", timed=False),
    experiment("acceptance", PUBLIC, timed=False),
    experiment("confidence", timed=False),
    saving(
        "lookup",
        f"compare {repeated('drafter', 'dspark dspark-lookup eagle3')} {PUBLIC} --per-domain 60",
        timed=False,
    ),
    experiment("speed", PUBLIC),
    saving("race", f"{RACE} --thin-lookup 2"),
    saving("race_greedy", f"{RACE} --thin-lookup 2 --temperature 0"),
    saving("race_float32", f"{RACE} --thin-lookup 4 --dtype float32 --max-new-tokens 64"),
    experiment("head-time"),
    experiment("long", "--prompts math.jsonl --prompts chat.jsonl"),
    experiment("load"),
    saving(
        "serving",
        f"load --drafter dspark-lookup {PUBLIC} --requests 30 --max-new-tokens 96 "
        f"{repeated('policy', 'plain best default transformers')} "
        f"{repeated('concurrency', '1 4 8 16 32 64')}",
    ),
    experiment("lag"),
    experiment("online"),
    saving(
        "classic",
        f"bench {LARGER} --drafter smollm2-135m {PUBLIC} --per-domain 2 --max-new-tokens 48 "
        "--requests 0",
    ),
    saving("prepared", f"prepare {LARGER} --minutes 20"),
    saving("rehearsal", "rehearse"),
]


def shipped_weights():
    """The fingerprint of each drafter that the tables are of."""
    return {folder.name: fingerprint(folder) for folder in sorted(DRAFTERS.iterdir())}


def machine_speed(seconds=3):
    """Turns per second of some arithmetic and a read through memory, on all cores."""
    square, memory, start, turns = torch.ones(512, 512), torch.ones(2**25), time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        square @ square @ square, memory.sum()
        turns += 1
    return turns / elapsed


def dspark(command, folder, home):
    """Run it where none of the user's own drafters, cost tables or settings can reach it."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("DSPARK_")}
    settings |= {"DSPARK_HOME": str(home), "DSPARK_TARGET": "smollm2-135m"}
    program = shutil.which("dspark", path=Path(sys.executable).parent)
    if subprocess.run([program, *shlex.split(command)], cwd=folder, env=settings).returncode:
        raise DSparkError(f"This failed: dspark {command}")


def attempt(run, folder):
    """Leave the run's tables in ``folder``, and return whether the machine kept its speed."""
    # A timed run starts afresh, with its own cost tables: its parts must be from one sitting.
    home = folder / "home" if run.timed else folder.parent / "home"
    remove(folder)
    shutil.copytree(PROMPTS, folder) if "--prompts" in run.command else folder.mkdir(parents=True)
    before = machine_speed() if run.timed else None
    dspark(run.command, folder, home)
    change = machine_speed() / before - 1 if before else 0
    if abs(change) > DRIFT:
        print(f"The machine's speed changed by {change:+.0%}, so that run does not count.")
    return abs(change) <= DRIFT


def record(names=(), work=WORK, out=DATA / "results"):
    """Remake the named tables, or all, apart from those that an interrupted call has finished."""
    known = [table for run in RUNS for table in run.tables]
    if unknown := set(names) - set(known):
        raise DSparkError(f"There is no table {min(unknown)}. The tables are {', '.join(known)}.")
    runs = [run for run in RUNS if not names or set(names) & set(run.tables)]
    if any("--prompts" in run.command for run in runs):
        public_prompts.fetch(PROMPTS)
    marks = [work / f"{digest([run.command, shipped_weights()])}.done" for run in runs]
    for run, mark in zip(runs, marks, strict=True):
        if mark.exists():
            continue
        print(f"dspark {run.command}", flush=True)
        if not any(attempt(run, work / run.tables[0]) for _ in range(ATTEMPTS)):
            raise DSparkError(f"The machine is too unsteady for {run.tables[0]}. Try again later.")
        for table in run.tables:
            with atomic(out / f"{table}.csv") as scratch:
                shutil.copy(work / run.tables[0] / f"{table}.csv", scratch)
        remove(work / run.tables[0])
        mark.touch()
    for mark in marks:
        remove(mark)


if __name__ == "__main__":
    try:
        record(sys.argv[1:])
    except DSparkError as error:
        sys.exit(str(error))
