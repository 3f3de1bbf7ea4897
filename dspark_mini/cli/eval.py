"""``dspark eval``."""

import typer

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report


def eval(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    drafters: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
) -> None:
    """Measure accepted length by domain, with 95% intervals over prompts."""
    import pandas as pd

    from dspark_mini import load_drafter
    from dspark_mini.evaluation.acceptance import by_domain, full_block_run
    from dspark_mini.evaluation.paper import CONDITIONS, beside_paper
    from dspark_mini.prompts import first_per_domain

    prompts, target = checked_inputs(files, None, output.save), model.load()
    names, tables = drafters or ["dspark"], {}
    prompts = first_per_domain(held_out(prompts, names, target), per_domain)
    for name in names:  # one at a time, since a large target leaves room for no more
        run = full_block_run(
            target, load_drafter(name, target), prompts, **vars(sampling), progress=True
        )
        tables[name] = by_domain(prompts, run)
    table = beside_paper(pd.concat(tables, names=["drafter"]).reset_index(0), target.name)
    if "paper" in table:
        typer.echo(CONDITIONS, err=True)
    report(table, target, output.as_json, output.save, drafters=names, **vars(sampling))
