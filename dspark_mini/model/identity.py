"""Hashes that tell targets apart. Drafters store them, so what they cover must never change.

Weights are hashed as bfloat16, so that the precision of a copy does not matter.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from dspark_mini.model.transformer import Transformer
from dspark_mini.storage import digest


def identity(network: Transformer) -> str:
    """Hash every weight, and the settings that change the logits but not the weights' shapes."""
    weights = network.state_dict(keep_vars=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = {weight: pool.submit(_hash, weight) for weight in set(weights.values())}
    tensors = {name: [list(w.shape), hashes[w].result()] for name, w in weights.items()}
    config = network.config
    heads = [config.num_attention_heads, config.num_key_value_heads, config.head_dim]
    return digest([tensors, heads, config.rms_norm_eps, config.to_dict()["rope_parameters"]])


def fingerprint(network: Transformer) -> str:
    """Hash a corner of every tensor."""
    return _hash(torch.cat([w.flatten()[:64].bfloat16() for w in network.state_dict().values()]))


def _hash(weight: Tensor) -> str:
    state = hashlib.sha256()
    for part in weight.detach().flatten().split(2**22):
        state.update(part.bfloat16().cpu().view(torch.uint8).numpy())
    return state.hexdigest()[:16]
