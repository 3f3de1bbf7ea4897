"""Loading a drafter by name, folder or hub id."""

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
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.drafters.trained import DrafterWeights, TrainedDrafter
from dspark_mini.model.loading import TARGETS, load_target
from dspark_mini.model.target import Target
from dspark_mini.storage import read_json

__all__ = [
    "TRAINED",
    "as_drafter",
    "available_drafters",
    "drafter_folder",
    "existing_folder",
    "load_drafter",
    "trained_folder",
]
TRAINED = tuple(KINDS)  #: The kinds of drafter that have weights.


def load_drafter(name: str | Path, target: Target, build: Build | None = None) -> Drafter:
    """Load a drafter for ``target``.

    Args:
        name: ``"dspark"``, ``"dflash"``, ``"eagle3"``, ``"ngram"``, a folder or a hub id. The
            first three mean your own drafter of that kind for this target or, failing that, the
            one that ships or that DeepSeek released. A language model with the target's tokenizer,
            named as for :func:`.load_target`, gives a :class:`.ClassicDrafter`.
        target: The model to draft for.
        build: For a drafter that was saved with parts of your own: see :func:`.load_model`.
    """
    if name == "ngram":
        return NgramDrafter()
    if name in TARGETS or _is_language_model(folder := drafter_folder(name, target)):
        return ClassicDrafter(load_target(name, target.device, target.dtype), target)
    drafter = load_model(folder, target, build).drafter()
    return drafter.calibrated(load_calibration(fitted_file(name, folder, CALIBRATION).parent))


def available_drafters(target: Target) -> list[str]:
    """The names that :func:`load_drafter` can load for ``target`` with no wait for training."""
    return [kind for kind in KINDS if existing_folder(kind, target, download=False)] + ["ngram"]


def as_drafter(model: DrafterWeights) -> TrainedDrafter:
    """Wrap a model for decoding."""
    return model.drafter()


def _is_language_model(folder: Path) -> bool:
    return "ForCausalLM" in str(read_json(folder / "config.json").get("architectures"))
