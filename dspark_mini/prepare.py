"""Drafters for a target that has none, as good as a time budget allows."""

import math
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from numbers import Real
from pathlib import Path

from dspark_mini.drafters.checkpoint import load_model, save_calibration
from dspark_mini.drafters.loading import TRAINED, as_drafter, existing_folder, trained_folder
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.evaluation.confidence import fit_calibration, record_rounds
from dspark_mini.evaluation.frontier import mixed
from dspark_mini.evaluation.speed import timed
from dspark_mini.model.target import Target
from dspark_mini.progress import say
from dspark_mini.prompts import Prompt, shipped_prompts
from dspark_mini.storage import digest, read_json, remove, require_unused, workspace, write_json
from dspark_mini.training.features import cache_bytes, make_example
from dspark_mini.training.loop import train
from dspark_mini.training.pipeline import train_drafter
from dspark_mini.training.recipe import SMALL_BUDGET, named_recipe
from dspark_mini.training.responses import BATCH, RESPONSE_TOKENS, Response
from dspark_mini.training.start import draft_config, frequent_tokens, new_model

FORMAT = 1  #: Of ``plan.json``.
MINUTES = 20.0  #: The default budget.
MAX_EPOCHS = 6  #: When the prompts or the disk run out, spare time goes into up to this many.
CALIBRATION_PROMPTS = 36


@dataclass(frozen=True)
class Plan:
    """How many responses, and how many steps on them, each of a target's drafters gets."""

    responses: int
    steps: int


def prepare(
    target: Target, kinds: Sequence[str] = ("dspark",), minutes: float | None = None
) -> None:
    """Train and calibrate those ``kinds`` of drafter that :func:`.load_drafter` cannot find.

    It says what it is doing, and carries on if it was interrupted. The first call fits all its
    drafters into about ``minutes``, by default 20. Later ones get the same data and steps, to
    compare fairly, so another budget is refused once a drafter is there.
    """
    if isinstance(kinds, str):
        raise DSparkError(f"kinds must be a list, such as [{kinds!r}].")
    if unknown := set(kinds) - set(TRAINED):
        raise DSparkError(f"Only {', '.join(TRAINED)} can be prepared, not {min(unknown)!r}.")
    if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes < math.inf):
        raise DSparkError(f"minutes must be above 0, got {minutes!r}.")
    missing = [kind for kind in dict.fromkeys(kinds) if existing_folder(kind, target) is None]
    if not missing and minutes is None:
        return
    root = trained_folder("dspark", target).parent
    plan = _earlier_plan(root, minutes, bool(missing))
    if not missing:
        return
    for kind in missing:
        require_unused(root / kind)
    say(f"{target.name} has no {' or '.join(missing)} drafter yet. Preparing, into {root}.")
    say("If you stop it, it carries on next time. The target smollm2-135m needs no such wait.")

    # Features are large and quick to remake, so they stay off DSPARK_HOME, which may be a Drive.
    with workspace(digest(str(root))) as features:
        if plan is None:
            remove(features)  # those of another plan would count against the free disk
            plan = _new_plan(root, target, missing, minutes or MINUTES)
        say(f"Each drafter trains for {plan.steps:,} steps on {plan.responses:,} responses.")
        prompts = mixed(shipped_prompts("train"), plan.responses)
        for kind in missing:
            unfinished, recipe = root / f"{kind}.uncalibrated", named_recipe("small", kind)
            if (root / kind / "config.json").exists():  # by a run that this one waited for
                continue
            if not unfinished.exists():
                config = draft_config(kind, target, recipe)
                train_drafter(
                    target,
                    config,
                    prompts,
                    recipe,
                    unfinished,
                    plan.steps,
                    progress=True,
                    feature_folder=features,
                )
            _calibrate(unfinished, target)
            unfinished.rename(root / kind)


def read_plan(path: Path) -> Plan:
    """The plan in a ``plan.json``."""
    saved = read_json(path)
    if saved.get("format") != FORMAT:
        raise DSparkError(f"{path} has format {saved.get('format')!r}: upgrade dspark-mini.")
    for key in ("responses", "steps"):
        require_integer(f"{key} in {path}", saved.get(key), 1)
    return Plan(saved["responses"], saved["steps"])


