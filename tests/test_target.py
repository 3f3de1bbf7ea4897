"""The target against transformers, and its cache against recomputation."""

import copy
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import PARITY
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dspark_mini import DSparkError, Engine, load_drafter, load_target
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.device import choose_dtype
from dspark_mini.model.layer import RMSNorm, _frequencies
from dspark_mini.model.linear import NarrowLinear, frozen_linear, packed
from dspark_mini.model.reference import reference_generate, reference_model
from dspark_mini.model.synthetic import random_target
from dspark_mini.prompts import shipped_prompts
from dspark_mini.training.pipeline import train_drafter
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.start import draft_config

CONFIG = json.loads((PARITY / "target" / "config.json").read_text())


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
#: Each family's settings, laid out as its makers' files have them.
FAMILIES = {
    "Qwen3": ("qwen3", {"head_dim": 12, "rope_theta": 1000}),
    "Llama": ("llama", {"head_dim": 12}),
    "Llama 3.2": ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 32.0, **LLAMA3}}),
    "Qwen2.5": ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "rope_scaling": None}),
    "YaRN": ("qwen3", {"head_dim": 12, "rope_scaling": {"type": "yarn", **YARN}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3}}),
    "base in scaling": ("llama", {"rope_scaling": {"rope_type": "default", "rope_theta": 1e6}}),
}


def save_random_model(folder, family, **settings):
    """Returns the model that transformers loads from the folder."""
    model_type, own = FAMILIES[family]
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
    raw = (
        {"model_type": model_type, "max_position_embeddings": 256} | sizes | heads | own | settings
    )
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "config.json").write_text(json.dumps(raw))
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def variant(folder, edit=None, **settings):
    """The tiny target with other settings, after ``edit`` has changed its tensors."""
    tensors = load_file(PARITY / "target" / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor.clone() for name, tensor in tensors.items()}
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return load_target(folder, "cpu", "float32")


def logits_of(target, tokens=range(40)):
    return target.logits(target.read(list(tokens)).hidden)


