"""From prompts to a saved drafter. Every stage keeps its work, so a killed run can be run again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dspark_mini.decode import begin
from dspark_mini.drafters.checkpoint import (
    Build,
    blank_model,
    built,
    load_model,
    save_model,
    training_record,
)
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.finding import weights_hash
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, WriteError, require_integer
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.target import Target
from dspark_mini.progress import say
from dspark_mini.prompts import Prompt
from dspark_mini.storage import (
    digest,
    home,
    read_json,
    remove,
    require_room,
    require_unused,
    workspace,
)
from dspark_mini.training.features import FeatureCache
from dspark_mini.training.loop import Losses, train
from dspark_mini.training.recipe import Recipe
from dspark_mini.training.responses import RESPONSE_TOKENS, Response, gather_responses
from dspark_mini.training.seen import prompt_record
from dspark_mini.training.start import frequent_tokens, new_model

MIN_WINDOW = 256  #: A drafter looks back as far as its longest training sequence, or this far.


def train_drafter(
    target: Target,
    config: DraftConfig,
    prompts: Sequence[Prompt],
    recipe: Recipe,
    folder: Path | str,
    steps: int | None = None,
    response_tokens: int = RESPONSE_TOKENS,
    seed: int = 0,
    progress: bool = False,
    start_from: Path | None = None,
    feature_folder: Path | None = None,
    build: Build | None = None,
    losses: Losses | None = None,
) -> list[dict[str, float]]:
    """Generate responses, cache their features, train, and save to ``folder``.

    Args:
        target: The model to draft for.
        config: The drafter's shape.
        prompts: What to train on. Held-out prompts are left out, and shipped responses are used
            where they exist.
        recipe: How to train.
        folder: A new or empty folder for the result.
        steps: The number of updates. Left out, it follows from the recipe's epochs.
        response_tokens: The longest response.
        seed: Fixes the starting weights and the order of training.
        progress: Whether to show bars.
        start_from: A drafter to train further. Its shape replaces ``config`` and that of the
            recipe, and it skips the recipe's short blocks.
        feature_folder: Where the features go. Left out, they go under ``DSPARK_HOME`` or, if that
            cannot take them, into a temporary folder.
        build: Puts parts of your own into the model before training: see :func:`.load_model`.
        losses: Scores one batch: see :func:`.train`. Nothing can tell whether your code has changed
            since a kill, so a run with ``build`` or ``losses`` always starts at its first step.

    Returns:
        The losses at each step.
    """
    require_unused(folder := Path(folder))
    require_integer("seed", seed, 0, 2**63 - 1)
    prompts = _checked_prompts(target, prompts, response_tokens)
    steps = recipe.steps_for(len(prompts)) if steps is None else steps
    require_integer("steps", steps, 1)
    model = None
    if start_from is not None:
        model = _resumed(Path(start_from), target, build, seed)
        model.config.require_trainable()
        config, recipe = model.config, _recipe_for(model, recipe)
    elif build is not None:  # a fault in it should not wait for the responses either
        config = replace(
            config, feature_layers=built(blank_model(config, target), build).config.feature_layers
        )

    responses = gather_responses(target, prompts, response_tokens, progress)
    record = run_record(recipe, steps, seed, responses)
    if start_from is not None:
        record["started_from"] = training_record(Path(start_from))
    cache = partial(
        FeatureCache,
        target,
        responses,
        config.feature_layers,
        recipe.temperature,
        progress=progress,
    )
    with _features(cache, feature_folder, digest(str(folder.resolve()))) as examples:
        if model is None:
            size = target.config.vocab_size
            vocabulary = frequent_tokens(responses, recipe.draft_vocabulary, size)
            model = new_model(config, target, recipe, examples, vocabulary, seed)
            model = model if build is None else built(model, build, seed)
        require_room(folder, sum(tensor.nbytes for tensor in model.state_dict().values()))
        start = start_from and weights_hash(Path(start_from))
        run = digest([record, config.to_dict(), [path.name for path in examples.paths], start])
        checkpoint = None if build or losses else home() / "runs" / f"{run}.safetensors"
        history = train(model, examples, recipe, steps, seed, losses, checkpoint, progress)

    save_trained(model, folder, responses, record, history)
    if checkpoint is not None:
        remove(checkpoint)
    return history


def run_record(
    recipe: Recipe, steps: int, seed: int, responses: Sequence[Response]
) -> dict[str, Any]:
    """What a run is given, for the drafter's record. Responses that teach nothing are refused."""
    if all(len(response.token_ids) < 2 for response in responses):
        raise DSparkError("Every response ended at its first token, so there is nothing to learn.")
    record = {"recipe": asdict(recipe), "steps": steps, "seed": seed, "responses": len(responses)}
    return record | {"prompts": prompt_record([response.prompt for response in responses])}


