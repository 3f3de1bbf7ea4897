"""A target's own drafters as one zip file, for carrying them to another machine.

The file is their folder under ``DSPARK_HOME``, as it is. One that comes back is not trusted: only
known names are read, within limits of size, and nothing is kept until every drafter has loaded.
"""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from dspark_mini.drafters.checkpoint import CALIBRATION, made_for
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.loading import TRAINED, load_drafter, trained_folder
from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION
from dspark_mini.errors import DSparkError, WriteError
from dspark_mini.model.target import Target
from dspark_mini.prepare import read_plan
from dspark_mini.storage import atomic, read_json, require_room

PLAN = "plan.json"
_SMALL = ("config.json", "history.csv", CALIBRATION, LOOKUP, LOOKUP_CALIBRATION)
#: Every name that an archive may hold, and the most bytes that it may have.
LIMITS = {f"{kind}/{name}": 2**24 for kind in TRAINED for name in _SMALL} | {PLAN: 2**16}
LIMITS |= {f"{kind}/model.safetensors": 2**31 for kind in TRAINED}
MAX_RANK = 1024


class OtherTarget(DSparkError):
    """An archive's drafters are for another target."""


def pack(target: Target, path: Path) -> None:
    """Write the drafters that were made here for ``target``, and the plan that they follow."""
    root = trained_folder("dspark", target).parent
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in LIMITS:
            if (root / name).is_file():
                archive.write(root / name, name)


def unpack(path: Path, target: Target) -> list[str]:
    """Take from an archive the kinds of drafter that were not made here, and return them."""
    root = trained_folder("dspark", target).parent
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            kinds = _extract(path, folder, [k for k in TRAINED if not (root / k).exists()])
            for kind in kinds:
                _check(folder / kind, target)
            if (folder / PLAN).exists():
                read_plan(folder / PLAN)
        except WriteError:
            raise
        except OtherTarget:
            raise OtherTarget(f"{path} is for another target, not {target.name}.") from None
        except Exception as error:  # damage to a zip file or a config shows in many ways
            reason = str(error).replace(str(folder), path.name).rstrip(".") or "it ends too soon"
            raise DSparkError(
                f"Cannot use {path}: {reason}. If it is still being uploaded, wait and try again. "
                "Otherwise upload it afresh, or delete it."
            ) from None
        if kinds:
            copy_missing(folder, root)
    return kinds


def copy_missing(source: Path, destination: Path) -> None:
    """Copy the files and folders of ``source`` that ``destination`` lacks, each all or nothing."""
    for entry in sorted(source.glob("[!.]*")):
        if not (destination / entry.name).exists():
            with atomic(destination / entry.name) as scratch:
                (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, scratch)


def _extract(path: Path, folder: Path, wanted: Iterable[str]) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        members = {m.filename: m for m in archive.infolist() if not m.is_dir()}
        for name, member in members.items():
            if name not in LIMITS:
                raise DSparkError(f"it holds {name[:80]!r}, which is no part of a drafter")
            if member.file_size > LIMITS[name]:  # zipfile stops reading at the stated size
                raise DSparkError(f"its {name} is larger than {LIMITS[name]:,} bytes")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DSparkError(f"its {name} is compressed in an unusual way")
        present = {name.partition("/")[0] for name in members} - {PLAN}
        if not present:
            raise DSparkError("it holds no drafter")
        kinds = [kind for kind in wanted if kind in present]
        chosen = [m for name, m in members.items() if name.partition("/")[0] in (*kinds, PLAN)]
        require_room(folder, sum(member.file_size for member in chosen))
        archive.extractall(folder, chosen)
    return kinds


def _check(folder: Path, target: Target) -> None:
    """Load a drafter, once it is known that its config cannot ask for all the memory."""
    if not made_for(folder, target):
        raise OtherTarget
    config = DraftConfig.from_dict(read_json(folder / "config.json"))
    sizes = {name: size for name, size in vars(config.stack).items() if type(size) is int}
    if config.rank > MAX_RANK or any(sizes[name] > getattr(target.config, name) for name in sizes):
        raise DSparkError(f"its {folder.name} is larger than the target")
    load_drafter(folder, target)
    if (folder / LOOKUP).exists():
        load_drafter(Path(f"{folder}-lookup"), target)
