"""``dspark compare``."""

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def compare(
    target_name: options.TargetName = None,
    names: options.DrafterNames = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = 12,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Score drafters on the same text, and give each one's difference from the first."""
    if len(set(names or ())) < 2:
        raise DSparkError("Name two or more drafters, each with --drafter.")
    from dspark_mini import compare, load_drafter, load_target

    prompts = checked_inputs(files, per_domain, save)
    target = load_target(target_name, device, dtype)
    drafters = {name: load_drafter(name, target) for name in names or ()}
    table = compare(target, drafters, prompts, max_new_tokens, temperature, seed, progress=True)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    report(table, target, as_json, save, prompts=len(prompts), **settings)
