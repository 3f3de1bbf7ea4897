"""The target against transformers, and its cache against recomputation."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import PARITY
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini import DSparkError, load_target
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.device import choose_dtype
from dspark_mini.model.layer import RMSNorm
from dspark_mini.model.linear import NarrowLinear, frozen_linear
from dspark_mini.model.reference import reference_model

CONFIG = json.loads((PARITY / "target" / "config.json").read_text())


@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
@pytest.mark.parametrize("tied", [False, True])
def test_logits_and_features_match_transformers(family, tied, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "head_dim": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, max_shard_size="40KB")

    target, tokens = load_target(tmp_path, "cpu", "float32"), torch.randint(50, (1, 20))
    output = target.read(tokens[0].tolist(), feature_layers=[-1, 0, 2])
    expected = model(tokens, output_hidden_states=True)
    features = torch.cat([expected.hidden_states[j + 1][0] for j in (-1, 0, 2)], -1)
    torch.testing.assert_close(output.features, features, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        target.logits(output.hidden), expected.logits[0], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("layers", [[5], [2, 1], [1, 1], [-2]])
def test_the_last_layer_and_disorder_are_refused(tiny, layers):
    with pytest.raises(DSparkError, match="last layer"):
        tiny.read([1], feature_layers=layers)


passes = st.dictionaries(
    st.integers(0, 3),
    st.tuples(st.integers(0, 6), st.lists(st.integers(0, 95), min_size=1, max_size=6)),
    min_size=1,
)


@given(st.lists(passes, min_size=1, max_size=5))
def test_ragged_passes_and_rollbacks_equal_reading_afresh(tiny, history):
    cache, sequences = tiny.new_cache(32, rows=4), [[], [], [], []]
    for step in history:
        batch = {}
        for row, (dropped, tokens) in sorted(step.items()):
            kept = max(0, len(sequences[row]) - dropped)
            cache.rollback(kept, row)
            sequences[row], batch[row] = sequences[row][:kept] + tokens, tokens
        fresh = [tiny.read(sequences[row]).hidden[-len(new) :] for row, new in batch.items()]
        torch.testing.assert_close(tiny.read(batch, cache).hidden, torch.cat(fresh))


def test_the_cache_refuses_misuse(tiny):
    cache = tiny.new_cache(4, rows=2)
    with pytest.raises(DSparkError, match="holds 4"):
        tiny.read([1] * 5, cache)
    with pytest.raises(DSparkError, match="rising"):
        tiny.read({1: [1], 0: [1]}, cache)
    with pytest.raises(DSparkError, match="back to 1"):
        cache.rollback(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_products_equal_plain_ones(dtype):
    torch.manual_seed(0)
    weight, inputs = torch.randn(70, 33).to(dtype), torch.randn(2, 5, 33).to(dtype)
    torch.testing.assert_close(frozen_linear(weight)(inputs), F.linear(inputs, weight))


def test_float32_weights_are_stored_in_16_bits_only_if_they_fit():
    torch.manual_seed(0)
    weight = torch.randn(300, 33) * 0.02
    assert not NarrowLinear.suits(weight) and not NarrowLinear.suits(
        (weight * 1e7).bfloat16().float()
    )
    weight = weight.bfloat16().float()
    assert NarrowLinear.suits(weight) == (torch.backends.quantized.engine in ("x86", "fbgemm"))
    for inputs in (torch.randn(33), torch.randn(2, 5, 33) * 1e5, torch.randn(33, 4).T):
        exact = F.linear(inputs.double(), weight.double())
        assert (frozen_linear(weight)(inputs) - exact).abs().max() < 1e-6 * exact.abs().max()


def test_float16_norms_survive_huge_activations():
    assert RMSNorm(8, 1e-6).half()(torch.full((1, 8), 1e4).half()).tolist() == [[1] * 8]


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_t4_gets_float16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    assert choose_dtype(None, torch.device("cuda")) == dtype


def test_rope_theta_is_found_in_old_and_new_configs():
    old = {key: value for key, value in CONFIG.items() if key != "rope_parameters"}
    assert ModelConfig.from_dict(old | {"rope_theta": 1000}) == ModelConfig.from_dict(CONFIG)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "gemma3"}, "gemma3"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "RoPE scaling.*yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "RoPE scaling.*llama3"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "sliding_window"),
        ({"layer_types": ["sliding_attention"] * 6}, "Sliding window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "shape"),
        ({"num_hidden_layers": 5}, "layers.5"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, change, named):
    shutil.copy(PARITY / "target" / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(DSparkError, match=named):
        load_target(tmp_path)


def test_pickled_weights_are_never_read(tmp_path):
    shutil.copy(PARITY / "target" / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(DSparkError, match="safetensors files only"):
        load_target(tmp_path)


def test_mini_is_a_real_qwen3_with_thinking_off(mini):
    assert type(reference_model(mini)).__name__ == "Qwen3ForCausalLM"
    ids = mini.encode("Hi")
    assert mini.tokenizer.decode(ids, keep_special=True).endswith("<think>\n\n</think>\n\n")
    theirs = transformers.AutoTokenizer.from_pretrained(mini.tokenizer.folder).apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, enable_thinking=False
    )
    assert ids == theirs["input_ids"]


def test_pieces_never_split_a_character(mini):
    text = "naïve 你好 🙂\n"
    pieces = mini.tokenizer.pieces(mini.tokenizer.encode(text))
    assert "".join(pieces) == text and "" in pieces
