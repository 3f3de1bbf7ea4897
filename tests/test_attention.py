"""On a GPU, attention gets inputs that the memory-efficient kernel takes as they are."""

import pytest
import torch
import torch.nn.functional as F

from dspark_mini.model.cache import KVCache
from dspark_mini.model.layer import attention
from tools.pretend_gpu import FAULTS, PretendGPU


def cached(config, device, queries, keys, values):
    cache = KVCache(config, 1, 16, torch.float32, torch.device(device), window=3)
    attends = cache.block_attends(cache.append({0: 5}), causal=[0], unwindowed=[])
    return attends[0](queries[0], keys[0], values[0])


def packed(config, device, *inputs):
    return attention(*inputs, torch.ones(1, 5, 5, dtype=torch.bool, device=device).triu())


@pytest.mark.parametrize("attend", [cached, packed])
def test_masks_are_aligned_and_key_heads_are_not_shared(attend, tiny, monkeypatch):
    config, calls, real = tiny.config, [], F.scaled_dot_product_attention
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 5, n, config.head_dim, generator=generator) for n in heads]
    expected = attend(config, "cpu", *inputs)

    def spy(queries, keys, values, **options):
        calls.append((queries.shape[1], keys.shape[1], options["attn_mask"]))
        assert not options.get("enable_gqa")
        return real(queries, keys, values, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with PretendGPU():
        found = attend(config, "cuda", *(tensor.to("cuda") for tensor in inputs)).cpu()
    [(query_heads, key_heads, mask)] = calls
    assert query_heads == key_heads and heads[0] > heads[1] and not FAULTS
    assert mask.is_floating_point() and all(stride % 8 == 0 for stride in mask.stride()[:-1])
    torch.testing.assert_close(found, expected)
