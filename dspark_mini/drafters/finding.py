"""Where drafters are, and where the small files that are fitted to them go."""

import hashlib
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dspark_mini.drafters import speculators
from dspark_mini.drafters.checkpoint import made_for
from dspark_mini.drafters.config import AUTOREGRESSIVE
from dspark_mini.drafters.kinds import KINDS
from dspark_mini.errors import DSparkError
from dspark_mini.model.loading import TARGETS, find_folder
from dspark_mini.model.target import Target
from dspark_mini.storage import DATA, home, read_json, require_room

#: The targets for which DeepSeek has released every kind.
RELEASED = {"Qwen/Qwen3-4B": "4b", "Qwen/Qwen3-8B": "8b", "Qwen/Qwen3-14B": "14b"}


def drafter_folder(name: str | Path, target: Target) -> Path:
    """The folder that a name stands for. A ``Path`` is always a folder, and never a kind."""
    if isinstance(name, Path):
        return find_folder(str(name.expanduser().absolute()), "drafter", [])
    if name not in KINDS:
        return find_folder(name, "drafter", [*KINDS, "dspark-lookup", "ngram"])
    folder = existing_folder(name, target)
    if folder is None:
        others = [f"{other} is for another target. " for other in _users_folders(name, target)]
        raise DSparkError(
            f"There is no {name} drafter for {target.name} yet. {''.join(others)}Make one with: "
            f"dspark prepare --target {shlex.quote(target.name)} --drafter {name}"
        )
    return folder


def existing_folder(kind: str, target: Target, download: bool = True) -> Path | None:
    """The first drafter of a kind for this target: the user's, the shipped or the released one."""
    for folder in (*_users_folders(kind, target), *sorted(DATA.glob(f"drafters/*/{kind}"))):
        if made_for(folder, target):
            return folder
    if download and (size := RELEASED.get(TARGETS.get(target.name, target.name))):
        return find_folder(f"deepseek-ai/{kind}_qwen3_{size}_{KINDS[kind].released}", "drafter", [])
    return None


def trained_folder(kind: str, target: Target) -> Path:
    """Where ``dspark train`` saves a drafter unless it is told otherwise."""
    # A folder may be named by the fingerprint, which similar targets share.
    named = home() / "drafters" / target.fingerprint
    if named.is_dir() and all(made_for(p.parent, target) for p in named.glob("*/config.json")):
        return named / kind
    return named.with_name(target.identity) / kind


def weights_hash(folder: Path) -> str:
    """A hash of a drafter's weights, by which what was fitted to them knows them."""
    with (folder / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def fitted_folder(name: str | Path, folder: Path) -> Path:
    """Where calibrations and lookup heads go, for the drafter ``name`` that is in ``folder``.

    They go beside its weights if the folder is the user's. The package and the hub's cache are not,
    unless they are named by path, so what is fitted to their drafters goes under ``DSPARK_HOME``.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    by_path = isinstance(name, Path) or (name not in KINDS and Path(name).expanduser().is_dir())
    theirs = any(folder.resolve().is_relative_to(Path(p).resolve()) for p in (DATA, HF_HUB_CACHE))
    return home() / "fitted" / weights_hash(folder) if theirs and not by_path else folder


def folder_to_fit(name: str | Path, folder: Path) -> Path:
    """:func:`fitted_folder`, once it is known that it can be written to."""
    out = fitted_folder(name, folder)
    require_room(out)
    return out


def fitted_file(name: str | Path, folder: Path, file: str) -> Path:
    """The user's own copy of a fitted ``file``, or else the one that came with the drafter."""
    own = fitted_folder(name, folder) / file
    return own if own.exists() else folder / file


def shared_folder(kind: str) -> Path | None:
    """The drafter of a kind in ``DSPARK_DRAFTERS``, which is one drafter or a folder of them."""
    if not (source := os.environ.get("DSPARK_DRAFTERS")):
        return None
    config = find_folder(source, "DSPARK_DRAFTERS", []) / "config.json"
    if config.is_file():
        return config.parent if _kind_of(read_json(config)) == kind else None
    folder = find_folder(source, "DSPARK_DRAFTERS", [], inside=kind)
    return folder if (folder / "config.json").is_file() else None


def _kind_of(raw: Mapping[str, Any]) -> str:
    if raw.get("architectures") == [AUTOREGRESSIVE]:
        return "eagle3"
    has_head = raw.get("markov_rank", raw.get(speculators.KIND) == "dspark")
    return "dspark" if has_head else "dflash"


def _users_folders(kind: str, target: Target) -> Iterator[Path]:
    folders = [Path(kind).absolute(), shared_folder(kind), trained_folder(kind, target)]
    return (folder for folder in folders if folder and (folder / "config.json").is_file())
