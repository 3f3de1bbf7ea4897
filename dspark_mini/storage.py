"""Where files live, and how to read and write them safely."""

import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm import tqdm

from dspark_mini.errors import DSparkError, WriteError

_PACKAGE = Path(__file__).parent
#: The shipped files. A wheel carries them inside the package; a checkout keeps them beside it.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
CLAIM_SECONDS = 60  #: The longest wait for the files that other runs are at work on.


def home() -> Path:
    """Where caches and the user's runs go: ``DSPARK_HOME`` or ``~/.cache/dspark-mini``."""
    return Path(os.environ.get("DSPARK_HOME") or "~/.cache/dspark-mini").expanduser()


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes ``path`` once it is complete.

    A folder that is already there, and may be a mount point, is filled and not replaced. Scratch
    files that killed runs left for the same path are removed.
    """
    path = path.resolve()
    place = path if path.is_dir() else path.parent
    scratch = place / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with _writing(path):
            place.mkdir(parents=True, exist_ok=True)
            yield scratch
            if place == path and scratch.is_dir():
                for part in sorted(scratch.iterdir(), reverse=True):  # config.json comes last
                    part.replace(path / part.name)
            elif scratch.exists() or not path.exists():  # or else a twin run finished first
                scratch.replace(path)
        for stale in place.glob(f".{glob.escape(path.name)}.????????.partial"):
            remove(stale)
    finally:
        remove(scratch)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.__cause__ or error) if isinstance(error, WriteError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise WriteError(f"Cannot write to {path}: {reason}.") from cause


@contextmanager
def caching() -> Iterator[None]:
    """Guard the writing of a file that only saves time later, so that a failure stops no job."""
    try:
        yield
    except WriteError as error:
        _warn_once(home(), getattr(error.__cause__, "strerror", None) or str(error))


@cache
def _warn_once(folder: Path, reason: str) -> None:
    text = f"Cannot write to {folder} ({reason}). Carrying on without caching."
    tqdm.write(text, file=sys.stderr)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there and can be deleted."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def workspace(key: str) -> Iterator[Path]:
    """A temporary folder for large files, which is removed at the end.

    After a kill, the next call gets the folder back if it has the same ``key``, or else removes it.
    """
    root = _private_folder()
    with _writing(root):
        for other in [path for path in root.iterdir() if path.is_dir() and path.name != key]:
            with suppress(Timeout), FileLock(f"{other}.lock", timeout=0):  # a live run holds it
                remove(other)
    with FileLock(root / f"{key}.lock"):
        try:
            yield root / key
        finally:
            remove(root / key)


def claimed(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each path once, if possible while no other run of this user is at work on it.

    A path that another run holds is put off to the end, and then waited for. That run may be
    suspended, so the wait has a limit, and both may then do the work.
    """
    root, put_off = _private_folder(), []
    for path in paths:
        lock = FileLock(root / f"claim-{digest(str(path.resolve()))[:2]}.lock")  # few, and reused
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            put_off.append((path, lock))
        else:
            with held:
                yield path
    deadline = time.monotonic() + CLAIM_SECONDS
    for path, lock in put_off:
        with ExitStack() as stack:
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=max(0, deadline - time.monotonic())))
            yield path


def _private_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else 0
    root = Path(tempfile.gettempdir()) / f"dspark-mini-{user}"
    with _writing(root):
        root.mkdir(0o700, exist_ok=True)
        if root.lstat().st_uid != user:
            raise PermissionError("it belongs to another user, so set TMPDIR")
    return root


def require_unused(path: Path) -> None:
    """Raise if saving to ``path`` would replace anything, or could not succeed."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    if path.is_file() or any(n != "lost+found" and not n.endswith(".partial") for n in names):
        raise DSparkError(f"{path} already exists. Choose another place, or delete it first.")
    require_room(path)


def require_new_file(path: Path) -> None:
    """Like :func:`require_unused`, for a file, which an empty folder is no place for."""
    if path.is_dir():
        raise DSparkError(f"{path} is a folder. Give the name of a new file.")
    require_unused(path)


def require_room(path: Path, size: int = 0) -> None:
    """Raise unless ``size`` bytes can be written at ``path``. It creates nothing."""
    place = next(p for p in (path.resolve(), *path.resolve().parents) if p.exists())
    with _writing(path), tempfile.TemporaryFile(dir=place, buffering=0) as probe:
        probe.write(b"0")
    if size > 0.95 * (free := shutil.disk_usage(place).free):
        raise WriteError(f"{path} needs {size / 1e9:.3g} GB, but has {free / 1e9:.3g} GB free.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DSparkError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise DSparkError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DSparkError(f"{path} must hold a JSON object.")
    return value


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Write a JSON object, all or nothing."""
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Map a safetensors file into memory. No other weight format is ever read."""
    if not path.is_file():
        raise DSparkError(f"{path} is missing. Weights are read from safetensors files only.")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise DSparkError(f"{path} is truncated or damaged ({error}).") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, all or nothing."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(save(dense, metadata={"format": "pt"}))
