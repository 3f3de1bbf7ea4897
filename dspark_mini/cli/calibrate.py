"""``dspark calibrate``."""

from typing import Annotated, Any

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def calibrate(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    name: options.DrafterName = "dspark",
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    replace: Annotated[bool, Option("--replace", help="Replace a stored calibration.")] = False,
) -> None:
    """Fit a calibration on held-out prompts, store it with the drafter, and score it on others."""
    from dspark_mini.drafters.checkpoint import CALIBRATION, save_calibration
    from dspark_mini.drafters.finding import drafter_folder, fitted_file, folder_to_fit
    from dspark_mini.drafters.loading import load_uncalibrated, split_lookup
    from dspark_mini.drafters.lookup_file import LOOKUP_CALIBRATION
    from dspark_mini.evaluation.confidence import (
        before_and_after,
        fit_calibration,
        record_rounds,
        record_temperatures,
    )
    from dspark_mini.prompts import first_per_domain, shipped_prompts

    if name == "ngram":
        raise DSparkError("The n-gram drafter has no weights to store a calibration with.")
    prompts, target = checked_inputs(files, None, output.save), model.load()
    to_score = first_per_domain(held_out(prompts, [name], target), per_domain)
    if files:
        distinct = list({(p.text, p.conversation): p for p in to_score}.values())
        to_fit, to_score = distinct[::2], distinct[1::2]
    else:
        to_fit = shipped_prompts("validation", per_domain)
    base, lookup = split_lookup(name)
    folder, file = drafter_folder(base, target), LOOKUP_CALIBRATION if lookup else CALIBRATION
    if fitted_file(base, folder, file).exists() and not replace:
        raise DSparkError(f"{folder} is already calibrated. Add --replace to fit it again.")
    drafter, out = load_uncalibrated(name, target), folder_to_fit(base, folder)

    settings = vars(sampling)
    other: dict[str, Any] = settings | {"seed": sampling.seed + 1}
    fitting = record_temperatures(drafter, to_fit, **settings, progress=True)
    scoring = record_rounds(drafter, to_score, **other, progress=True)
    calibration = fit_calibration(*fitting)
    counts = {"rounds": sum(len(rounds.accepted) for rounds in fitting)}
    save_calibration(calibration, out, settings | counts, file)
    typer.echo(f"Saved to {out / file}", err=True)
    table = before_and_after(scoring, calibration)
    labels = {"drafter": name, "rounds": len(scoring.accepted)} | settings
    report(table, target, output.as_json, output.save, drafters=[name], **labels)
