"""``dspark rehearse``."""

from typing import Annotated

from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.output import report


def rehearse(
    output: options.Output,
    prompts: Annotated[
        int | None, Option(min=8, help="Requests at once. [default: 128 on a GPU, 8 on a CPU]")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=20, help="The longest response. [default: 200, or 20 on a CPU]")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Training steps.")] = 3,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Take random weights of Qwen3-0.6B's shape through every stage, and report peak memory."""
    from dspark_mini.experiments.checks import rehearsal
    from dspark_mini.model import synthetic
    from dspark_mini.model.tokenizer import Tokenizer
    from dspark_mini.storage import DATA, require_new_file

    if output.save is not None:
        require_new_file(output.save)
    tokenizer = Tokenizer(DATA / "qwen3-mini")
    target = synthetic.random_target(synthetic.QWEN3_0_6B, device, dtype, tokenizer)
    usual = (128, 200) if target.device.type == "cuda" else (8, 20)
    prompts, tokens = prompts or usual[0], max_new_tokens or usual[1]
    table = rehearsal(target, prompts, tokens, steps)
    settings = {"shape": "Qwen3-0.6B", "prompts": prompts, "max_new_tokens": tokens, "steps": steps}
    report(table, target, output.as_json, output.save, **settings)
