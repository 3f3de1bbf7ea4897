"""Telling a model that its config describes from one with parts of the reader's own."""

from dataclasses import replace
from typing import Any

from torch import nn

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.heads import HEADS, ConfidenceHead
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights


def current_config(model: DrafterWeights) -> DraftConfig:
    """The model's config, after any of the library's heads were put on or taken off."""
    if not isinstance(model, DraftModel):
        return model.config
    head, confidence = model.markov_head, model.confidence_head
    changes: dict[str, Any] = {"confidence": confidence is not None}
    changes["head_reads_all"] = model.head_reads_all
    if head is None:
        changes["head"] = None
    for name, kind in HEADS.items():
        if head is not None and type(head) is kind:
            changes |= {"head": name, "rank": head.markov_w1.embedding_dim}
    if type(confidence) is ConfidenceHead and head is not None:
        changes["confidence_sees_token"] = confidence.sees_token
    return replace(model.config, **changes)


def own_parts(model: nn.Module, stock: nn.Module) -> dict[str, str]:
    """The class of each module that ``stock`` lacks, or has in another class or shape.

    PyTorch's own layers within such a module are left out: they belong to it.
    """
    ours, theirs = _outline(model), _outline(stock)
    differing = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
    inner = [p for p in differing if any(p.startswith(f"{outer}.") for outer in differing)]
    classes = {path: ours[path][0] if path in ours else type(None) for path in differing}
    return {
        path: kind.__name__
        for path, kind in classes.items()
        if path not in inner or not kind.__module__.startswith(("torch.", "builtins"))
    }


def _outline(model: nn.Module) -> dict[str, tuple[type, dict[str, Any]]]:
    """Each module's class, and the shapes of the tensors that are directly in it."""
    outline: dict[str, tuple[type, dict[str, Any]]] = {
        path: (type(part), {}) for path, part in model.named_modules(prefix="model")
    }
    for name, tensor in model.state_dict(prefix="model.").items():
        path, _, leaf = name.rpartition(".")
        outline.setdefault(path, (nn.Module, {}))[1][leaf] = tensor.shape
    return outline
