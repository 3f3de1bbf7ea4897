"""Drafters for a target that has none, as good as a time budget allows."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path

import pandas as pd

from dspark_mini.drafters.checkpoint import CALIBRATION, load_model, save_calibration
from dspark_mini.drafters.loading import TRAINED, existing_folder, trained_folder
from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION, save_lookup
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.replay import Replay
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.evaluation.compare import compare
from dspark_mini.evaluation.confidence import fit_calibration, record_temperatures
from dspark_mini.evaluation.frontier import mixed
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar, say
from dspark_mini.prompts import shipped_prompts
from dspark_mini.storage import (
    digest,
    home,
    read_json,
    remove,
    require_unused,
    workspace,
    write_json,
)
from dspark_mini.training.budget import (
    growing_data,
    has_room,
    next_portion,
    train_together,
    trial_pace,
)
from dspark_mini.training.features import FeatureCache
from dspark_mini.training.lookup import fit_lookup
from dspark_mini.training.loop import Trainer
from dspark_mini.training.pipeline import run_record, save_trained
from dspark_mini.training.recipe import named_recipe
from dspark_mini.training.responses import Response, gather_responses
from dspark_mini.training.start import draft_config, frequent_tokens, new_model

FORMAT = 1  #: Of ``plan.json``.
MINUTES = 20.0  #: The default budget.
MIN_STEPS = 8
MAX_EPOCHS = 6  #: When the prompts or the disk run out, spare time goes into up to this many.
DATA_SHARE = 0.25  #: The least of the budget that goes to data, however slow training seems.
CLOSING_SHARE = 0.09  #: What is kept for the lookup head, scoring and calibration.
#: The fewest and the most prompts for each of those.
LOOKUP_PROMPTS, SCORED_PROMPTS, CALIBRATION_PROMPTS = (16, 400), (6, 96), (6, 24)
HELD_OUT_TOKENS = 128


@dataclass(frozen=True)
class Plan:
    """How many responses, and how many steps on them, each of a target's drafters gets."""

    responses: int
    steps: int


def prepare(
    target: Target, kinds: Sequence[str] = ("dspark",), minutes: float | None = None
) -> pd.DataFrame | None:
    """Train and calibrate those ``kinds`` of drafter that :func:`.load_drafter` cannot find.

    DSpark also gets its lookup head. It says what it is doing, and carries on if it was
    interrupted. The first call fits all its drafters into ``minutes``, by default 20. Later ones
    get the same data and steps, to compare fairly, so another budget is refused once a drafter is
    there.

    Returns:
        The new drafters beside n-gram lookup, as :func:`.compare` scores them, if there are any.
    """
    if isinstance(kinds, str):
        raise DSparkError(f"kinds must be a list, such as [{kinds!r}].")
    if unknown := set(kinds) - set(TRAINED):
        raise DSparkError(f"Only {', '.join(TRAINED)} can be prepared, not {min(unknown)!r}.")
    if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes < math.inf):
        raise DSparkError(f"minutes must be above 0, got {minutes!r}.")
    missing = [kind for kind in dict.fromkeys(kinds) if existing_folder(kind, target) is None]
    if not missing and minutes is None:
        return None
    root = trained_folder("dspark", target).parent
    plan, minutes = _earlier_plan(root, minutes, bool(missing))
    if not missing:
        return None
    for kind in missing:
        require_unused(root / kind)
    say(f"{target.name} has no {' or '.join(missing)} drafter yet. Preparing, into {root}.")
    say("If you stop it, it carries on next time. The target smollm2-135m needs no such wait.")

    # Features are large and quick to remake, so they stay off DSPARK_HOME, which may be a Drive.
    with workspace(digest(str(root))) as features:
        # Another run, which this one waited for, may have made some of them.
        missing = [kind for kind in missing if not (root / kind / "config.json").exists()]
        if plan is None and missing:
            plan = _earlier_plan(root, minutes, True)[0]
        return _Preparation(target, missing, root, features, minutes).run(plan) if missing else None


def read_plan(path: Path) -> Plan:
    """The plan in a ``plan.json``."""
    saved = read_json(path)
    if saved.get("format") != FORMAT:
        raise DSparkError(f"{path} has format {saved.get('format')!r}: upgrade dspark-mini.")
    for key in ("responses", "steps"):
        require_integer(f"{key} in {path}", saved.get(key), 1)
    return Plan(saved["responses"], saved["steps"])


