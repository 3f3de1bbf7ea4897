"""``dspark eval``."""

import typer

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, prepare_default
from dspark_mini.cli.output import report


def evaluate(
    target_name: options.TargetName = None,
    drafters: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Measure accepted length by domain, with 95% intervals over prompts."""
    import pandas as pd

    from dspark_mini import load_drafter, load_target
    from dspark_mini.drafters.loading import drafter_folder
    from dspark_mini.evaluation.acceptance import by_domain, full_block_run
    from dspark_mini.evaluation.paper import CONDITIONS, beside_paper

    prompts = checked_inputs(files, per_domain, save)
    target = load_target(target_name, device, dtype)
    names, tables = drafters or ["dspark"], {}
    prepare_default(target, names)
    for name in set(names) - {"ngram"}:
        drafter_folder(name, target)  # a misspelt name should not wait for the others' results
    for name in names:  # one at a time, since a large target leaves room for no more
        sampling = max_new_tokens, temperature, seed
        run = full_block_run(target, load_drafter(name, target), prompts, *sampling, progress=True)
        tables[name] = by_domain(prompts, run)
    table = beside_paper(pd.concat(tables, names=["drafter"]).reset_index(0), target.name)
    if "paper" in table:
        typer.echo(CONDITIONS, err=True)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    report(table, target, as_json, save, **settings)
