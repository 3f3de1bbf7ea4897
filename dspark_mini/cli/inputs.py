"""Getting the prompts and the drafters that a command works on."""

from pathlib import Path
from typing import TYPE_CHECKING

from dspark_mini.errors import DSparkError

if TYPE_CHECKING:
    from dspark_mini.model.target import Target
    from dspark_mini.prompts import Prompt


def checked_inputs(
    files: list[Path] | None, per_domain: int | None, save: Path | None
) -> list["Prompt"]:
    """The prompts to measure on, once it is known that the result can be saved."""
    from dspark_mini.prompts import first_per_domain, read_prompt_files, shipped_prompts
    from dspark_mini.storage import require_new_file

    if save is not None:
        require_new_file(save)
    prompts = read_prompt_files(files) if files else shipped_prompts("test")
    return first_per_domain(prompts, per_domain)


def held_out(prompts: list["Prompt"], names: list[str], target: "Target") -> list["Prompt"]:
    """The prompts that none of the named drafters was trained on. A misspelt name fails here."""
    from dspark_mini.drafters.finding import drafter_folder
    from dspark_mini.drafters.loading import split_lookup
    from dspark_mini.model.loading import TARGETS
    from dspark_mini.progress import say
    from dspark_mini.training.seen import unseen

    prepare_default(target, names)
    for name in [name for name in names if name != "ngram" and name not in TARGETS]:
        folder = drafter_folder(split_lookup(name)[0], target)
        count, prompts = len(prompts), unseen(prompts, folder)
        if not prompts:
            raise DSparkError(f"{name} was trained on all of these prompts. Give it others.")
        if len(prompts) < count:
            say(
                f"{name} was trained on {count - len(prompts):,} of these prompts, so only the "
                f"{len(prompts):,} held-out ones are used."
            )
    return prompts


def prepare_default(target: "Target", names: list[str]) -> None:
    """The default target of a GPU ships no drafters, so a command that needs one makes it."""
    from dspark_mini.drafters.loading import TRAINED, existing_folder
    from dspark_mini.model.loading import DEFAULT_TARGETS

    if target.name == DEFAULT_TARGETS["cuda"] and target.device.type == "cuda":
        kinds = [name.removesuffix("-lookup") for name in names]
        missing = [kind for kind in kinds if kind in TRAINED and not existing_folder(kind, target)]
        if missing:
            from dspark_mini.prepare import prepare

            prepare(target, missing)
