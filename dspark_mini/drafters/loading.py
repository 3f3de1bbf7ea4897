"""Finding a drafter by name, folder or hub id."""

from pathlib import Path

from dspark_mini.drafters.checkpoint import load_calibration, load_model
from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.drafters.eagle import EagleDrafter, EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.drafters.trained import TrainedDrafter
from dspark_mini.errors import DSparkError
from dspark_mini.model.loading import find_folder
from dspark_mini.model.target import Target
from dspark_mini.storage import DATA, home, read_json

TRAINED = ("dspark", "dflash", "eagle3")  #: The kinds of drafter that have weights.


def load_drafter(name: str | Path, target: Target) -> Drafter:
    """Load a drafter for ``target``.

    Args:
        name: ``"dspark"``, ``"dflash"``, ``"eagle3"``, ``"ngram"``, a folder or a hub id. The
            first three mean the drafter that ships for this target or, if none does, the one
            that ``dspark train`` saved for it.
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
    folder = _shipped_folder(str(name), target) or trained_folder(str(name), target)
    if not folder.is_dir():
        raise DSparkError(
            f"There is no {name} drafter for {target.name} yet. Make one with: "
            f"dspark train --target {target.name} --drafter {name}"
        )
    return folder


def _shipped_folder(kind: str, target: Target) -> Path | None:
    """The folder of the drafter that ships for exactly these target weights, if there is one."""
    for path in sorted(DATA.glob(f"drafters/*/{kind}/config.json")):
        if read_json(path)["dspark_mini"]["target_fingerprint"] == target.fingerprint:
            return path.parent
    return None


def trained_folder(kind: str, target: Target) -> Path:
    """Where ``dspark train`` saves a drafter unless it is told otherwise."""
    return home() / "drafters" / target.fingerprint / kind
