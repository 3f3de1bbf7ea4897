"""``dspark load``."""

from dataclasses import replace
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
    name: options.DrafterName = "dspark",
    files: options.PromptFiles = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Requests at once; may be repeated. [default: 8]")
    ] = None,
    policies: Annotated[
        list[str] | None,
        Option(
            "--policy",
            help="plain, default, fixed, prefix, async, online or a length; repeatable. "
            "[default: all but online, with length 1]",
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
) -> None:
    """Measure throughput, speed per user and time to first token under load."""
    import pandas as pd

    from dspark_mini import load_drafter
    from dspark_mini.evaluation.confidence import record_rounds, replay_of
    from dspark_mini.evaluation.frontier import POLICIES, frontier, mixed
    from dspark_mini.evaluation.load import burst_arrivals, poisson_arrivals
    from dspark_mini.progress import progress_bar

    if (rate is not None and not rate > 0) or (burst and rate is None):
        raise DSparkError("--rate must be above 0, and --burst needs it.")
    prompts, target = checked_inputs(files, None, output.save), model.load()
    prompts, levels = held_out(prompts, [name], target), concurrency or [8]
    drafter, tables, replay = load_drafter(name, target), [], None
    if simulate:
        recording = vars(replace(sampling, seed=sampling.seed + 1))
        replay = replay_of(
            drafter, record_rounds(drafter, mixed(prompts, 48), **recording, target=target)
        )
    with progress_bar("load", len(levels), "level", show=True) as bar:
        for level in levels:
            count, arrivals = max(requests, 2 * level), None
            if rate and burst:
                arrivals = burst_arrivals(count, burst, burst / rate)
            elif rate:
                arrivals = poisson_arrivals(count, rate, sampling.seed)
            workload = mixed(prompts, count), level, policies or POLICIES, arrivals
            tables.append(frontier(target, drafter, *workload, **vars(sampling), replay=replay))
            bar.update()
    report(pd.concat(tables), target, output.as_json, output.save, drafter=name, **vars(sampling))
