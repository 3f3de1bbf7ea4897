"""Training only once on Colab, where every notebook gets a fresh machine.

What is trained goes to the reader's Drive or, if that is declined, into one file to download. A
reader who has set ``DSPARK_HOME`` has chosen a place already, and is asked nothing.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from dspark_mini.archive import OtherTarget, copy_missing, pack, unpack
from dspark_mini.drafters.loading import TRAINED, existing_folder, trained_folder
from dspark_mini.errors import WriteError
from dspark_mini.model.target import Target
from dspark_mini.progress import say
from dspark_mini.storage import require_room

MOUNT, ON_DRIVE = Path("/content/drive"), "MyDrive/dspark"
ARCHIVES = "dspark-drafters*.zip"  #: A browser may add " (1)" to the name.


@contextmanager
def training_once(target: Target, kinds: Sequence[str]) -> Iterator[None]:
    """Guard the training of ``kinds``: look for an earlier result first, and keep a new one."""

    def lacking() -> bool:
        return any(kind in TRAINED and existing_folder(kind, target) is None for kind in kinds)

    seen = pick_up(target) if lacking() else []
    if _forgets() and lacking():
        _offer_drive(target)
        pick_up(target, seen)  # a file may have been uploaded while the question was open
    trains = lacking()
    yield
    if trains and _forgets():
        _offer_download(target)


def pick_up(target: Target, seen: Collection[Path] = ()) -> list[Path]:
    """Find drafters on a Drive that is mounted, and in archives beside the notebook.

    Returns the archives that it read, which are all but those ``seen``.
    """
    if _forgets() and (MOUNT / ON_DRIVE).is_dir():
        _move_to_drive(target)
    archives = [path for path in sorted(Path().glob(ARCHIVES)) if path not in seen]
    for path in archives:
        try:
            if kinds := unpack(path, target):
                say(f"Took {', '.join(kinds)} from {path}.")
        except OtherTarget as error:
            say(f"{error} It is not used.")
    return archives


def _forgets() -> bool:
    """Whether ``DSPARK_HOME`` will be gone when the notebook closes."""
    return "google.colab" in sys.modules and not os.environ.get("DSPARK_HOME")


def _offer_drive(target: Target) -> None:
    say(
        f"This notebook needs a drafter for {target.name}, which need only be trained once.\n"
        f"- Connect Google Drive to keep it in {ON_DRIVE}, or to use the one that is there.\n"
        "- Decline, and you get it as one file to download.\n"
        "- If you have that file already, upload it in the Files pane, and then decline."
    )
    try:
        import_module("google.colab.drive").mount(str(MOUNT))
    except Exception as error:  # a refusal has no error class of its own
        say(f"Going on without Drive ({error}).")
    else:
        _move_to_drive(target)


def _move_to_drive(target: Target) -> None:
    here = trained_folder("dspark", target).parent
    os.environ["DSPARK_HOME"] = str(MOUNT / ON_DRIVE)
    try:
        require_room(MOUNT / ON_DRIVE)
        copy_missing(here, trained_folder("dspark", target).parent)
    except WriteError as error:
        del os.environ["DSPARK_HOME"]
        say(f"{error} Going on without Drive.")
    else:
        say(f"Drafters are kept on Drive, in {ON_DRIVE}.")


def _offer_download(target: Target) -> None:
    name = re.sub(r"[^\w.-]", "-", Path(target.name).name)
    path = Path(ARCHIVES.replace("*", f"-{name}-{target.identity[:6]}"))
    pack(target, path)
    say(
        f"Keep {path} ({path.stat().st_size / 1e6:.0f} MB), in place of any earlier one. Upload it "
        "in the Files pane of a later notebook, and these drafters will not be trained again."
    )
    try:
        import_module("google.colab.files").download(str(path))
    except Exception as error:  # the chapter can still go on
        say(f"The download did not start ({error}). The file is in the Files pane.")
