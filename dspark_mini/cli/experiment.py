"""``dspark experiment``."""

import shutil
from importlib import import_module
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from dspark_mini.cli import options
from dspark_mini.cli.inputs import checked_inputs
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
    "speed": Experiment("timing", ("speed", "rounds"), 3),
    "head-time": Experiment("timing", ("head_time",), 4),
    "long": Experiment("timing", ("long",), 1),
    "load": Experiment("serving", ("load",), 50, 80),
    "lag": Experiment("serving", ("lag",), 20, 64),
    "online": Experiment("serving", ("online",), 4),
}


def experiment(
    name: Annotated[str, Argument(help=f"One of {', '.join(EXPERIMENTS)}.")],
    out: Annotated[Path, Option(help="The folder for its CSV files, which must be new.")] = Path(),
    target_name: options.TargetName = None,
    files: options.PromptFiles = None,
    per_domain: options.PerDomain = None,
    max_new_tokens: Annotated[int | None, Option(min=8, help="The longest response.")] = None,
    steps: Annotated[int | None, Option(min=1, help="The length of each training run.")] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Remake a recorded table of the book. If it is interrupted, the same command carries on."""
    if name not in EXPERIMENTS:
        raise DSparkError(f"There is no experiment {name!r}. Give one of {', '.join(EXPERIMENTS)}.")
    from dspark_mini import load_target
    from dspark_mini.experiments.study import Study
    from dspark_mini.storage import require_unused

    usual = EXPERIMENTS[name]
    for table in usual.tables:
        require_unused(out / f"{table}.csv")
    prompts = checked_inputs(files, per_domain or usual.per_domain, None)
    out.mkdir(parents=True, exist_ok=True)
    target, tokens = load_target(target_name, device, dtype), max_new_tokens or usual.max_new_tokens
    study = Study(name, target, prompts, tokens, steps, seed)
    module = import_module(f"dspark_mini.experiments.{usual.module}")
    for table, rows in getattr(module, name.replace("-", "_"))(study).items():
        report(rows, target, as_json, out / f"{table}.csv", max_new_tokens=tokens, seed=seed)
    shutil.rmtree(study.folder, ignore_errors=True)
