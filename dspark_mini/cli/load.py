"""``dspark load``."""

from typing import Annotated

from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def load(
    model: options.Model,
    sampling: options.Sampling,
    output: options.Output,
    names: Annotated[
        list[str] | None,
        Option(
            "--drafter",
            help="Repeatable: the first gets every policy, and others their default. "
            "[default: dspark]",
        ),
    ] = None,
    files: options.PromptFiles = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Requests at once; may be repeated. [default: 8]")
    ] = None,
    policies: Annotated[
        list[str] | None,
        Option(
            "--policy",
            help="plain, default, fixed, prefix, async, online, a length, best (the two likeliest "
            "lengths), transformers, or a cost table's .json file; repeatable. "
            "[default: plain, 1, fixed, prefix, async and default]",
        ),
    ] = None,
    requests: Annotated[
        int, Option(min=1, help="Requests to score, raised to the concurrency.")
    ] = 24,
    rate: Annotated[
        float | None, Option(help="Arrivals per second. [default: one as each request ends]")
    ] = None,
    burst: Annotated[
        int | None, Option(min=1, help="With --rate, arrive this many at once, not at random.")
    ] = None,
    simulate: Annotated[
        bool, Option("--simulate", help="Add the throughput that the simulator predicts.")
    ] = False,
    own_text: Annotated[
        bool, Option("--own-text", help="Let each policy sample its own text, which is noisier.")
    ] = False,
) -> None:
    """Measure throughput, speed per user and time to first token under load."""
    import pandas as pd

    from dspark_mini import load_drafter
    from dspark_mini.evaluation.frontier import POLICIES, Frontier, check_policies
    from dspark_mini.evaluation.load import burst_arrivals, poisson_arrivals
    from dspark_mini.progress import each

    if (rate is not None and not rate > 0) or (burst and rate is None):
        raise DSparkError("--rate must be above 0, and --burst needs it.")
    if rate and "transformers" in (policies or []):
        raise DSparkError("--policy transformers takes one batch at once, so it has no --rate.")
    check_policies(policies or [])
    prompts, target = checked_inputs(files, None, output.save), model.load()
    prompts = held_out(prompts, names or ["dspark"], target)
    drafters = {name: load_drafter(name, target) for name in names or ["dspark"]}
    settings = vars(sampling) | {"same_text": not own_text}
    frontier, tables = Frontier(target, drafters, prompts, **settings, simulated=simulate), []
    for level in each(concurrency or [8], "load"):
        count, arrivals = max(requests, 2 * level), None
        if rate and burst:
            arrivals = burst_arrivals(count, burst, burst / rate)
        elif rate:
            arrivals = poisson_arrivals(count, rate, sampling.seed)
        tables.append(frontier.at(level, policies or POLICIES, requests, arrivals))
    table = pd.concat(tables)
    keys, details = (
        list(table)[:3],
        [c for c in table if "_per_" in c or c.endswith(("_s", "share"))],
    )
    report(
        table, target, output.as_json, output.save, keys + details, len(keys), drafters, **settings
    )
