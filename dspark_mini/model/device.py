"""Choosing a device and a precision, and describing the machine."""

import platform
from contextlib import suppress

import torch

from dspark_mini.errors import DSparkError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(device: torch.device | str | None) -> torch.device:
    """The given device, checked, or CUDA when there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise DSparkError(f"device must be cpu, cuda or cuda:N, got {device!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise DSparkError(f"The device {device} was asked for, but PyTorch finds no such GPU.")
    return torch.device(device)


def choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """The given precision, checked, or the fastest that ``device`` runs natively."""
    if dtype is not None:
        if dtype_name(dtype) not in DTYPES:
            raise DSparkError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
        return DTYPES[dtype_name(dtype)]
    if device.type == "cuda":  # is_bf16_supported() is true on a T4 too, by slow emulation
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if _cpu_capabilities().get("avx512_bf16") else torch.float32


def dtype_name(dtype: torch.dtype | str) -> str:
    """A precision as users write it, such as ``"float32"``."""
    return str(dtype).removeprefix("torch.")


def describe_hardware(device: torch.device) -> str:
    """A label for measurements, such as ``"AMD EPYC with AVX2, 2 threads"``.

    Virtual machines give one name to processors of very different speeds, so it names the widest
    instructions too.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_capabilities().get("cpu_name") or platform.machine()
    if (instructions := torch.backends.cpu.get_cpu_capability()) not in ("DEFAULT", "NO AVX"):
        name = f"{name} with {instructions}"
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def peak_memory(device: torch.device) -> dict[str, float]:
    """The most memory that this process has held so far, in GiB, on the host and on a GPU."""
    peaks = {"ram_gib": float("nan")}
    with suppress(ImportError):  # Windows has no such module
        import resource

        unit = 1 if platform.system() == "Darwin" else 1024
        peaks["ram_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    if device.type == "cuda":
        peaks["gpu_gib"] = torch.cuda.max_memory_reserved(device) / 2**30
    return peaks


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock read next includes it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _cpu_capabilities() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())
