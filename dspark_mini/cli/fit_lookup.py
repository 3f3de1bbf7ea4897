"""``dspark fit-lookup``."""

import shlex
from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import held_out
from dspark_mini.errors import DSparkError

CALIBRATION_PROMPTS = 36


def fit_lookup(
    model: options.Model,
    name: Annotated[
        str, Option("--drafter", help="dspark, dflash, eagle3, a folder or a hub id.")
    ] = "dspark",
    files: options.PromptFiles = None,
    responses: Annotated[int, Option(min=8, help="The most responses to fit on.")] = 400,
    replace: Annotated[bool, Option("--replace", help="Replace a stored head.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Fit and calibrate a lookup head for a trained drafter, which then loads as NAME-lookup."""
    from dspark_mini.drafters.checkpoint import load_model, save_calibration
    from dspark_mini.drafters.finding import drafter_folder, fitted_file, folder_to_fit
    from dspark_mini.drafters.loading import split_lookup
    from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION, save_lookup
    from dspark_mini.evaluation.confidence import fit_calibration, record_temperatures
    from dspark_mini.evaluation.frontier import mixed
    from dspark_mini.prompts import read_prompt_files, shipped_prompts
    from dspark_mini.training.lookup import fit_lookup
    from dspark_mini.training.responses import gather_responses

    if name == "ngram":
        raise DSparkError("A lookup head goes on a trained drafter, and ngram is not one.")
    known = read_prompt_files(files) if files else shipped_prompts("validation")
    known = [prompt for prompt in dict.fromkeys(known) if prompt.split != "test"]
    target, name = model.load(), str(split_lookup(name)[0])
    known = held_out(known, [name], target) if known else known
    prompts, folder = mixed(known, min(responses, len(known))), drafter_folder(name, target)
    base, out = load_model(folder, target).drafter(), folder_to_fit(name, folder)
    if fitted_file(name, folder, LOOKUP).exists() and not replace:
        raise DSparkError(f"{name} already has a lookup head. Add --replace to fit it again.")

    drafter = fit_lookup(
        base, gather_responses(target, prompts, progress=True), seed=seed, progress=True
    )
    rounds = record_temperatures(drafter, prompts[:CALIBRATION_PROMPTS], seed=seed, progress=True)
    record = {"rounds": sum(len(r.accepted) for r in rounds), "seed": seed}
    save_calibration(fit_calibration(*rounds), out, record, LOOKUP_CALIBRATION)
    save_lookup(drafter, out / LOOKUP, {"responses": len(prompts), "seed": seed})
    name = name.rstrip("/\\") if name.strip("./\\") else str(folder.resolve())
    both = ["--target", target.name, "--drafter", name, "--drafter", f"{name}-lookup"]
    typer.echo(f"Saved to {out / LOOKUP}. Try it with: dspark compare {shlex.join(both)}")
