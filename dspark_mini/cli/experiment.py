"""``dspark experiment``."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs, held_out
from dspark_mini.cli.output import report
from dspark_mini.errors import DSparkError


class Experiment(NamedTuple):
    """Where an experiment's function is, the tables that it writes, and its usual size."""

    module: str
    tables: tuple[str, ...]
    per_domain: int
    max_new_tokens: int = 128


EXPERIMENTS = {
    "acceptance": Experiment("drafters", ("table1", "positions"), 60),
    "confidence": Experiment("drafters", ("calibration", "thresholds"), 30),
    "ablations": Experiment("ablations", ("ablations",), 15),
    "blocks": Experiment("ablations", ("blocks",), 12),
    "data": Experiment("ablations", ("data",), 25),
    "speed": Experiment("timing", ("speed",), 10),
    "head-time": Experiment("timing", ("head_time",), 4),
    "long": Experiment("timing", ("long",), 1),
    "load": Experiment("serving", ("load",), 50, 80),
    "lag": Experiment("serving", ("lag",), 20, 64),
    "online": Experiment("serving", ("online",), 4),
}


def experiment(
    model: options.Model,
    name: Annotated[str, Argument(help=f"One of {', '.join(EXPERIMENTS)}.")],
    out: Annotated[Path, Option(help="The folder for its new CSV files.")] = Path(),
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    max_new_tokens: Annotated[int | None, Option(min=8, help="The longest response.")] = None,
    steps: Annotated[int | None, Option(min=1, help="The length of each training run.")] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Remake a recorded table of the book. If it is interrupted, the same command carries on."""
    if name not in EXPERIMENTS:
        raise DSparkError(f"There is no experiment {name!r}. Give one of {', '.join(EXPERIMENTS)}.")
    from dspark_mini.drafters.loading import available_drafters
    from dspark_mini.experiments.study import Study
    from dspark_mini.prompts import first_per_domain
    from dspark_mini.storage import remove, require_new_file

    usual = EXPERIMENTS[name]
    if steps and usual.module != "ablations":
        raise DSparkError(f"--steps does not apply to {name}, which trains nothing.")
    for table in usual.tables:
        require_new_file(out / f"{table}.csv")
    prompts = checked_inputs(files, None, None)
    target, tokens = model.load(), max_new_tokens or usual.max_new_tokens
    prompts = held_out(prompts, available_drafters(target), target) if files else prompts
    prompts = first_per_domain(prompts, per_domain or usual.per_domain)
    study = Study(name, target, prompts, tokens, steps, seed)
    module = import_module(f"dspark_mini.experiments.{usual.module}")
    for table, rows in getattr(module, name.replace("-", "_"))(study).items():
        labels: dict[str, Any] = {"max_new_tokens": tokens, "seed": seed}
        report(rows, target, as_json, out / f"{table}.csv", drafters=study.drafters, **labels)
    remove(study.folder)
