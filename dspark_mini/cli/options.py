"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

TargetName = Annotated[
    str | None,
    Option(
        "--target",
        help="smollm2-135m, qwen3-mini, qwen3-0.6b, qwen3-4b, a folder or a hub id. "
        "[default: DSPARK_TARGET, or else qwen3-0.6b on CUDA and smollm2-135m on a CPU]",
    ),
]
DrafterNames = Annotated[
    list[str] | None,
    Option("--drafter", help="dspark, dflash, eagle3, ngram, a folder or a hub id; repeatable."),
]
Device = Annotated[str | None, Option(help="cpu or cuda. [default: cuda if there is one]")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. [default: the device's fastest]")
]
PromptFiles = Annotated[
    list[Path] | None,
    Option("--prompts", help="A .jsonl, .csv or .txt file; may be repeated. [default: shipped]"),
]
PerDomain = Annotated[int | None, Option(min=1, help="Use the first N prompts of each domain.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest response.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Seed = Annotated[int, Option(min=0, help="The same seed repeats a run.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Save = Annotated[Path | None, Option(help="Also write the table to this new CSV file.")]
DrafterName = Annotated[str, Option("--drafter", help="dspark, dflash, eagle3 or a folder.")]
