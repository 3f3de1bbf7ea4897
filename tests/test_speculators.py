"""Drafters in speculators' format, from two that the package wrote: see against_speculators.py."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import PARITY
from safetensors.torch import load_file, save_file

from dspark_mini import DSparkError, Engine, load_drafter, load_target
from dspark_mini.drafters.checkpoint import export_model, load_model, save_model
from dspark_mini.model.synthetic import random_target
from dspark_mini.sampling import Sampler
from dspark_mini.training.anchors import label_slots
from dspark_mini.training.features import Example
from dspark_mini.training.loop import batch_losses

STORED = PARITY.parent / "speculators_parity"
DSPARK, DFLASH = STORED / "dspark_causal", STORED / "dflash_causal"
both = pytest.mark.parametrize("folder", [DSPARK, DFLASH], ids=lambda folder: folder.name)
close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
LAYERS, TAPS = "transformer_layer_config", "aux_hidden_state_layer_ids"


def rounded_target(parent):
    """The tiny target with bfloat16 weights, like a published one, so that saving loses nothing."""
    folder = shutil.copytree(PARITY / "target", parent / "target")
    weights = load_file(PARITY / "target" / "model.safetensors")
    save_file({k: w.bfloat16() for k, w in weights.items()}, folder / "model.safetensors")
    return load_target(folder, "cpu", "float32")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return rounded_target(tmp_path_factory.mktemp("rounded"))


def assert_drafts_as_expected(model, expected):
    """Decode from anchors 1 to 12 in one batch, feeding the head the true tokens."""
    drafter, tokens = model.drafter(), expected["tokens"]
    sequences = {row: tokens[: row + 2].tolist() for row in range(12)}
    cache, contexts = drafter.new_cache(32, 12), {r: ids[:-1] for r, ids in sequences.items()}
    drafter.observe(cache, model.target.read(contexts, None, drafter.feature_layers))
    step = drafter.stepper(cache, sequences)
    logits = torch.stack([step(tokens[1 + k : 13 + k])[0] for k in range(drafter.block_size)], 1)
    assert torch.equal(model.vocabulary, expected["vocabulary"])
    close(logits, expected["logits"])
    draft = drafter.draft(cache, sequences, Sampler(1, seed=0))
    close(draft.probs[:, 0], expected["logits"][:, 0].softmax(-1))
    assert (draft.confidence_logits is not None) == ("confidence" in expected)
    if "confidence" in expected:
        close(draft.confidence_logits[:, 0], expected["confidence"][:, 0])


def edited(folder, tmp_path, settings=(), layers=(), tensors=()):
    """A copy with other settings, where null is the same as none, or other tensors."""
    copy = shutil.copytree(folder, tmp_path / "edited")
    raw = json.loads((copy / "config.json").read_text())
    raw[LAYERS] |= dict(layers)
    (copy / "config.json").write_text(json.dumps(raw | dict(settings)))
    save_file(load_file(folder / "model.safetensors") | dict(tensors), copy / "model.safetensors")
    return copy


@both
def test_it_drafts_as_in_speculators_also_once_saved_or_exported(folder, tiny, tmp_path):
    model = load_model(folder, tiny)
    save_model(model, tmp_path / "saved")
    export_model(model, tmp_path / "exported", "speculators")
    for source in folder, tmp_path / "saved", tmp_path / "exported":
        copy = load_model(source, tiny)
        assert copy.config == model.config
        assert_drafts_as_expected(copy, load_file(folder / "expected.safetensors"))
    record = json.loads((tmp_path / "saved" / "config.json").read_text())["dspark_mini"]
    assert record["format"] == 3  # which releases without causal blocks refuse


@both
@pytest.mark.parametrize("graphs", [False, True])
def test_decoding_is_lossless(folder, graphs, tiny):
    prompts, drafter = [[1, 2, 3], [7], [4, 5, 4, 9, 9]], load_drafter(folder, tiny)
    plain = Engine(tiny, None).generate(prompts, 15, temperature=0)
    for each in drafter, drafter.shortened(2):
        found = Engine(tiny, each, "fixed", graphs=graphs).generate(prompts, 15, temperature=0)
        assert [c.token_ids for c in found] == [c.token_ids for c in plain]


def test_deepspecs_tensors_and_taps_go_with_speculators_config(tiny, tmp_path):
    original = load_model(PARITY / "dspark_markov", tiny)
    config = original.config
    settings = {
        "speculators_model_type": "dspark",
        "speculators_config": {"verifier": {"name_or_path": "/data/teacher"}},
        LAYERS: config.stack.to_dict(),
        "target_layer_ids": list(config.feature_layers),
        "block_size": config.block_size,
        "markov_rank": config.rank,
        "mask_token_id": 95,
        "causal": True,
    }
    folder = shutil.copytree(PARITY / "dspark_markov", tmp_path / "mixed")
    (folder / "config.json").write_text(json.dumps(settings))
    model = load_model(folder, tiny)
    assert model.config == replace(config, causal_layers=(0, 1))
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    "settings, layers, message",
    [
        ({"speculators_model_type": "dflash2"}, {}, "speculators_model_type"),
        ({"selector_rank": 4}, {}, "selector_rank"),
        ({"block_size": "4"}, {}, "block_size"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"draft_vocab_size": 41}, {}, "draft_vocab_size"),
        ({"markov_head_type": "rnn", "sample_from_anchor": False}, {}, "sample_from_anchor"),
        ({TAPS: [1, 99]}, {}, TAPS),
        ({"target_layer_ids": [0, 1]}, {}, "different layers"),
        ({"target_hidden_size": 8}, {}, "another target.*target_hidden_size"),
        ({}, {"attention_bias": True}, "attention_bias"),
        ({}, {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({}, {"sliding_window": None}, "sliding_window"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(settings, layers, message, tiny, tmp_path):
    with pytest.raises(DSparkError, match=message):
        load_drafter(edited(DSPARK, tmp_path, settings, layers), tiny)


def test_a_drafter_for_another_target_is_refused(tiny, mini):
    other = random_target(tiny.config, "cpu")
    for folder, target, reason in [
        (DSPARK, other, "lm_head"),
        (DFLASH, other, "name_or_path"),
        (DFLASH, mini, "hidden_size"),
    ]:
        with pytest.raises(DSparkError, match=f"another target.*{reason}"):
            load_drafter(folder, target)


def test_the_code_that_a_config_names_is_not_run(tiny, tmp_path):
    folder = edited(DFLASH, tmp_path, {"auto_map": {"AutoConfig": "config.Config"}})
    (folder / "config.py").write_text("raise SystemExit")
    assert load_drafter(folder, tiny).block_size == 3


@both
def test_it_is_refused_where_its_blocks_would_not_be_causal(folder, tiny, tmp_path):
    model, tokens = load_model(folder, tiny), torch.arange(9)[None]
    output = tiny.read(tokens[0].tolist(), None, model.config.feature_layers)
    batch = Example(tokens, tokens >= 0, output.features[None], output.hidden[None], None)
    slots = label_slots(tokens, tokens >= 0, tokens[:, 2:3], torch.tensor([[True]]), 3)
    with pytest.raises(DSparkError, match="causal blocks"):
        batch_losses(model, batch, slots, 1)
    with pytest.raises(DSparkError, match="causal blocks"):
        export_model(model, tmp_path / "out")


def test_states_beyond_float16_do_no_harm_beside_a_float16_target(tiny, tmp_path):
    stored = load_file(DSPARK / "model.safetensors")
    huge = {name: 1e3 * stored[name] for name in stored if "up_proj" in name or "down_p" in name}
    folder, half = edited(DSPARK, tmp_path, tensors=huge), load_target(tiny.name, "cpu", "float16")

    def probs(model):
        drafter, target = model.drafter(), model.target
        cache = drafter.new_cache(16, 1)
        drafter.observe(cache, target.read([5, 9, 2], None, drafter.feature_layers))
        return drafter.draft(cache, {0: [5, 9, 2, 7]}, Sampler(1, seed=0)).probs[0, 0]

    model = load_model(folder, half)
    close(probs(model), probs(load_model(folder, tiny)), atol=0.01)
    model.config = replace(model.config, fits_float16=True)
    with pytest.raises(DSparkError, match="NaN"):  # an overflow is never just a bad guess
        probs(model)
