"""Which prompts a drafter was trained on, so that it is never scored on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dspark_mini.drafters.checkpoint import training_stages
from dspark_mini.prompts import Prompt, shipped_prompts
from dspark_mini.storage import digest


def prompt_record(prompts: Sequence[Prompt]) -> dict[str, Any]:
    """For a training record: whether any prompt is a shipped one, and a hash of each other one."""
    hashes, shipped = _hashes(prompts), _hashes(shipped_prompts("train"))
    return {"shipped": bool(hashes & shipped), "others": " ".join(sorted(hashes - shipped))}


def unseen(prompts: Sequence[Prompt], folder: Path) -> list[Prompt]:
    """Those of ``prompts`` that the drafter in ``folder`` was not trained on, by its record.

    As in the split, a conversation goes by its first user turn. A run that has no record of its
    prompts is taken to have used the shipped ones.
    """
    seen: set[str] = set()
    for stage in training_stages(folder):
        record = stage.get("prompts", {"shipped": True, "others": ""})
        seen.update(record["others"].split())
        seen.update(_hashes(shipped_prompts("train")) if record["shipped"] else ())
    return [prompt for prompt in prompts if prompt.split != "train" or _hash(prompt) not in seen]


def _hashes(prompts: Sequence[Prompt]) -> set[str]:
    return set(map(_hash, prompts))


def _hash(prompt: Prompt) -> str:
    return digest(prompt.text)[:10]
