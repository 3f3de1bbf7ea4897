"""Each CPU kernel against the PyTorch form that it stands in for."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini import DSparkError, Engine, load_drafter, load_target
from dspark_mini.decode import begin
from dspark_mini.drafters.lookup import LookupDrafter, LookupHead, Matches
from dspark_mini.drafters.lookup_file import fastest_lookup
from dspark_mini.engine import engine as engine_module
from dspark_mini.model import kernels
from dspark_mini.model.cache import KVCache
from dspark_mini.model.frozen import freeze, quick_sampler
from dspark_mini.model.layer import DecoderLayer, RMSNorm, rotation_at
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.linear import packed
from dspark_mini.sampling import Sampler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels run on Linux")
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16]
CLOSE = {torch.float32: {"atol": 2e-5, "rtol": 0}, torch.bfloat16: {"atol": 0.02, "rtol": 0.02}}


def both_caches(config, rows, capacity, dtype, window=None):
    """A cache on the kernel, and the reference: padded, and in float32."""
    ours = KVCache(config, rows, capacity, dtype, CPU, window)
    with kernels.disabled():
        reference = KVCache(config, rows, capacity, torch.float32, CPU, window)
    assert ours.store.on_demand and not reference.store.on_demand
    return ours, reference


def random_heads(config, count, dtype, generator):
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    return [torch.randn(count, n, config.head_dim, generator=generator).to(dtype) for n in heads]


passes = st.lists(st.dictionaries(st.integers(0, 3), st.integers(1, 70), min_size=1), max_size=3)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    passes=passes,
    shape=st.sampled_from([(9, 3, 64), (4, 2, 48), (8, 2, 128), (7, 1, 6), (2, 2, 16)]),
    window=st.none() | st.integers(1, 90),
    causal=st.booleans(),
    rejected=st.integers(0, 5),
)
def test_ragged_attention_equals_padded(tiny, dtype, passes, shape, window, causal, rejected):
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    config = replace(tiny.config, **dict(zip(names, shape, strict=True)))
    caches, generator = both_caches(config, 4, 210, dtype, window), torch.manual_seed(0)
    for counts in (dict(sorted(counts.items())) for counts in passes):
        inputs = random_heads(config, sum(counts.values()), dtype, generator)
        found, expected = (
            cache.attends(cache.append(counts), causal)[1](*(x.to(cache.dtype) for x in inputs))
            for cache in caches
        )
        torch.testing.assert_close(found.float(), expected, **CLOSE[dtype])
        for cache in caches:
            for row in counts:
                cache.rollback(max(0, cache.lengths[row] - rejected), row)


def test_what_a_finished_request_left_is_never_read_and_a_nan_in_view_shows(tiny):
    cache, generator = both_caches(tiny.config, 1, 9, torch.float32)[0], torch.manual_seed(0)
    queries, keys, values = random_heads(tiny.config, 9, torch.float32, generator)
    keys[5], values[6] = torch.nan, torch.inf
    mixed = cache.attends(cache.append({0: 9}))[0](queries, keys, values)
    assert mixed[:5].isfinite().all() and mixed[5:].isnan().all()
    cache.rollback(0)
    again = cache.attends(cache.append({0: 2}))[0](queries[:2], keys[:2], values[:2])
    assert again.equal(mixed[:2])


@pytest.mark.parametrize("span", [Span(2, 0, 1), Span(0, 8, 2), Span(0, -1, 1)])
def test_a_place_outside_the_cache_is_refused_not_written(tiny, span):
    cache = both_caches(tiny.config, 2, 9, torch.float32)[0]
    with pytest.raises(DSparkError, match="2 rows of 9"):
        cache.attends(Layout([span], CPU))
    wrong = random_heads(tiny.config, 3, torch.float32, torch.manual_seed(0))
    with pytest.raises(DSparkError, match="takes keys and values of"):
        cache.attends(cache.append({0: 2}))[0](*wrong)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_a_fused_layer_equals_the_layer(mini, family, dtype):
    config = replace(mini.config, model_type=family)
    torch.manual_seed(0)
    layer, fused = DecoderLayer(config), DecoderLayer(config)
    for weight in layer.requires_grad_(False).parameters():
        weight.copy_(weight + torch.randn(len(weight)) / 4 if weight.ndim == 1 else weight)
        weight.copy_(weight.bfloat16())
    fused.load_state_dict(layer.state_dict())
    freeze(fused.requires_grad_(False).to(dtype))
    assert type(fused) is not DecoderLayer

    hidden, outputs = torch.randn(14, config.hidden_size).to(dtype), []
    for module, cache in zip((fused, layer), both_caches(config, 3, 20, dtype), strict=True):
        layout = cache.append({0: 11, 2: 3})
        rotation = rotation_at(layout.positions, config, cache.dtype)
        outputs.append(module(hidden.to(cache.dtype), rotation, cache.attends(layout)[0]).float())
    torch.testing.assert_close(*outputs, **CLOSE[dtype])


class Doubled(RMSNorm):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


@pytest.mark.parametrize(
    "make", [torch.nn.LayerNorm, lambda n: Doubled(n, 1e-6), lambda n: RMSNorm(n, 3.0)]
)
def test_a_norm_of_the_readers_own_is_what_runs(tiny, make):
    layer, hidden = DecoderLayer(tiny.config), torch.randn(2, tiny.config.hidden_size)
    layer.post_attention_layernorm = make(tiny.config.hidden_size)
    rotation = rotation_at(torch.arange(2), tiny.config, torch.float32)
    expected = layer.requires_grad_(False)(hidden, rotation, lambda q, k, v: q.flatten(1))
    freeze(layer)
    torch.testing.assert_close(layer(hidden, rotation, lambda q, k, v: q.flatten(1)), expected)


def test_wrong_sizes_never_reach_a_kernel(tiny, tiny_dspark):
    rotation = rotation_at(torch.arange(2), tiny.config, torch.float32)
    with pytest.raises(DSparkError, match="Attention must give"):
        tiny.network.layers[0](tiny.embedding[:2], rotation, lambda q, k, v: q.flatten(1)[:1])
    with pytest.raises(DSparkError, match="lookup head needs"):
        Engine(tiny, fastest_lookup(tiny_dspark, LookupHead(3)), "fixed").generate([[1]], 3)
    with pytest.raises(DSparkError, match="at least one token"):
        tiny.read([])


@given(tokens=st.integers(0, 21), outputs=st.integers(1, 99), half=st.integers(1, 40))
def test_a_product_is_right_for_any_number_of_tokens(tokens, outputs, half):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, 2 * half).bfloat16(), torch.randn(outputs)
    inputs, product = torch.randn(tokens, 2 * half).bfloat16(), packed(weight, bias.bfloat16())
    if not hasattr(product, "panels"):
        pytest.skip("this processor leaves products to PyTorch")
    exact = F.linear(inputs.double(), weight.double(), bias.bfloat16().double())
    torch.testing.assert_close(product(inputs).double(), exact, atol=1e-4, rtol=2**-8)
    assert all(product(row).equal(out) for row, out in zip(inputs, product(inputs), strict=True))
    with pytest.raises(DSparkError, match="Expected"):
        product(torch.ones(1, 2 * half + 2).bfloat16())


@pytest.mark.parametrize("name", ["dspark", "dspark-lookup", "eagle3"])
def test_drafts_are_the_same_with_and_without_the_kernels(mini, name):
    def rounds(target):
        engine = Engine(target, load_drafter(name, target), "fixed")
        return [c.rounds for c in engine.generate(["Hi", "Say one two one two"], 24, temperature=0)]

    with kernels.disabled():
        expected = rounds(load_target("qwen3-mini", "cpu", "float32"))
    assert rounds(mini) == expected


@given(
    temperature=st.sampled_from([0, 0.05, 0.7, 3]),
    top_k=st.sampled_from([None, 1, 5, 200, 999]),
    width=st.sampled_from([1, 7, 300, 1024]),
    dtype=st.sampled_from(DTYPES),
)
def test_the_kernel_sampler_makes_the_same_distributions(temperature, top_k, width, dtype):
    logits = (8 * torch.randn(2, 3, width, generator=torch.manual_seed(0))).round().to(dtype) / 2
    logits[..., 3::5] = -torch.inf
    reference = Sampler(temperature, top_k, seed=0)
    ours = quick_sampler(reference, dtype)
    assert type(ours) is not Sampler
    found, expected = ours.probs(logits), reference.probs(logits)
    torch.testing.assert_close(found, expected, atol=1e-30, rtol=1e-4)
    assert not found[..., 3::5].any()


@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=1), st.sampled_from([3, 128, 700]))
def test_a_kernel_draw_inverts_the_running_sum(uniforms, width):
    from dspark_mini.model.kernels.sampler import draws

    weights = np.random.default_rng(0).integers(0, 3, width).astype(np.float32)
    weights[[0, 1, -1]] = 0, 1, 0
    expected = np.searchsorted(weights.cumsum(), (1 - np.array(uniforms)) * float(weights.sum()))
    assert draws(np.tile(weights, (len(uniforms), 1)), np.array(uniforms)).tolist() == [*expected]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3}])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_the_kernel_sampler_reports_broken_logits(options, broken):
    logits = torch.zeros(2, 300).index_fill(1, torch.tensor(150), broken)
    with pytest.raises(DSparkError, match="NaN or infinity"):
        quick_sampler(Sampler(**options), torch.float32).sample(logits)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=30))
def test_the_kernel_finds_the_same_match(tokens):
    from dspark_mini.drafters.lookup_fused import _match

    candidate, length, counts = (x[0].tolist() for x in Matches([tokens]).best())
    clues = np.empty(7, np.float32)
    assert _match(np.array(tokens), clues) == (candidate, length) and clues[:4].tolist() == counts


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_p": 0.9}])
def test_the_fused_lookup_head_drafts_like_the_plain_one(mini, options):
    fused = load_drafter("dspark-lookup", mini)
    assert type(fused) is not LookupDrafter
    texts = {
        0: mini.encode("a b a c a b a b"),
        2: [*range(9, 20), 4095, 3] * 2 + [9, 10],
        3: [5, 6],
    }
    output = mini.read({row: t[:-1] for row, t in texts.items()}, None, fused.feature_layers)
    drafts = []
    for drafter in (fused, LookupDrafter(fused.base, fused.head)):
        cache = drafter.new_cache(99, 4)
        drafter.observe(cache, output)
        drafts.append(vars(drafter.draft(cache, texts, Sampler(**options, seed=0))))
    torch.testing.assert_close(*drafts, atol=1e-4, rtol=1e-3)


def test_one_long_prompt_does_not_crowd_out_short_ones(mini, monkeypatch):
    monkeypatch.setattr(engine_module, "CACHE_BYTES", 2**24)
    completions = [begin(mini, [1] * length, 8) for length in [400] + [4] * 31]
    assert Engine(mini).new_batch(completions, Sampler()).rows == 32
    with kernels.disabled():
        assert Engine(mini).new_batch(completions, Sampler()).rows < 20


@pytest.mark.parametrize(
    "before, complaint",
    [("pass", False), ("import sys; sys.modules['numba'] = None", True)],
    ids=["with Numba", "without"],
)
def test_decoding_works_either_way_and_keeps_torchs_threads(before, complaint):
    program = (
        f"{before}; import torch, dspark_mini as d; torch.set_num_threads(3); "
        "target = d.load_target('qwen3-mini', 'cpu', 'float32'); "
        "print(len(d.Engine(target).generate(['Hi'], 3, 0)[0].token_ids), torch.get_num_threads())"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.split() == ["3", "3"], run.stderr
    assert ("kernels cannot run" in run.stderr) == complaint
