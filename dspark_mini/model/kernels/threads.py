"""Running kernels on PyTorch's own threads. A second pool would fight it for the cores."""

import threading

import numba
import torch

_told = threading.local()  # Numba keeps a count for each calling thread


def share_with_torch() -> None:
    """Start Numba on OpenMP, which PyTorch uses too. Raises if that cannot be done."""
    count = torch.get_num_threads()
    if numba.config.THREADING_LAYER == "default":
        numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.get_num_threads()  # this starts them, and resets OpenMP's count
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
    if numba.threading_layer() != "omp":
        raise RuntimeError("Numba is not using OpenMP, for which it needs libgomp.")


def matched() -> int:
    """Give Numba as many threads as PyTorch has now, and return that number."""
    count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_told, "count", 0) != count:
        numba.set_num_threads(count)
        _told.count = count
    return count
