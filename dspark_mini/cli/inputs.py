"""Getting the prompts and the drafters that a command works on."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dspark_mini.model.target import Target
    from dspark_mini.prompts import Prompt


def checked_inputs(
    files: list[Path] | None, per_domain: int | None, save: Path | None
) -> list["Prompt"]:
    """The prompts to measure on, once it is known that the result can be saved."""
    from dspark_mini.prompts import first_per_domain, read_prompt_files, shipped_prompts
    from dspark_mini.storage import require_unused

    if save is not None:
        require_unused(save)
    prompts = read_prompt_files(files) if files else shipped_prompts("test")
    return first_per_domain(prompts, per_domain)


def prepare_default(target: "Target", names: list[str]) -> None:
    """The default target of a GPU ships no drafters, so a command that needs one makes it."""
    from dspark_mini.drafters.loading import TRAINED, existing_folder
    from dspark_mini.model.loading import DEFAULT_TARGETS

    if target.name == DEFAULT_TARGETS["cuda"] and target.device.type == "cuda":
        missing = [name for name in names if name in TRAINED and not existing_folder(name, target)]
        if missing:
            from dspark_mini.prepare import prepare

            prepare(target, missing)
