"""How the shipped prompts, corpus and ``qwen3-mini`` are made. Each step can be resumed."""

from pathlib import Path

from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt, read_prompts, shipped_prompts, write_prompt_file
from dspark_mini.storage import DATA, caching, digest, home, require_new_file
from dspark_mini.training.pretrain import conversation, pretrain_mini
from dspark_mini.training.prompt_writer import write_prompts
from dspark_mini.training.responses import (
    gather_responses,
    shipped_responses,
    target_key,
    write_responses,
)
from dspark_mini.training.task_writer import write_tasks

PROMPT_BATCHES = 144
MINI_STEPS = 2400


def remake_prompts(target: Target, path: Path, batches: int = PROMPT_BATCHES) -> int:
    """Have ``target`` write prompts, drop the repeats, and return how many were saved."""
    require_new_file(path)
    openers = (DATA / "openers.toml").read_text(encoding="utf-8")
    prompts: dict[str, Prompt] = {}
    with progress_bar("prompts", batches, "batch", show=True) as bar:
        for seed in range(batches):
            saved = home() / "prompts" / f"{digest([target_key(target), openers, seed])}.jsonl"
            batch = read_prompts(saved) if saved.exists() else write_prompts(target, seed)
            if batch and not saved.exists():
                with caching():
                    write_prompt_file(saved, batch)
            for prompt in batch:
                prompts.setdefault(prompt.text, prompt)
            bar.update()
    if not prompts:
        raise DSparkError(f"{target.name} wrote no prompt.")
    write_prompt_file(path, prompts.values())
    return len(prompts)


def remake_tasks(target: Target, path: Path, count: int | None = None) -> int:
    """Make up to ``count`` prompts from the responses to the written ones, and return how many."""
    require_new_file(path)
    responses = gather_responses(target, read_prompts(DATA / "prompts.jsonl"), progress=True)
    exchanges = ((r.prompt, target.tokenizer.decode(r.token_ids)) for r in responses)
    tasks = list(dict.fromkeys(write_tasks(exchanges)))[:count]
    if not tasks:
        raise DSparkError(f"No task can be made from the responses of {target.name}.")
    write_prompt_file(path, tasks)
    return len(tasks)


def remake_corpus(target: Target, path: Path, afresh: bool = False) -> int:
    """Save a response to every shipped prompt, and return the number of response tokens.

    Those that the shipped corpus already has are kept, unless ``afresh``.
    """
    require_new_file(path)
    responses = gather_responses(target, shipped_prompts(), progress=True, afresh=afresh)
    write_responses(path, target, responses)
    return sum(len(response.token_ids) for response in responses)


def remake_mini(
    teacher: Target, folder: Path, steps: int = MINI_STEPS, responses: int | None = None
) -> float:
    """Pretrain ``qwen3-mini`` on the teacher's shipped corpus, and return its validation loss."""
    texts: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for response in shipped_responses(teacher)[:responses]:
        finished = response.token_ids[-1] in teacher.stop_token_ids
        reply = teacher.tokenizer.decode(response.token_ids)
        texts[response.prompt.split].append(conversation(response.prompt.text, reply, finished))
    if not texts["train"]:
        raise DSparkError(f"No corpus ships for {teacher.name}.")
    return pretrain_mini(texts["train"], texts["validation"], steps, folder, progress=True)
