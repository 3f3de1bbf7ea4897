"""Loading a drafter by name, folder or hub id."""

import shlex
from contextlib import suppress
from pathlib import Path

from dspark_mini.drafters.checkpoint import CALIBRATION, Build, load_calibration, load_model
from dspark_mini.drafters.classic import ClassicDrafter
from dspark_mini.drafters.finding import (
    drafter_folder,
    existing_folder,
    fitted_file,
    trained_folder,
)
from dspark_mini.drafters.kinds import KINDS
from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION, load_lookup
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.drafters.trained import DrafterWeights, TrainedDrafter
from dspark_mini.errors import DSparkError
from dspark_mini.model.loading import TARGETS, load_target, split_revision
from dspark_mini.model.target import Target
from dspark_mini.storage import read_json

__all__ = [
    "TRAINED",
    "as_drafter",
    "available_drafters",
    "default_drafter",
    "drafter_folder",
    "existing_folder",
    "load_drafter",
    "load_uncalibrated",
    "split_lookup",
    "trained_folder",
]
TRAINED = tuple(KINDS)  #: The kinds of drafter that have weights.


def load_drafter(name: str | Path, target: Target, build: Build | None = None) -> Drafter:
    """Load a drafter for ``target``.

    Args:
        name: ``"dspark"``, ``"dflash"``, ``"eagle3"``, ``"ngram"``, a folder or a hub id. The
            first three mean your own drafter of that kind for this target or, failing that, the
            one that ships or that DeepSeek released. ``"-lookup"`` after a kind or a folder adds
            its lookup head. A language model with the target's tokenizer,
            named as for :func:`.load_target`, gives a :class:`.ClassicDrafter`.
        target: The model to draft for.
        build: For a drafter that was saved with parts of your own: see :func:`.load_model`.
    """
    if name == "ngram":
        return NgramDrafter()
    base, lookup = split_lookup(name)
    if name in TARGETS or _is_language_model(folder := drafter_folder(base, target)):
        return ClassicDrafter(load_target(name, target.device, target.dtype), target)
    file = LOOKUP_CALIBRATION if lookup else CALIBRATION
    calibration = load_calibration(fitted_file(base, folder, file).parent, file)
    return load_uncalibrated(name, target, build).calibrated(calibration)


def load_uncalibrated(name: str | Path, target: Target, build: Build | None = None) -> Drafter:
    """A trained drafter and, if the name asks for it, its lookup head."""
    base, lookup = split_lookup(name)
    folder = drafter_folder(base, target)
    drafter = load_model(folder, target, build).drafter()
    if not lookup:
        return drafter
    if not (path := fitted_file(base, folder, LOOKUP)).exists():
        options = shlex.join(["--target", target.name, "--drafter", str(base)])
        raise DSparkError(
            f"The drafter in {folder} has no lookup head. Fit one with: dspark fit-lookup {options}"
        )
    return load_lookup(path, drafter)


def split_lookup(name: str | Path) -> tuple[str | Path, bool]:
    """The drafter that a name is based on, and whether the name adds a lookup head to it."""
    base = str(name).removesuffix("-lookup")
    if base == str(name) or Path(name).expanduser().is_dir():
        return name, False
    if base in KINDS or Path(base).expanduser().is_dir() or _is_downloaded(base):
        return type(name)(base), True
    return name, False


def available_drafters(target: Target) -> list[str]:
    """The names that :func:`load_drafter` can load for ``target`` with no wait for training."""
    names = []
    for kind in KINDS:
        if folder := existing_folder(kind, target, download=False):
            names += [kind] + [f"{kind}-lookup"] * fitted_file(kind, folder, LOOKUP).exists()
    return [*names, "ngram"]


def default_drafter(target: Target) -> str:
    """``"dspark-lookup"`` if the target's DSpark has a lookup head, and otherwise ``"dspark"``."""
    folder = existing_folder("dspark", target)
    has_head = folder and fitted_file("dspark", folder, LOOKUP).exists()
    return "dspark-lookup" if has_head else "dspark"


def as_drafter(model: DrafterWeights) -> TrainedDrafter:
    """Wrap a model for decoding."""
    return model.drafter()


def _is_downloaded(hub_id: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is no hub id
        repository, revision = split_revision(hub_id)
        return isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str)
    return False


def _is_language_model(folder: Path) -> bool:
    return "ForCausalLM" in str(read_json(folder / "config.json").get("architectures"))