class _Preparation:
    """One run: data, then training, then what is fitted to the finished weights."""

    def __init__(
        self, target: Target, kinds: list[str], root: Path, features: Path, minutes: float
    ) -> None:
        self.target, self.root, self.features, self.minutes = target, root, features, minutes
        self.start = time.monotonic()
        self.folders = {kind: root / f"{kind}.uncalibrated" for kind in kinds}
        self.recipes = {kind: named_recipe("small", kind) for kind in kinds}
        self.configs = {k: draft_config(k, target, recipe) for k, recipe in self.recipes.items()}
        self.recipe, self.layers = self.recipes[kinds[0]], self.configs[kinds[0]].feature_layers

    def run(self, plan: Plan | None) -> pd.DataFrame:
        if plan is None:
            for stale in self.root.glob("*.uncalibrated"):  # of another plan
                remove(stale)
            say(f"It takes about {self.minutes:g} minutes.")
            plan, held_out = self._train_in_time()
            deadline = self.start + 60 * self.minutes
        else:
            say(f"Each drafter trains for {plan.steps:,} steps on {plan.responses:,} responses.")
            plan, held_out = self._train_as_planned(plan), self._held_out(plan.responses)
            deadline = time.monotonic() + CLOSING_SHARE * 60 * self.minutes
        table = self._finish(*held_out, deadline).assign(**asdict(plan))
        say(f"Accepted length on {len(held_out[1].texts)} held-out prompts, at temperature 0.7:")
        for row in table.itertuples():
            gain = "" if row.drafter == "ngram" else f", {row.gain:+.0%} on ngram"
            say(f"  {row.drafter:<14}{row.accepted_length:.2f}{gain}")
        return table

    def _train_in_time(self) -> tuple[Plan, tuple[list[Response], Replay]]:
        """Make data while training would otherwise have too little, and train until time is up."""
        budget, recipe, prompts = 60 * self.minutes, self.recipe, shipped_prompts("train")
        data = growing_data(
            self.target, mixed(prompts, len(prompts)), self.layers, recipe, self.features
        )
        end = self.start + (1 - CLOSING_SHARE) * budget
        pace, making, since = None, 0.0, time.monotonic()
        with progress_bar("responses", 0, "response", True) as bar:
            for responses, examples in data:
                count, making = len(responses), making + time.monotonic() - since
                pace = pace or self._first_pace(responses, examples)
                each, left, since = making / count, end - time.monotonic(), time.monotonic()
                if count == next_portion(0) and left < -budget / 10:
                    raise DSparkError(
                        f"{self.minutes:g} minutes are too few for {self.target.name} on this "
                        "machine. Allow more, or use the target smollm2-135m."
                    )
                training = pace * recipe.epochs / recipe.batch_size  # seconds for each response
                wanted = (left + count * each) / (1.1 * each + training)  # a tenth are held out
                wanted = max(wanted, DATA_SHARE * budget / max(each, 1e-6))
                bar.total = max(count, min(round(wanted), len(prompts)))
                bar.update(count - bar.n)
                if count + next_portion(count) / 2 > wanted or not has_room(examples):
                    bar.total = count
                    break
        held_out = self._held_out(count)  # now, so that training absorbs whatever this takes
        most = max(MIN_STEPS, MAX_EPOCHS * count // recipe.batch_size)
        plan: Plan | None = None

        def steps_left(done: int, seconds: float) -> int:
            nonlocal plan
            fitting = done + max(0, round((end - time.monotonic()) / seconds))
            steps = min(most, max(MIN_STEPS, fitting))
            if plan is None or abs(steps - plan.steps) > 0.05 * steps:  # for a run that is killed
                plan = self._saved(Plan(count, steps))
            return steps - done

        assert pace is not None
        trainers = self._trainers(responses, examples, steps_left(0, pace), resumable=True)
        train_together(list(trainers.values()), steps_left)
        return self._keep(trainers, responses), held_out

    def _train_as_planned(self, plan: Plan) -> Plan:
        if all(folder.exists() for folder in self.folders.values()):
            return plan
        prompts = mixed(shipped_prompts("train"), plan.responses)
        data = growing_data(self.target, prompts, self.layers, self.recipe, self.features)
        with progress_bar("responses", plan.responses, "response", True) as bar:
            for made in data:
                bar.update(len(made[0]) - bar.n)
        trainers = self._trainers(*made, plan.steps, resumable=True)
        train_together(list(trainers.values()))
        return self._keep(trainers, made[0])

    def _first_pace(self, responses: list[Response], examples: FeatureCache) -> float:
        """Roughly the seconds of one step for all the drafters. It only decides the data's size."""
        run_record(self.recipe, 1, 0, responses)  # it refuses useless responses
        trainers = self._trainers(responses, examples, 20, resumable=False)
        return sum(map(trial_pace, trainers.values()))

    def _trainers(
        self, responses: list[Response], examples: FeatureCache, steps: int, resumable: bool
    ) -> dict[str, Trainer]:
        trainers, target = {}, self.target
        for kind in (kind for kind, folder in self.folders.items() if not folder.exists()):
            recipe, config = self.recipes[kind], self.configs[kind]
            tokens = frequent_tokens(responses, recipe.draft_vocabulary, target.config.vocab_size)
            model = new_model(config, target, recipe, examples, tokens)
            trainers[kind] = Trainer(model, examples, recipe, steps)
            if resumable:  # the steps are not in the name, since they change as it goes
                files = [path.name for path in examples.paths]
                run = digest([asdict(recipe), config.to_dict(), files, self.minutes])
                checkpoint = home() / "runs" / f"{run}.safetensors"
                trainers[kind].optimizer.keep_in(checkpoint, len(self.folders))
        return trainers

    def _keep(self, trainers: dict[str, Trainer], responses: list[Response]) -> Plan:
        """Save the plan as it turned out, and the drafters."""
        steps = len(next(iter(trainers.values())).optimizer.history)
        plan = self._saved(Plan(len(responses), steps))
        for kind, trainer in trainers.items():
            record, run = run_record(self.recipes[kind], steps, 0, responses), trainer.optimizer
            save_trained(trainer.model, self.folders[kind], responses, record, run.history)
            run.discard_checkpoint()
        return plan

    def _saved(self, plan: Plan) -> Plan:
        record = {"format": FORMAT, "minutes": self.minutes, **asdict(plan)}
        write_json(self.root / "plan.json", record)
        return plan

    def _held_out(self, trained_on: int) -> tuple[list[Response], Replay]:
        """Text to fit the lookup head on, and text to score on, in step with the training data."""
        say("Writing held-out text.")
        fitting, validation = [], shipped_prompts("validation")
        if "dspark" in self.folders:
            count = min(len(validation), _within(trained_on / 10, LOOKUP_PROMPTS))
            fitting = gather_responses(self.target, mixed(validation, count))
        prompts = mixed(shipped_prompts("test"), _within(trained_on / 20, SCORED_PROMPTS))
        return fitting, Replay.record(self.target, prompts, self.layers, HELD_OUT_TOKENS, seed=0)

    def _finish(self, fitting: list[Response], replay: Replay, deadline: float) -> pd.DataFrame:
        """Fit the lookup head, score, and calibrate on as many prompts as there is time for."""
        say("Fitting, scoring and calibrating.")
        drafters: dict[str, Drafter] = {}
        for kind, folder in self.folders.items():
            drafters[kind] = base = load_model(folder, self.target).drafter()
            if kind == "dspark":
                drafters["dspark-lookup"] = lookup = fit_lookup(base, fitting)
                save_lookup(lookup, folder / LOOKUP, {"responses": len(fitting), "seed": 0})
        table = compare(self.target, {"ngram": NgramDrafter(), **drafters}, replay)

        each = math.inf
        for place, (name, drafter) in enumerate(reversed(drafters.items())):
            start, kind = time.monotonic(), name.removesuffix("-lookup")
            share = (deadline - start) / (len(drafters) - place)
            count = _within(share / each, CALIBRATION_PROMPTS)
            prompts = mixed(shipped_prompts("validation"), count)
            rounds = record_temperatures(drafter, prompts, HELD_OUT_TOKENS)
            file = CALIBRATION if name == kind else LOOKUP_CALIBRATION
            note = {"rounds": sum(len(part.accepted) for part in rounds)}
            save_calibration(fit_calibration(*rounds), self.folders[kind], note, file)
            each = max(1e-6, time.monotonic() - start) / count
            if name == kind:
                self.folders[kind].rename(self.root / kind)
        return table


def _within(count: float, limits: tuple[int, int]) -> int:
    return int(min(max(count, limits[0]), limits[1]))


def _earlier_plan(root: Path, minutes: float | None, training: bool) -> tuple[Plan | None, float]:
    """The plan to follow, or ``None`` if a new one can be made, and the budget in minutes."""
    path = root / "plan.json"
    plan = read_plan(path) if path.exists() else None
    budget = read_json(path).get("minutes", MINUTES) if plan else MINUTES
    if not (isinstance(budget, float | int) and 0 < budget < math.inf):
        raise DSparkError(f"minutes in {path} must be above 0, got {budget!r}.")
    if minutes is None or minutes == budget:
        return plan, budget
    if training and not (plan and any(root.glob("*/config.json"))):
        return None, minutes
    if plan is None:
        raise DSparkError(
            f"minutes={minutes:g} cannot apply, since there is no drafter left to prepare. "
            "To train another, use dspark train."
        )
    raise DSparkError(
        f"minutes={minutes:g} cannot apply, since the drafters in {root} follow a plan for "
        "another budget. Leave it out to keep to that plan, or move the folder to start again."
    )
