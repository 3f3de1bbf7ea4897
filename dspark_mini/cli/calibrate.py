"""``dspark calibrate``."""

from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def calibrate(
    target_name: options.TargetName = None,
    name: options.DrafterName = "dspark",
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    replace: Annotated[bool, Option("--replace", help="Replace a stored calibration.")] = False,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Fit STS on held-out prompts, store it with the drafter, and score it on others."""
    from dspark_mini import load_target
    from dspark_mini.drafters.checkpoint import CALIBRATION, save_calibration
    from dspark_mini.drafters.finding import drafter_folder, fitted_file, folder_to_fit
    from dspark_mini.drafters.loading import load_uncalibrated, split_lookup
    from dspark_mini.drafters.lookup_file import LOOKUP_CALIBRATION
    from dspark_mini.evaluation.confidence import before_and_after, fit_calibration, record_rounds
    from dspark_mini.prompts import shipped_prompts

    to_score = checked_inputs(files, per_domain, save)
    if files:
        distinct = list({prompt.text: prompt for prompt in to_score}.values())
        to_fit, to_score = distinct[::2], distinct[1::2]
    else:
        to_fit = shipped_prompts("validation", per_domain)
    if name == "ngram":
        raise DSparkError("The n-gram drafter has no weights to store a calibration with.")
    target = load_target(target_name, device, dtype)
    base, lookup = split_lookup(name)
    folder, file = drafter_folder(base, target), LOOKUP_CALIBRATION if lookup else CALIBRATION
    if fitted_file(base, folder, file).exists() and not replace:
        raise DSparkError(f"{folder} is already calibrated. Add --replace to fit it again.")
    drafter, out = load_uncalibrated(name, target), folder_to_fit(base, folder)

    fitting = record_rounds(drafter, to_fit, max_new_tokens, temperature, seed, True)
    scoring = record_rounds(drafter, to_score, max_new_tokens, temperature, seed + 1, True)
    calibration = fit_calibration(fitting)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    save_calibration(calibration, out, settings | {"rounds": len(fitting.accepted)}, file)
    typer.echo(f"Saved to {out / file}", err=True)
    table = before_and_after(scoring, calibration)
    report(table, target, as_json, save, drafter=name, rounds=len(scoring.accepted), **settings)