def fit_plan(seconds: float, per_response: float, per_step: float, available: int) -> Plan:
    """The most data that can be made and trained on in ``seconds``, at the recipe's epochs."""
    steps_each = SMALL_BUDGET.epochs / SMALL_BUDGET.batch_size
    responses = min(available, int(seconds / (per_response + steps_each * per_step)))
    if responses < SMALL_BUDGET.batch_size:
        raise DSparkError(
            f"The time and the free disk allow only {max(0, responses)} training responses on "
            "this machine. Allow more minutes, or use the target smollm2-135m."
        )
    steps = int((seconds - responses * per_response) / per_step)
    return Plan(responses, min(steps, MAX_EPOCHS * responses // SMALL_BUDGET.batch_size))


def measure_plan(target: Target, kinds: Sequence[str], seconds: float) -> Plan:
    """Time a little of each stage, and fit the rest into what is left of ``seconds``."""
    deadline, prompts = time.monotonic() + seconds, shipped_prompts("train")
    sample, writing = _time_responses(target, mixed(prompts, BATCH), seconds / 25)
    layers = draft_config(kinds[0], target, SMALL_BUDGET).feature_layers
    read = partial(make_example, target, feature_layers=layers, temperature=0.7)
    examples, reading = timed(lambda: [read(response) for response in sample], target.device)

    per_step = 0.0
    for kind in kinds:
        recipe, size = named_recipe("small", kind), target.config.vocab_size
        vocabulary = frequent_tokens(sample, recipe.draft_vocabulary, size)
        model = new_model(draft_config(kind, target, recipe), target, recipe, examples, vocabulary)
        per_step += min(report["seconds"] for report in train(model, examples, recipe, 3)[1:])

    tokens, config = max(len(example.tokens) for example in examples), target.config
    each = cache_bytes(tokens, len(layers) + 1, config.hidden_size, target.dtype.itemsize)
    available = min(len(prompts), shutil.disk_usage(tempfile.gettempdir()).free // (2 * each))
    calibrating = len(kinds) * CALIBRATION_PROMPTS * 8 * writing  # whole blocks, in small batches
    left = 0.9 * (deadline - time.monotonic()) - calibrating  # a tenth is for saving and loading
    return fit_plan(left, writing + reading / len(sample), per_step, available)


def _time_responses(
    target: Target, prompts: list[Prompt], limit: float
) -> tuple[list[Response], float]:
    """A few responses, stretched to full length, and the seconds that one takes in a batch."""
    start, engine, begun = time.monotonic(), Engine(target, max_batch=BATCH), {}
    for index, completion in engine.stream(prompts, RESPONSE_TOKENS, 0.7, 20, seed=0):
        begun[index] = completion.token_ids
        if time.monotonic() - start > limit and len(completion.token_ids) > 8:
            break
    per_token = (time.monotonic() - start) / sum(map(len, begun.values()))
    full = [(ids * RESPONSE_TOKENS)[:RESPONSE_TOKENS] for ids in list(begun.values())[:4]]
    return list(map(Response, prompts, full)), per_token * RESPONSE_TOKENS


def _earlier_plan(root: Path, minutes: float | None, training: bool) -> Plan | None:
    """The plan to follow, or ``None`` if a new one can be made for these ``minutes``."""
    path = root / "plan.json"
    plan = read_plan(path) if path.exists() else None
    budget = read_json(path).get("minutes", MINUTES) if plan else MINUTES
    if minutes in (None, budget):
        return plan
    if training and not (plan and any(root.glob("*/config.json"))):
        return None
    if plan is None:
        raise DSparkError(
            f"minutes={minutes:g} cannot apply, since there is no drafter left to prepare. "
            "To train another, use dspark train."
        )
    raise DSparkError(
        f"minutes={minutes:g} cannot apply, since the drafters in {root} follow a plan for "
        "another budget. Leave it out to keep to that plan, or move the folder to start again."
    )


def _new_plan(root: Path, target: Target, kinds: Sequence[str], minutes: float) -> Plan:
    say(f"It takes about {minutes:g} minutes. First, timing this machine.")
    plan = measure_plan(target, kinds, 60 * minutes)
    write_json(root / "plan.json", {"format": FORMAT, "minutes": minutes, **asdict(plan)})
    return plan


def _calibrate(folder: Path, target: Target) -> None:
    drafter = as_drafter(load_model(folder, target))
    prompts = mixed(shipped_prompts("validation"), CALIBRATION_PROMPTS)
    rounds = record_rounds(drafter, prompts, progress=True)
    save_calibration(fit_calibration(rounds), folder, {"rounds": len(rounds.accepted)})
