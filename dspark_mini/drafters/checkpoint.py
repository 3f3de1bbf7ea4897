"""Drafter folders: ``config.json`` and ``model.safetensors``, in DeepSpec's format or ours.

Ours uses DeepSpec's keys and tensor names. It omits the target's embedding and output matrix,
adds ``mask_embedding`` and an optional ``vocabulary``, and has a ``dspark_mini`` entry in the
config with the format's version, the target's identity and how the drafter was trained.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_mini.calibration import Calibration
from dspark_mini.drafters.config import AUTOREGRESSIVE, PARALLEL, DraftConfig
from dspark_mini.drafters.deepspec import from_deepspec, to_deepspec
from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.model.transformer import check_feature_layers
from dspark_mini.model.weights import load_weights, stored_weights
from dspark_mini.storage import (
    atomic,
    read_json,
    read_tensors,
    require_unused,
    write_json,
    write_tensors,
)

FORMAT = 1
CALIBRATION_FORMAT = 1


def blank_model(
    config: DraftConfig, target: Target, vocabulary: Tensor | None = None, seed: int = 0
) -> Any:
    """The :class:`.DraftModel` or :class:`.EagleModel` that ``config`` describes, at random."""
    with torch.random.fork_rng(devices=[]):  # leave no trace on the global random state
        torch.default_generator.manual_seed(seed)
        return (EagleModel if config.autoregressive else DraftModel)(config, target, vocabulary)


def save_model(
    model: DrafterWeights,
    folder: Path | str,
    training: Mapping[str, Any] | None = None,
    history: Sequence[Mapping[str, float]] = (),
) -> None:
    """Write a drafter in bfloat16, all or nothing, to a folder that is new or empty.

    ``training`` goes into the config, and the losses in ``history`` into ``history.csv``.
    """
    target = model.target
    identity = {"target": Path(target.name).name, "target_fingerprint": target.fingerprint}
    config = model.config.to_dict() | {
        "num_target_layers": target.config.num_hidden_layers,
        "dspark_mini": {"format": FORMAT, **identity, "training": training},
    }
    _write(Path(folder), config, stored_weights(model, model.config.stack), history)


def export_model(model: DrafterWeights, folder: Path | str) -> None:
    """Write a drafter for a Qwen3 target in DeepSpec's format, to a folder that is new or empty."""
    _write(Path(folder), *to_deepspec(model))


def _write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    history: Sequence[Mapping[str, float]] = (),
) -> None:
    require_unused(folder)
    tensors = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
    with atomic(folder) as scratch:
        write_json(scratch / "config.json", config)
        write_tensors(scratch / "model.safetensors", tensors)
        if history:
            lines = [",".join(f"{row[key]:.4f}" for key in history[0]) for row in history]
            (scratch / "history.csv").write_text("\n".join([",".join(history[0]), *lines, ""]))


def load_model(folder: Path, target: Target) -> Any:
    """Read a drafter in float32, after checking that it was made for ``target``."""
    raw = read_json(folder / "config.json")
    if raw.get("architectures") not in ([PARALLEL], [AUTOREGRESSIVE]):
        raise DSparkError(
            f"{folder} holds {raw.get('architectures')}, not a DSpark, DFlash or Eagle3 drafter."
        )
    stored = read_tensors(folder / "model.safetensors")
    try:
        config = DraftConfig.from_dict(raw)
        if "dspark_mini" in raw:
            _check_ours(raw["dspark_mini"], folder, target)
        else:
            stored = from_deepspec(config, stored, raw, folder, target)
    except KeyError as error:
        raise DSparkError(f"The drafter in {folder} lacks {error}.") from None
    check_feature_layers(config.feature_layers, target.config.num_hidden_layers)
    model = blank_model(config, target, stored.get("vocabulary"))
    load_weights(model, stored, folder, target.device)
    return model.to(target.device, torch.float32)


def training_record(folder: Path) -> Any:
    """How the drafter in ``folder`` was trained, or ``None`` if it was not trained here."""
    return read_json(folder / "config.json").get("dspark_mini", {}).get("training")


def training_stages(folder: Path) -> list[dict[str, Any]]:
    """The record of every run that made the drafter in ``folder``, oldest first."""
    stages, record = [], training_record(folder)
    while record:
        stages.append(record)
        record = record.get("started_from")
    return stages[::-1]


def save_calibration(calibration: Calibration, folder: Path, fitted_on: Mapping[str, Any]) -> None:
    """Store a calibration beside a drafter's weights, with a note of where it came from."""
    record = {
        "format": CALIBRATION_FORMAT,
        "fitted_on": fitted_on,
        "calibration": asdict(calibration),
    }
    write_json(folder / "calibration.json", record)


def load_calibration(folder: Path) -> Calibration | None:
    """The calibration that is stored with a drafter, if there is one."""
    path = folder / "calibration.json"
    if not path.exists():
        return None
    try:
        record = read_json(path)
        if record["format"] != CALIBRATION_FORMAT:
            raise DSparkError(f"It has format {record['format']}, from a newer release.")
        return Calibration(**record["calibration"])
    except (DSparkError, KeyError, TypeError) as error:
        raise DSparkError(f"Cannot use {path}: {error} Run `dspark calibrate --replace`.") from None


def _check_ours(record: Mapping[str, Any], folder: Path, target: Target) -> None:
    if record["format"] != FORMAT:
        raise DSparkError(f"{folder} has format {record['format']}: upgrade dspark-mini.")
    if record["target_fingerprint"] != target.fingerprint:
        raise DSparkError(
            f"The drafter in {folder} was made for another target: the weights of "
            f"{record['target']} that it was trained on are not those of {target.name}."
        )
