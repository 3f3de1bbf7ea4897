"""From prompts to a saved drafter. Every stage keeps its work, so a killed run can be run again."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dspark_mini.decode import begin
from dspark_mini.drafters.checkpoint import load_model, save_model, training_record
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.storage import digest, home, require_unused
from dspark_mini.training.features import FeatureCache
from dspark_mini.training.loop import train
from dspark_mini.training.recipe import Recipe
from dspark_mini.training.responses import RESPONSE_TOKENS, gather_responses
from dspark_mini.training.start import frequent_tokens, new_model

MIN_WINDOW = 256  #: A drafter looks back as far as its longest training sequence, or this far.


def train_drafter(
    target: Target,
    config: DraftConfig,
    prompts: Sequence[Prompt],
    recipe: Recipe,
    folder: Path,
    steps: int | None = None,
    response_tokens: int = RESPONSE_TOKENS,
    seed: int = 0,
    progress: bool = False,
    start_from: Path | None = None,
    feature_folder: Path | None = None,
) -> list[dict[str, float]]:
    """Generate responses, cache their features, train, and save to ``folder``.

    Held-out prompts are left out. Shipped responses are used where they exist, and all other
    intermediate files go under ``DSPARK_HOME``, but for the features if there is a
    ``feature_folder``. With ``start_from``, the drafter in that folder is trained further: its
    shape replaces ``config``, and it skips the recipe's short blocks.

    Returns:
        The losses at each step.
    """
    require_unused(folder)
    require_integer("The response length", response_tokens, 2)
    require_integer("seed", seed, 0, 2**63 - 1)
    prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt.split == "train"]
    if not prompts:
        raise DSparkError("No prompt is left to train on once the held-out ones are set aside.")
    steps = recipe.steps_for(len(prompts)) if steps is None else steps
    require_integer("steps", steps, 1)
    for prompt in prompts:  # fail now, not an hour into generation
        try:
            begin(target, prompt.text, response_tokens)
        except DSparkError as error:
            raise DSparkError(f"In the prompt that starts {prompt.text[:40]!r}: {error}") from None
    model = None if start_from is None else load_model(start_from, target)
    if model is not None:
        config, recipe = model.config, replace(recipe, short_share=0)
    folder.parent.mkdir(parents=True, exist_ok=True)

    responses = gather_responses(target, prompts, response_tokens, progress)
    feature_folder = feature_folder or home() / "features"
    examples = FeatureCache(
        target, responses, config.feature_layers, recipe.temperature, feature_folder, progress
    )
    if model is None:
        vocabulary = frequent_tokens(responses, recipe.draft_vocabulary, target.config.vocab_size)
        model = new_model(config, target, recipe, examples, vocabulary, seed)
    record: dict[str, Any] = {"recipe": asdict(recipe), "steps": steps, "seed": seed}
    record["responses"] = len(responses)
    start = None
    if start_from is not None:
        start = model.backbone.fc.weight[0].tolist()
        record["started_from"] = training_record(start_from)
    run = digest([record, config.to_dict(), [path.name for path in examples.paths], start])
    checkpoint = home() / "runs" / f"{run}.safetensors"
    history = train(model, examples, recipe, steps, seed, checkpoint=checkpoint, progress=progress)

    record["response_tokens"] = sum(len(response.token_ids) for response in responses)
    record["seconds"] = round(sum(report["seconds"] for report in history))
    record |= {"hardware": describe_hardware(target.device), "dtype": dtype_name(target.dtype)}
    if start_from is None or config.window is not None:
        longest = max(len(target.encode(r.prompt.text)) + len(r.token_ids) for r in responses)
        model.config = replace(config, window=max(config.window or MIN_WINDOW, longest))
    save_model(model, folder, record, history)
    checkpoint.unlink()
    return history
