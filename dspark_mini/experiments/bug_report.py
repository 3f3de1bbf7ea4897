"""What ``dspark check-cuda`` found, as text that is safe to paste in public."""

import getpass
import platform
import re
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from dspark_mini.errors import printable
from dspark_mini.model.device import describe_hardware, dtype_name

PACKAGES = ("dspark-mini", "torch", "transformers", "numpy", "numba")
#: The folders of an absolute path, in either style. They may have spaces, but not the last part.
_FOLDERS = re.compile(r"(?<![\w:/])(?:~|[A-Za-z]:)?[/\\]+(?:[^/\\\n'\":,]+[/\\]+)+")


def setting(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The hardware and the software, a line each."""
    hardware = f"{describe_hardware(device)}, {dtype_name(dtype)}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        hardware += f", capability {major}.{minor}, {free:.1f} of {total:.1f} GiB free"
        hardware += f", CUDA {torch.version.cuda}"
    versions = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return [hardware, ", ".join(versions)]


def failure(error: Exception) -> str:
    """An error on one line, and the last calls that led to it."""
    frames = traceback.extract_tb(error.__traceback__)[:-6:-1]
    calls = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {' '.join(anonymous(str(error)).split())[:400]} ({calls})"


def anonymous(text: str) -> str:
    """The text with no folder, and no name of the user or of the machine."""
    names = {platform.node()}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        names.add(Path.home().name)
        names.add(getpass.getuser())
    text = _FOLDERS.sub(".../", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "NAME", text, flags=re.I)
    return printable(text)