@pytest.mark.parametrize("family, tied", [*((f, True) for f in FAMILIES), ("Qwen3", False)])
def test_logits_and_features_match_transformers(family, tied, tmp_path):
    model = save_random_model(tmp_path, family, tie_word_embeddings=tied)
    target, tokens = load_target(tmp_path, "cpu", "float32"), torch.randint(50, (1, 90))
    output = target.read(tokens[0].tolist(), feature_layers=[-1, 0, 2])
    expected = model(tokens, output_hidden_states=True)
    features = torch.cat([expected.hidden_states[j + 1][0] for j in (-1, 0, 2)], -1)
    torch.testing.assert_close(output.features, features, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(
        target.logits(output.hidden), expected.logits[0], atol=1e-4, rtol=1e-4
    )
    assert target.num_parameters == model.num_parameters()
    assert ModelConfig.from_dict(target.config.to_dict()) == target.config


@pytest.mark.parametrize(
    "family, kind", [("Llama 3.2", "dspark"), ("Qwen2.5", "eagle3"), ("YaRN", "dflash")]
)
def test_each_family_gets_a_drafter_that_reloads(mini, tmp_path, family, kind):
    save_random_model(tmp_path, family, vocab_size=mini.config.vocab_size)
    for file in mini.tokenizer.folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    target = load_target(tmp_path, "cpu", "float32")
    recipe = replace(SMALL_BUDGET, layers=1, batch_size=4, anchors=4, rank=8)
    config, prompts = draft_config(kind, target, recipe), shipped_prompts("train", 1)[:3]
    train_drafter(target, config, prompts, recipe, tmp_path / "drafter", 2, 16)
    drafter = load_drafter(tmp_path / "drafter", target)
    assert drafter.model.config.stack.rope_scaling == target.config.rope_scaling
    engines = [Engine(target), Engine(target, drafter, "fixed")]
    [plain], [drafted] = (engine.generate(["Hi"], 12, temperature=0) for engine in engines)
    assert drafted.token_ids == plain.token_ids and max(drafted.verified_lengths) > 0


@pytest.mark.parametrize("names", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_tied_weights_load_under_either_name_and_are_held_once(tiny, tmp_path, names):
    def tie(tensors):
        del tensors["embed_tokens.weight"], tensors["lm_head.weight"]
        tensors.update({f"{name}.weight": tiny.embedding.clone() for name in names})

    target = variant(tmp_path, tie, tie_word_embeddings=True)
    assert target.head.data_ptr() == target.embedding.data_ptr()
    assert target.num_parameters == tiny.num_parameters - tiny.head.numel()
    expected = tiny.read(list(range(40))).hidden @ tiny.embedding.T
    torch.testing.assert_close(logits_of(target), expected)


def test_two_different_matrices_are_not_tied(tiny, tmp_path):
    assert torch.equal(logits_of(variant(tmp_path, tie_word_embeddings=True)), logits_of(tiny))


def test_identity_tells_apart_what_the_fingerprint_cannot(tiny, tmp_path):
    def redraw(tensors):
        tensors["embed_tokens.weight"][-1, -1] += 1

    def add_tokens(tensors):
        for name in ("embed_tokens.weight", "lm_head.weight"):
            tensors[name] = F.pad(tensors[name], (0, 0, 0, 128))

    rope = CONFIG["rope_parameters"]
    targets = [
        tiny,
        variant(tmp_path, redraw),
        variant(tmp_path, add_tokens, vocab_size=96 + 128),
        variant(tmp_path, rms_norm_eps=1e-3),
        variant(tmp_path, rope_parameters=rope | {"rope_theta": 5.0}),
        variant(tmp_path, rope_parameters=rope | {"rope_type": "linear", "factor": 2.0}),
    ]
    assert len({target.identity for target in targets}) == len(targets)
    assert {target.fingerprint for target in targets} == {tiny.fingerprint}


def test_identity_survives_a_new_name_and_precision(tiny, mini, tmp_path):
    variant(tmp_path, lambda tensors: tensors.update({n: t.double() for n, t in tensors.items()}))
    assert load_target(tmp_path, "cpu", "float16").identity == tiny.identity
    assert mini.identity == "fe1749879bf457ad"  # saved drafters hold it, so it may never change


def test_the_default_dtype_changes_nothing(tmp_path):
    def run(rope):
        _frequencies.cache_clear()
        target = variant(tmp_path, rope_parameters=CONFIG["rope_parameters"] | rope)
        return logits_of(target), logits_of(random_target(target.config, "cpu", "float32"))

    ropes = [{}, {"rope_type": "yarn", **YARN}, {"rope_type": "llama3", "factor": 8.0, **LLAMA3}]
    expected = [run(rope) for rope in ropes]
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = [run(rope) for rope in ropes]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_transformers_gets_only_the_generation_settings_that_we_read(tmp_path):
    save_random_model(tmp_path, "Qwen3")
    settings = {"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "eos_token_id": [49, 999]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    target = load_target(tmp_path, "cpu", "float32")
    [ours] = Engine(target).generate([list(range(45))], 20, temperature=0)
    assert target.stop_token_ids == (49,)
    assert ours.token_ids == reference_generate(reference_model(target), range(45), 20, 0)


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
    assert NarrowLinear.suits(weight) == (torch.backends.cpu.get_cpu_capability()[:3] == "AVX")
    for inputs in (torch.randn(33), torch.randn(2, 5, 33) * 1e5, torch.randn(33, 4).T):
        exact = F.linear(inputs.double(), weight.double())
        assert (frozen_linear(weight)(inputs) - exact).abs().max() < 1e-6 * exact.abs().max()


@pytest.mark.parametrize("error", [None, AttributeError, RuntimeError])
def test_products_do_without_kernels_that_are_missing(monkeypatch, error):
    monkeypatch.delattr(torch.backends, "quantized", raising=False)
    if error:
        monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", Mock(side_effect=error))
    layer, inputs = torch.nn.Linear(8, 4).bfloat16().float(), torch.ones(3, 8)
    product = packed(layer.weight, layer.bias) or layer
    torch.testing.assert_close(product(inputs), layer(inputs))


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
        ({"model_type": ["qwen3"]}, "architecture"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "RoPE scaling.*dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "loses its rope_theta"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "4"}}, "factor.*'4'"),
        ({"rope_parameters": {"factor": 4}}, "factor"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps.*'1e-6'"),
        ({"tie_word_embeddings": "no\x1b"}, "tie_word_embeddings"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"is_causal": False}, "is_causal"),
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
    with pytest.raises(DSparkError, match=named) as caught:
        variant(tmp_path, **change)
    assert str(caught.value).isprintable()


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


@pytest.mark.parametrize(
    "name, repository, revision",
    [
        ("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "[0-9a-f]{40}"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct@main", "HuggingFaceTB/SmolLM2-135M-Instruct", "main"),
        ("some/model@refs/pr/1", "some/model", "refs/pr/1"),
        ("some/model", "some/model", "None"),
    ],
)
def test_a_download_asks_for_the_pinned_or_named_revision(monkeypatch, name, repository, revision):
    def refuse(repository, revision=None, **options):
        raise ConnectionError(f"asked for {repository} at {revision}")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(DSparkError, match=rf"\(asked for {repository} at {revision}\)"):
        load_target(name)
