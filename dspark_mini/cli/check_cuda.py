"""``dspark check-cuda``."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.errors import DSparkError


def check_cuda(
    device: Annotated[str, Option(help="cuda, or cpu to try the checks themselves.")] = "cuda",
    dtype: options.Dtype = None,
    report: Annotated[
        Path | None, Option(help="A new file for the report. [default: check-cuda-TIME.txt]")
    ] = None,
) -> None:
    """Check exactness, sampling and training on a GPU, and time Qwen3-0.6B's shape. No network."""
    from dspark_mini.experiments.bug_report import failure, setting
    from dspark_mini.experiments.checks import step_times
    from dspark_mini.experiments.correctness import Checks, Verdict
    from dspark_mini.model import synthetic
    from dspark_mini.model.device import choose_device, choose_dtype
    from dspark_mini.storage import atomic, require_new_file

    where, lines, failed = choose_device(device), [], []
    precision = choose_dtype(dtype, where)
    path = report or Path(time.strftime("check-cuda-%Y%m%d-%H%M%S.txt"))
    require_new_file(path)

    def note(line: str) -> None:  # saved at once, since a GPU's fault can end the process
        typer.echo(line)
        lines.append(line)
        with atomic(path) as scratch:
            scratch.write_text("\n".join([*lines, ""]), encoding="utf-8")

    def run(name: str, check: Callable[[], Verdict]) -> None:
        try:
            passed, found = check()
        except Exception as error:
            passed, found = False, failure(error)
        note(f"{'passed' if passed else 'FAILED'}  {name}: {found}")
        failed.extend([name] * (not passed))

    def timing(graphs: bool) -> Verdict:
        times = step_times(synthetic.random_target(synthetic.QWEN3_0_6B, where, precision), graphs)
        return True, ", ".join(f"{name} {ms:.1f} ms" for name, ms in times.items())

    for line in setting(where, precision):
        note(line)
    checks = Checks(where, precision)
    for graphs in (False, True):  # graphs come last: a failed recording can spoil all that follows
        for name, check in checks.named(graphs).items():
            run(name + ", graphs" * graphs, check)
        run("a step at Qwen3-0.6B's shape" + ", graphs" * graphs, partial(timing, graphs))
    note(f"{len(failed)} failed.")
    typer.echo(f"Paste {path} into any bug report. It names no user, machine or folder.")
    if failed:
        raise DSparkError(f"These checks failed: {'; '.join(failed)}.")
