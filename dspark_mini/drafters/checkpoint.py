"""Drafter folders: ``config.json`` and ``model.safetensors``, in our format or another's.

Ours uses DeepSpec's keys and tensor names. It omits the target's embedding and output matrix,
adds ``mask_embedding`` and an optional ``vocabulary``, and has a ``dspark_mini`` entry in the
config with the format's version, the target's identity and how the drafter was trained.

A drafter with parts of the reader's own has format 2. It names their classes and holds its plain
``state_dict``. The code is never stored: whoever loads it supplies that.

One with settings that DeepSpec's models lack, such as causal blocks, has format 3, with or without
such parts. A release that would ignore those settings then refuses it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_mini.calibration import Calibration, Fit
from dspark_mini.drafters import speculators
from dspark_mini.drafters.config import AUTOREGRESSIVE, PARALLEL, DraftConfig
from dspark_mini.drafters.deepspec import Export, fits_target, from_deepspec, to_deepspec
from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.parts import current_config, own_parts
from dspark_mini.drafters.trained import DrafterWeights, seeded_weights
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

FORMAT, OWN_PARTS_FORMAT, EXTRAS_FORMAT = 1, 2, 3
EXPORTS: dict[str, Callable[[DrafterWeights, DraftConfig], Export]] = {
    "deepspec": to_deepspec,
    "sglang": partial(to_deepspec, sglang=True),
    "speculators": speculators.to_speculators,
}
CALIBRATION, CALIBRATION_FORMAT = "calibration.json", 2

#: Takes one of the library's models. Returns it with parts of your own, or a model of your own.
Build = Callable[[Any], DrafterWeights]


def blank_model(
    config: DraftConfig, target: Target, vocabulary: Tensor | None = None, seed: int = 0
) -> Any:
    """The :class:`.DraftModel` or :class:`.EagleModel` that ``config`` describes, at random."""
    with seeded_weights(seed):
        return (EagleModel if config.autoregressive else DraftModel)(config, target, vocabulary)


def save_model(
    model: DrafterWeights,
    folder: Path | str,
    training: Mapping[str, Any] | None = None,
    history: Sequence[Mapping[str, float]] = (),
) -> None:
    """Write a drafter, all or nothing, to a folder that is new or empty.

    The library's own models are rounded to bfloat16. ``training`` goes into the config, and the
    losses in ``history`` into ``history.csv``.
    """
    target, (config, parts) = model.target, _describe(model)
    record: dict[str, Any] = {"format": FORMAT, "target": Path(target.name).name}
    record |= {"target_fingerprint": target.fingerprint, "target_identity": target.identity}
    if parts:
        record |= {"format": OWN_PARTS_FORMAT, "own_parts": parts}
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    else:
        tensors = _rounded(stored_weights(model, config.stack))
    if config.extras():
        record["format"] = EXTRAS_FORMAT
    extra = {"num_target_layers": target.config.num_hidden_layers}
    raw = config.to_dict() | extra | {"dspark_mini": record | {"training": training}}
    _write(Path(folder), raw, tensors, history)


def export_model(model: DrafterWeights, folder: Path | str, format: str = "deepspec") -> list[str]:
    """Export a drafter for ``"deepspec"``, ``"sglang"`` or ``"speculators"``, to a new folder.

    Returns:
        What to know before using it in another program, as sentences.
    """
    if format not in EXPORTS:
        raise DSparkError(f"The format must be {' or '.join(EXPORTS)}, not {format!r}.")
    config, parts = _describe(model)
    if parts:
        raise DSparkError(f"The {format} format has no place for {_listed(parts)}.")
    raw, tensors, caveats = EXPORTS[format](model, config)
    _write(Path(folder), raw, _rounded(tensors))
    return caveats


def _describe(model: DrafterWeights) -> tuple[DraftConfig, dict[str, str]]:
    """The nearest of the library's models, and the parts that make this one differ from it."""
    config, vocabulary = current_config(model), model.vocabulary if model.is_restricted else None
    return config, own_parts(model, blank_model(config, model.target, vocabulary))


def _listed(parts: Mapping[str, str]) -> str:
    return ", ".join(f"{path} ({kind})" for path, kind in parts.items()) or "no part of your own"


def _rounded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}


def _write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    history: Sequence[Mapping[str, float]] = (),
) -> None:
    require_unused(folder)
    with atomic(folder) as scratch:
        write_json(scratch / "config.json", config)
        write_tensors(scratch / "model.safetensors", tensors)
        if history:
            lines = [",".join(f"{row[key]:.4f}" for key in history[0]) for row in history]
            (scratch / "history.csv").write_text("\n".join([",".join(history[0]), *lines, ""]))


