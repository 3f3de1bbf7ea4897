"""Making data and training against the clock.

Nothing here rests on one timing. Data is added until there is enough for the time that is left, and
the length of the run is worked out again after every step.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import median

from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt
from dspark_mini.training.features import SHARD, FeatureCache
from dspark_mini.training.loop import Trainer
from dspark_mini.training.recipe import Recipe
from dspark_mini.training.responses import BATCH, Response, gather_responses

RECENT = 15  #: The pace of training is the median of this many steps.


def growing_data(
    target: Target,
    prompts: Sequence[Prompt],
    feature_layers: Sequence[int],
    recipe: Recipe,
    folder: Path,
) -> Iterator[tuple[list[Response], FeatureCache]]:
    """The responses to more and more of ``prompts``, with their features in ``folder``.

    The portions are the same in every run, so a second one finds them in the caches.
    """
    responses: list[Response] = []
    while (done := len(responses)) < len(prompts):
        portion = prompts[done : done + next_portion(done)]
        responses = responses + gather_responses(target, portion)
        yield responses, FeatureCache(target, responses, feature_layers, recipe.temperature, folder)


def next_portion(done: int) -> int:
    """How many responses follow the first ``done``: few at first, in case the machine is slow."""
    return max(SHARD, min(done, BATCH * max(1, done // (16 * BATCH))))


def has_room(examples: FeatureCache) -> bool:
    """Whether, with the next portion, the features would still leave half of the disk's room."""
    used = sum(path.stat().st_size for path in examples.paths)
    wanted = used * (1 + next_portion(len(examples)) / len(examples))
    return wanted <= (used + shutil.disk_usage(examples.paths[0].parent).free) / 2


def trial_pace(trainer: Trainer) -> float:
    """The seconds of the quickest of three steps. Those that the loss scaler skips do not count."""
    run = trainer.optimizer
    whole = (run.history[-1]["seconds"] for _ in trainer.run() if not run.skipped)
    return min(list(islice(whole, 3)) or [run.history[-1]["seconds"]])


def train_together(
    trainers: Sequence[Trainer], steps_left: Callable[[int, float], int] | None = None
) -> None:
    """Let the trainers take turns, so that however long they go on, all get the same steps.

    Given the steps done and the seconds that one now takes for all of them, ``steps_left`` says how
    many more there are to be. The learning rate and the recipe's phases follow.
    """
    optimizers, seconds = [trainer.optimizer for trainer in trainers], []
    runs = [trainer.run() for trainer in trainers]
    done = min(len(optimizer.history) for optimizer in optimizers)
    total = max(max(optimizer.steps, len(optimizer.history)) for optimizer in optimizers)
    with progress_bar("training", total, "step", True, done) as bar:
        while done < total:
            start = time.monotonic()
            for optimizer, run in zip(optimizers, runs, strict=True):
                optimizer.steps = total
                if len(optimizer.history) == done:  # after a kill, some may be ahead
                    next(run)
            done += 1
            seconds.append(time.monotonic() - start)
            if steps_left is not None and len(seconds) > 2:
                bar.total = total = done + steps_left(done, median(seconds[-RECENT:]))
            bar.update()
    for optimizer, run in zip(optimizers, runs, strict=True):
        optimizer.steps = total
        list(run)  # no step is left, but this puts its weights in order