def save_trained(
    model: DrafterWeights,
    folder: Path,
    responses: Sequence[Response],
    record: dict[str, Any],
    history: list[dict[str, float]],
) -> None:
    """Save a drafter with its record, and with a window that covers what it was trained on."""
    target, window = model.target, model.config.window
    record = record | {"response_tokens": sum(len(response.token_ids) for response in responses)}
    record["seconds"] = round(sum(report["seconds"] for report in history))
    record |= {"hardware": describe_hardware(target.device), "dtype": dtype_name(target.dtype)}
    if "started_from" not in record or window is not None:
        longest = max(len(target.encode(r.prompt)) + len(r.token_ids) for r in responses)
        model.config = replace(model.config, window=max(window or MIN_WINDOW, longest))
    save_model(model, folder, record, history)


def _checked_prompts(target: Target, prompts: Sequence[Prompt], tokens: int) -> list[Prompt]:
    """The training split, checked now and not an hour into generation."""
    require_integer("The response length", tokens, 2)
    listed = list(prompts) if isinstance(prompts, Iterable) else [prompts]
    if not all(isinstance(prompt, Prompt) for prompt in listed):
        raise DSparkError("prompts must be a list of Prompts: use read_prompts or Prompt.of.")
    chosen = [prompt for prompt in dict.fromkeys(listed) if prompt.split == "train"]
    if not chosen:
        raise DSparkError("No prompt is left to train on once the held-out ones are set aside.")
    for prompt in chosen:
        try:
            begin(target, prompt, tokens)
        except DSparkError as error:
            raise DSparkError(f"In the prompt that starts {prompt.text[:40]!r}: {error}") from None
    return chosen


def _resumed(folder: Path, target: Target, build: Build | None, seed: int) -> Any:
    """A saved model. ``build`` either restores the parts that it was saved with, or adds some."""
    if build is None or "own_parts" in read_json(folder / "config.json").get("dspark_mini", {}):
        return load_model(folder, target, build)
    return built(load_model(folder, target), build, seed)


def _recipe_for(model: DrafterWeights, recipe: Recipe) -> Recipe:
    """The recipe as it applies to a model that is already trained, and so as it is recorded."""
    config, depth = model.config, model.target.config.num_hidden_layers
    return replace(
        recipe,
        layers=config.stack.num_hidden_layers,
        feature_depths=tuple((layer + 0.5) / depth for layer in config.feature_layers),
        rank=config.rank if config.head else recipe.rank,
        draft_vocabulary=len(model.vocabulary) if model.is_restricted else None,
        short_share=0,
    )


@contextmanager
def _features(
    cache: Callable[[Path], FeatureCache], folder: Path | None, key: str
) -> Iterator[FeatureCache]:
    """The features in ``folder``, or else wherever there is room for them."""
    with ExitStack() as stack:
        try:
            examples = cache(folder or home() / "features")
        except WriteError as error:
            if folder is not None:
                raise
            try:
                say(f"{error} Trying the temporary folder.")
                examples = cache(stack.enter_context(workspace(key)))
            except WriteError as second:
                advice = "Use fewer prompts, or point DSPARK_HOME at a larger disk."
                raise WriteError(f"{error} {second} {advice}") from None
        yield examples