def load_model(folder: Path | str, target: Target, build: Build | None = None) -> Any:
    """Read a drafter in float32, after checking that it was made for ``target``.

    One that was saved with parts of your own needs ``build``. It is given the library's model that
    the config describes, and returns one with those parts, which then gets the saved weights.
    """
    folder = Path(folder)
    config, stored, record = _read(folder, target)
    check_feature_layers(config.feature_layers, target.config.num_hidden_layers)
    model, saved_parts = (
        blank_model(config, target, stored.get("vocabulary")),
        record.get("own_parts"),
    )
    if build is not None:
        model = built(model, build)
    parts = _describe(model)[1] if build else {}
    if parts != (saved_parts or {}):
        raise DSparkError(
            f"The drafter in {folder} was saved with {_listed(saved_parts or {})}, but would be "
            f"loaded with {_listed(parts)}. A folder holds no code: load it in Python, with a "
            "build= function that puts in the same parts."
        )
    if not parts:
        load_weights(model, stored, folder, target.device)
    else:
        try:
            model.load_state_dict(stored)
        except RuntimeError as error:
            raise DSparkError(f"{folder} does not fit what build made. {error}") from None
    return model.to(target.device, torch.float32)


def _read(folder: Path, target: Target) -> tuple[DraftConfig, dict[str, Tensor], dict[str, Any]]:
    """The config, the tensors and our record, if any, of a folder in any of the formats."""
    raw = read_json(folder / "config.json")
    is_speculators = speculators.KIND in raw
    if not is_speculators and raw.get("architectures") not in ([PARALLEL], [AUTOREGRESSIVE]):
        raise DSparkError(
            f"{folder} holds {raw.get('architectures')}, not a DSpark, DFlash or Eagle3 drafter."
        )
    stored, record = read_tensors(folder / "model.safetensors"), raw.get("dspark_mini", {})
    if not made_for(folder, target):
        source = f": other weights or settings of {record['target']}" if "target" in record else ""
        source = f": {speculators.mismatch(stored, raw, target)}" if is_speculators else source
        raise DSparkError(
            f"The drafter in {folder} was made for another target, not {target.name}{source}."
        )
    try:
        if is_speculators:
            config, stored = speculators.from_speculators(stored, raw, target)
        else:
            config = DraftConfig.from_dict(raw)
            stored = stored if record else from_deepspec(config, stored, raw, target)
    except KeyError as error:
        raise DSparkError(f"The drafter in {folder} lacks {error}.") from None
    if not record and not config.autoregressive:  # Eagle3 clamps its states instead
        config = replace(config, fits_float16=False)  # others train in bfloat16, which is far wider
    return config, stored, record


def built(model: DrafterWeights, build: Build, seed: int = 0) -> DrafterWeights:
    """``build(model)``, checked, with seeded starting weights and on the target's device."""
    with seeded_weights(seed):
        result = build(model)
    if not isinstance(result, DrafterWeights):
        raise DSparkError(f"build must return the model, not {type(result).__name__}.")
    return result.to(model.target.device)


def made_for(folder: Path, target: Target) -> bool:
    """Whether the drafter in ``folder`` was made for ``target``, by all that it recorded of it."""
    raw = read_json(folder / "config.json")
    try:
        if speculators.KIND in raw:
            return not speculators.mismatch(read_tensors(folder / "model.safetensors"), raw, target)
        if "dspark_mini" not in raw:
            return fits_target(read_tensors(folder / "model.safetensors"), raw, target)
        record = raw["dspark_mini"]
        if record["format"] not in (FORMAT, OWN_PARTS_FORMAT, EXTRAS_FORMAT):
            raise DSparkError(f"{folder} has format {record['format']}: upgrade dspark-mini.")
        if record["target_fingerprint"] != target.fingerprint:
            return False
        if "target_identity" in record:
            return bool(record["target_identity"] == target.identity)
        stack = DraftConfig.from_dict(raw).stack  # a copy of the target's settings
        return (stack.vocab_size, stack.rope_theta) == (
            target.config.vocab_size,
            target.config.rope_theta,
        )
    except (KeyError, TypeError) as error:
        raise DSparkError(f"The drafter in {folder} lacks {error}.") from None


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


def save_calibration(
    calibration: Calibration, folder: Path, fitted_on: Mapping[str, Any], file: str = CALIBRATION
) -> None:
    """Store a calibration beside a drafter's weights, with a note of where it came from."""
    record = {
        "format": CALIBRATION_FORMAT,
        "fitted_on": fitted_on,
        "calibration": asdict(calibration),
    }
    write_json(folder / file, record)


def load_calibration(folder: Path, file: str = CALIBRATION) -> Calibration | None:
    """The calibration that is stored with a drafter, if there is one."""
    path = folder / file
    if not path.exists():
        return None
    try:
        record = read_json(path)
        if record["format"] not in (1, CALIBRATION_FORMAT):
            raise DSparkError(f"It has format {record['format']}, from a newer release.")
        fields = {**record["calibration"]}
        fits = [Fit(**fit) for fit in fields.pop("fits")] if record["format"] > 1 else []
        return Calibration(**fields, fits=fits)
    except (DSparkError, KeyError, TypeError) as error:
        raise DSparkError(f"Cannot use {path}: {error} Run `dspark calibrate --replace`.") from None
