"""A lookup head on disk: one small safetensors file, tied to the weights that it was fitted to."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import nn

from dspark_mini.drafters.lookup import LookupDrafter, LookupHead
from dspark_mini.drafters.trained import TrainedDrafter, seeded_weights
from dspark_mini.errors import DSparkError
from dspark_mini.model import kernels
from dspark_mini.storage import atomic, read_tensors

FORMAT = 1
LOOKUP, LOOKUP_CALIBRATION = "lookup.safetensors", "lookup-calibration.json"


def save_lookup(
    drafter: LookupDrafter, path: Path | str, fitted_on: Mapping[str, Any] | None = None
) -> None:
    """Write a drafter's lookup head, all or nothing. The drafter's own weights are not in it."""
    record = {"format": FORMAT, "drafter": _weights(drafter.base), "head": _kind(drafter.head)}
    tensors = {name: t.cpu().contiguous() for name, t in drafter.head.state_dict().items()}
    with atomic(Path(path)) as scratch:
        metadata = {"dspark_mini": json.dumps(record | {"fitted_on": fitted_on})}
        scratch.write_bytes(save(tensors, metadata))


def load_lookup(
    path: Path | str, base: TrainedDrafter, head: nn.Module | None = None
) -> LookupDrafter:
    """Put a saved lookup head on ``base``. For one of your own class, give a ``head`` to fill."""
    tensors = read_tensors(Path(path))
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    try:
        record = json.loads(metadata["dspark_mini"])
        version, weights, kind = record["format"], record["drafter"], record["head"]
    except (KeyError, TypeError, ValueError):
        raise DSparkError(f"{path} is not a lookup head.") from None
    if version != FORMAT:
        raise DSparkError(f"{path} has format {version}: upgrade dspark-mini.")
    if weights != _weights(base):
        raise DSparkError(f"{path} was fitted to other weights. Run `dspark fit-lookup --replace`.")
    if head is None:
        with seeded_weights():
            units = len(tensors.get("by_state.weight", [0]))
            head = LookupHead(base.target.config.hidden_size, units)
    if kind != _kind(head):
        raise DSparkError(
            f"{path} holds a head of your own class, {kind}: load it with load_lookup(head=...)."
            if kind
            else f"{path} holds the library's head, not a {_kind(head)}."
        )
    try:
        head.load_state_dict(tensors)
    except RuntimeError as error:
        raise DSparkError(f"{path} does not fit the head. {error}") from None
    return fastest_lookup(base, head.requires_grad_(False))


def fastest_lookup(base: TrainedDrafter, head: nn.Module) -> LookupDrafter:
    """``LookupDrafter(base, head)``, on the CPU's kernels if they can take it."""
    if type(head) is not LookupHead or not kernels.usable(base.target.device, base.target.dtype):
        return LookupDrafter(base, head)
    from dspark_mini.drafters.lookup_fused import FusedLookupDrafter

    return FusedLookupDrafter(base, head)


def _kind(head: nn.Module) -> str | None:
    return None if type(head) is LookupHead else type(head).__name__


def _weights(base: TrainedDrafter) -> str:
    """A hash of a sample of every weight, in the precision in which drafters are saved."""
    samples = [w.detach().flatten()[::61].bfloat16().cpu() for w in base.model.parameters()]
    return hashlib.sha256(torch.cat(samples).view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
