"""``dspark profile`` and ``dspark load``."""

from typing import Annotated

import typer
from typer import Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


def profile(
    target_name: options.TargetName = None,
    name: options.DrafterName = "dspark",
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Time rounds on this machine, and save the table for the schedulers."""
    import pandas as pd

    from dspark_mini import load_drafter, load_target
    from dspark_mini.engine.profile import cost_table, table_path

    target = load_target(target_name, device, dtype)
    drafter = load_drafter(name, target)
    costs = cost_table(target, drafter, remeasure=True)
    rows = [
        {"requests": size}
        | {f"ms_at_{n}": 1e3 * float(costs.seconds(size, n, size * n)) for n in costs.lengths}
        for size in costs.requests
    ]
    report(pd.DataFrame(rows), target, as_json, None, drafter=name)
    note = "ms_at_N is a round that drafts and verifies N guesses a request."
    typer.echo(f"{note} Saved to {table_path(target, drafter)}", err=True)


def load(
    target_name: options.TargetName = None,
    name: options.DrafterName = "dspark",
    files: options.PromptFiles = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Requests at once; may be repeated. [default: 8]")
    ] = None,
    policies: Annotated[
        list[str] | None,
        Option(
            "--policy",
            help="plain, default, fixed, prefix, async or a length; may be repeated. "
            "[default: all of those, with length 1]",
        ),
    ] = None,
    requests: Annotated[
        int, Option(min=1, help="Requests to serve, raised to twice the concurrency.")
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
    max_new_tokens: Annotated[int, Option(min=2, help="The longest response.")] = 128,
    temperature: options.Temperature = 0.7,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
    save: options.Save = None,
) -> None:
    """Measure throughput, speed per user and time to first token under load."""
    import pandas as pd

    from dspark_mini import load_drafter, load_target
    from dspark_mini.drafters.trained import TrainedDrafter
    from dspark_mini.evaluation.confidence import record_rounds, replay_of
    from dspark_mini.evaluation.frontier import POLICIES, frontier, mixed
    from dspark_mini.evaluation.load import burst_arrivals, poisson_arrivals
    from dspark_mini.progress import progress_bar

    if (rate is not None and not rate > 0) or (burst and rate is None):
        raise DSparkError("--rate must be above 0, and --burst needs it.")
    prompts, levels = checked_inputs(files, None, save), concurrency or [8]
    target = load_target(target_name, device, dtype)
    drafter, tables, replay = load_drafter(name, target), [], None
    if simulate:
        if not isinstance(drafter, TrainedDrafter):
            raise DSparkError("--simulate needs a trained drafter.")
        rounds = record_rounds(drafter, mixed(prompts, 48), max_new_tokens, temperature, seed + 1)
        replay = replay_of(drafter, rounds)
    with progress_bar("load", len(levels), "level", show=True) as bar:
        for level in levels:
            count, arrivals = max(requests, 2 * level), None
            if rate and burst:
                arrivals = burst_arrivals(count, burst, burst / rate)
            elif rate:
                arrivals = poisson_arrivals(count, rate, seed)
            workload = mixed(prompts, count), level, policies or POLICIES, arrivals
            tables.append(
                frontier(target, drafter, *workload, max_new_tokens, temperature, seed, replay)
            )
            bar.update()
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    report(pd.concat(tables), target, as_json, save, drafter=name, **settings)
