"""Finding a drafter by name, folder or hub id."""

import os
from pathlib import Path

from dspark_mini.drafters.checkpoint import load_calibration, load_model
from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.drafters.eagle import EagleDrafter, EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.drafters.trained import TrainedDrafter
from dspark_mini.errors import DSparkError
from dspark_mini.model.loading import TARGETS, find_folder
from dspark_mini.model.target import Target
from dspark_mini.storage import DATA, home, read_json

TRAINED = ("dspark", "dflash", "eagle3")  #: The kinds of drafter that have weights.
#: The targets for which DeepSeek has released all three.
RELEASED = {"Qwen/Qwen3-4B": "4b", "Qwen/Qwen3-8B": "8b", "Qwen/Qwen3-14B": "14b"}


def load_drafter(name: str | Path, target: Target) -> Drafter:
    """Load a drafter for ``target``.

    Args:
        name: ``"dspark"``, ``"dflash"``, ``"eagle3"``, ``"ngram"``, a folder or a hub id. The
            first three mean the drafter that ships for this target or, failing that, the one in
            ``DSPARK_DRAFTERS``, the one that was trained here, or the one that DeepSeek released.
        target: The model to draft for.
    """
    if name == "ngram":
        return NgramDrafter()
    folder = drafter_folder(name, target)
    return as_drafter(load_model(folder, target)).calibrated(load_calibration(folder))


def as_drafter(model: DraftModel | EagleModel) -> TrainedDrafter:
    """Wrap a model for decoding."""
    return EagleDrafter(model) if isinstance(model, EagleModel) else BlockDrafter(model)


def drafter_folder(name: str | Path, target: Target) -> Path:
    """The folder that :func:`load_drafter` reads for a drafter with weights."""
    if name not in TRAINED:
        return find_folder(str(name), "drafter", [*TRAINED, "ngram"])
    folder = existing_folder(str(name), target)
    if folder is None:
        raise DSparkError(
            f"There is no {name} drafter for {target.name} yet. Make one with: "
            f"dspark prepare --target {target.name} --drafter {name}"
        )
    return folder


def existing_folder(kind: str, target: Target) -> Path | None:
    """The first of the shipped, shared, own and released drafter of a kind that exists."""
    for path in sorted(DATA.glob(f"drafters/*/{kind}/config.json")):
        if read_json(path)["dspark_mini"]["target_fingerprint"] == target.fingerprint:
            return path.parent
    if source := os.environ.get("DSPARK_DRAFTERS"):
        shared = find_folder(source, "DSPARK_DRAFTERS", [], inside=kind)
        if shared.is_dir():
            return shared
    if trained_folder(kind, target).is_dir():
        return trained_folder(kind, target)
    if size := RELEASED.get(TARGETS.get(target.name, target.name)):
        block = "ttt7" if kind == "eagle3" else "block7"
        return find_folder(f"deepseek-ai/{kind}_qwen3_{size}_{block}", "drafter", [])
    return None


def trained_folder(kind: str, target: Target) -> Path:
    """Where ``dspark train`` saves a drafter unless it is told otherwise."""
    return home() / "drafters" / target.fingerprint / kind
