"""``dspark check-cuda``."""

from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def check_cuda(
    device: Annotated[str, Option(help="cuda, or cpu to try the checks themselves.")] = "cuda",
    dtype: options.Dtype = None,
) -> None:
    """Check exactness, sampling and training on a GPU, and time Qwen3-0.6B's shape. No network."""
    from dspark_mini.experiments.checks import correctness, step_times
    from dspark_mini.model import synthetic
    from dspark_mini.model.device import choose_device, choose_dtype

    where, failed = choose_device(device), []
    for name, passed, found in correctness(where, choose_dtype(dtype, where)):
        typer.echo(f"{'passed' if passed else 'FAILED'}  {name}: {found}")
        failed += [name] * (not passed)
    target = synthetic.random_target(synthetic.QWEN3_0_6B, where, dtype)
    report(step_times(target), target, False, None, shape="Qwen3-0.6B")
    if failed:
        raise DSparkError(f"These checks failed: {'; '.join(failed)}.")
