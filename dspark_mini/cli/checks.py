"""``dspark check-cuda`` and ``dspark rehearse``."""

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


def rehearse(
    prompts: Annotated[
        int | None, Option(min=8, help="Requests at once. [default: 128 on a GPU, 8 on a CPU]")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=20, help="The longest response. [default: 200, or 20 on a CPU]")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Training steps.")] = 3,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Take random weights of Qwen3-0.6B's shape through every stage, and report peak memory."""
    from dspark_mini.experiments.checks import rehearsal
    from dspark_mini.model import synthetic
    from dspark_mini.model.tokenizer import Tokenizer
    from dspark_mini.storage import DATA, require_unused

    if save is not None:
        require_unused(save)
    tokenizer = Tokenizer(DATA / "qwen3-mini")
    target = synthetic.random_target(synthetic.QWEN3_0_6B, device, dtype, tokenizer)
    usual = (128, 200) if target.device.type == "cuda" else (8, 20)
    prompts, tokens = prompts or usual[0], max_new_tokens or usual[1]
    table = rehearsal(target, prompts, tokens, steps)
    settings = {"shape": "Qwen3-0.6B", "prompts": prompts, "max_new_tokens": tokens, "steps": steps}
    report(table, target, as_json, save, **settings)
