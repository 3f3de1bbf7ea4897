"""Tensor names: between checkpoints, which keep projections apart, and our fused layers."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ModelConfig

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FOLDERS = {"self_attn": r"[qkvo]_proj|[qk]_norm", "mlp": r"gate_proj|up_proj|down_proj"}


def _stored_names(name: str) -> list[str]:
    """The checkpoint entries that make up our parameter ``name``."""
    name = name.removeprefix("backbone.")
    match = re.fullmatch(r"(layers\.\d+)\.(\w+)\.(weight|bias)", name)
    if match is None:
        return [name]
    layer, module, kind = match.groups()
    parts = _FUSED.get(module, (module,))
    folder = [folder for folder, members in _FOLDERS.items() if re.fullmatch(members, parts[0])]
    return [".".join([layer, *folder, part, kind]) for part in parts]


def load_weights(
    module: nn.Module,
    stored: Mapping[str, Tensor],
    source: Path,
    device: torch.device | str = "cpu",
) -> None:
    """Give ``module`` the tensors of a checkpoint, which must match it exactly.

    They go to ``device`` one by one, so a model for a GPU need not fit in the host's memory.
    """
    unused, state = dict(stored), {}
    for name, expected in module.state_dict().items():
        try:
            parts = [unused.pop(part) for part in _stored_names(name)]
        except KeyError as error:
            raise DSparkError(f"{source} lacks the tensor {error}.") from None
        if any(not p.ndim or p.is_floating_point() != expected.is_floating_point() for p in parts):
            raise DSparkError(f"{source}: {name} is not a tensor of the right type.")
        rows = sum(len(part) for part in parts)
        if any((rows, *part.shape[1:]) != expected.shape for part in parts):
            raise DSparkError(f"{source}: the shape of {name} does not match config.json.")
        state[name] = torch.cat(parts).to(device)  # a copy, so the file may change afterwards
    if unused:
        raise DSparkError(f"{source} holds {min(unused)!r}, which config.json does not describe.")
    module.load_state_dict(state, assign=True)


def stored_weights(module: nn.Module, config: ModelConfig) -> dict[str, Tensor]:
    """The inverse of :func:`load_weights`: the module's tensors under their checkpoint names."""
    stored = {}
    for name, tensor in module.state_dict().items():
        names = _stored_names(name)
        if "qkv_proj" in name:
            heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
            parts = tensor.split([count * config.head_dim for count in heads])
        else:
            parts = tensor.chunk(len(names))
        stored.update({name: part.clone() for name, part in zip(names, parts, strict=True)})
    return stored
