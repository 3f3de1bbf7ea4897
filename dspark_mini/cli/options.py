"""Options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from dspark_mini.model.target import Target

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
    Option(
        "--drafter",
        help="dspark, dspark-lookup, dflash, eagle3, ngram, a folder or a hub id; repeatable.",
    ),
]
Device = Annotated[str | None, Option(help="cpu or cuda. [default: cuda if there is one]")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. [default: the device's fastest]")
]
PromptFiles = Annotated[
    list[Path] | None,
    Option(
        "--prompts", help="A .jsonl, .json, .csv, .tsv or .txt file; repeatable. [default: shipped]"
    ),
]
PerDomain = Annotated[int | None, Option(min=1, help="Use the first N prompts of each domain.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest response.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Seed = Annotated[int, Option(min=0, help="The same seed repeats a run.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Save = Annotated[Path | None, Option(help="Also write the table to this new CSV file.")]
DrafterName = Annotated[
    str, Option("--drafter", help="dspark, dspark-lookup, dflash, eagle3 or a folder.")
]


@dataclass(frozen=True)
class Model:
    """The options that choose a target."""

    target_name: TargetName = None
    device: Device = None
    dtype: Dtype = None

    def load(self) -> "Target":
        """Load it."""
        from dspark_mini import load_target

        return load_target(self.target_name, self.device, self.dtype)


@dataclass(frozen=True)
class Sampling:
    """How a measuring command samples. The library's functions take these by the same names."""

    max_new_tokens: MaxNewTokens = 128
    temperature: Temperature = 0.7
    seed: Seed = 0


@dataclass(frozen=True)
class Output:
    """Where a table goes."""

    as_json: Json = False
    save: Save = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass that ``command`` takes as the options that are its fields."""
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    flat = [p for p in own if p.name not in groups] + [
        Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for group in groups.values()
        for field in fields(group)
    ]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
