"""Where files live, and how to read and write them safely."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from dspark_mini.errors import DSparkError

_PACKAGE = Path(__file__).parent
#: The shipped files. A wheel carries them inside the package; a checkout keeps them beside it.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def home() -> Path:
    """Where caches and the user's runs go: ``DSPARK_HOME`` or ``~/.cache/dspark-mini``."""
    return Path(os.environ.get("DSPARK_HOME") or "~/.cache/dspark-mini").expanduser()


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes ``path`` once it is complete."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)


def require_unused(path: Path) -> None:
    """Raise if saving to ``path`` would replace anything."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise DSparkError(f"{path} already exists. Choose another place, or delete it first.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DSparkError(f"{path} is missing.") from None
    except ValueError as error:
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
