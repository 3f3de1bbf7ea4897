"""``dspark compare``."""

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def compare(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    names: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = 12,
) -> None:
    """Score drafters on the same text, and give each one's difference from the first."""
    if len(set(names or ())) < 2:
        raise DSparkError("Name two or more drafters, each with --drafter.")
    from dspark_mini import compare, load_drafter
    from dspark_mini.prompts import first_per_domain

    prompts, target = checked_inputs(files, None, output.save), model.load()
    prompts = first_per_domain(held_out(prompts, names or [], target), per_domain)
    drafters = {name: load_drafter(name, target) for name in names or ()}
    table = compare(target, drafters, prompts, **vars(sampling), progress=True)
    labels = {"prompts": len(prompts)} | vars(sampling)
    report(table, target, output.as_json, output.save, drafters=names, **labels)
