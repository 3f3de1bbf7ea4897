"""Checkpoints give the same drafts here as in vLLM's speculators, whichever side wrote them.

This needs that package and an older transformers, so only ``make test-speculators`` collects it.
Run as a script in that environment, it writes the folders that test_speculators.py reads.
"""

import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock, patch

import pytest
import torch
from conftest import PARITY
from safetensors.torch import save_file
from test_speculators import STORED, assert_drafts_as_expected, rounded_target
from transformers import AutoConfig, AutoModelForCausalLM

from dspark_mini.drafters.checkpoint import blank_model, export_model, load_model
from dspark_mini.storage import DATA

# It imports these to gather training data, which its models never do.
sys.modules |= {name: MagicMock() for name in ("openai", "datasets", "hs_connectors")}
sys.modules["speculators.data_generation.offline"] = MagicMock()
sys.modules["speculators.data_generation.vllm_client"] = MagicMock()

from speculators import SpeculatorModel  # noqa: E402
from speculators.models.dflash import core as dflash  # noqa: E402
from speculators.models.dspark import core as dspark  # noqa: E402

FULL, SLIDING = "full_attention", "sliding_attention"
#: Each case's class, layer types and training arguments. Its trainer's default is all sliding.
CASES = {
    "dspark_causal": (dspark.DSparkDraftModel, [SLIDING, FULL], {"draft_vocab_size": 40}),
    "dflash_causal": (dflash.DFlashDraftModel, [SLIDING], {}),
    "dflash": (dflash.DFlashDraftModel, [FULL, FULL], {"draft_vocab_size": 40}),
    "dspark": (dspark.DSparkDraftModel, [FULL, FULL], {"confidence_head_with_markov": False}),
    "gated": (
        dspark.DSparkDraftModel,
        [FULL, SLIDING],
        {"markov_head_type": "gated", "sample_from_anchor": False},
    ),
    "rnn": (
        dspark.DSparkDraftModel,
        [SLIDING, FULL],
        {"markov_head_type": "rnn", "sliding_window_non_causal": True, "draft_vocab_size": 40},
    ),
}


def write(case, folder, verifier):
    """Have speculators make a drafter as its trainer does, and save it with random weights."""
    kind, layer_types, options = CASES[case]
    torch.manual_seed(0)
    layers = AutoConfig.from_pretrained(verifier)
    layers.update({"num_hidden_layers": len(layer_types), "layer_types": layer_types})
    layers.update({"sliding_window": 6, "use_sliding_window": True, "intermediate_size": 16})
    options = {"draft_vocab_size": 96, "block_size": 4, "markov_rank": 8} | options
    kept = torch.randperm(96)[: options["draft_vocab_size"]].sort().values
    model = kind.from_training_args(
        layers,
        t2d=torch.isin(torch.arange(96), kept),
        d2t=kept - torch.arange(len(kept)),
        verifier_name_or_path=str(verifier),
        target_layer_ids=[0, 2],
        mask_token_id=90,
        **options,
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = (weight + 0.2 * torch.randn(weight.shape)).bfloat16().float()
    model.save_pretrained(folder)


@torch.no_grad()
def their_drafts(folder, verifier):
    """What speculators' own forward pass predicts at 12 anchors, from transformers' features."""
    model = SpeculatorModel.from_pretrained(folder, dtype=torch.float32).eval()
    config, slots = model.config, model.block_size
    config.transformer_layer_config._attn_implementation = "eager"
    model._create_mask_fn = dflash.create_float_mask
    torch.manual_seed(0)
    tokens = torch.randint(90, (1, 13 + slots))
    target = AutoModelForCausalLM.from_pretrained(verifier, dtype=torch.float32)
    states = target(tokens, output_hidden_states=True).hidden_states
    features = torch.cat([states[i] for i in config.aux_hidden_state_layer_ids], -1)
    is_dspark, counted = isinstance(model, dspark.DSparkDraftModel), torch.ones_like(tokens)
    counted[0, 0] = 0
    with patch.object(dspark if is_dspark else dflash, "compute_metrics") as metrics:
        metrics.return_value = None, None
        model(features, tokens, counted, states[-1], torch.zeros_like(tokens), max_anchors=12)
    outputs, first = metrics.call_args.args, int(not config.sample_from_anchor)
    found = {"tokens": tokens[0], "logits": outputs[0].view(12, slots, -1)[:, first:]}
    if is_dspark and outputs[2] is not None:
        found["confidence"] = outputs[2].view(12, slots)[:, first:]
    found["vocabulary"] = torch.arange(config.draft_vocab_size)
    if model.d2t is not None:
        found["vocabulary"] += model.d2t
        assert torch.equal(found["vocabulary"], model.t2d.nonzero().flatten())
    return {name: tensor.contiguous() for name, tensor in found.items()}


@pytest.mark.parametrize("case", CASES)
def test_theirs_drafts_the_same_here_and_after_going_back(case, tmp_path):
    tiny = rounded_target(tmp_path)
    write(case, tmp_path / "theirs", tiny.name)
    expected = their_drafts(tmp_path / "theirs", tiny.name)
    model = load_model(tmp_path / "theirs", tiny)
    assert_drafts_as_expected(model, expected)
    assert export_model(model, tmp_path / "back", "speculators") == []
    torch.testing.assert_close(their_drafts(tmp_path / "back", tiny.name), expected)


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
def test_a_shipped_drafter_drafts_the_same_there(kind, mini, tmp_path):
    model = load_model(DATA / "drafters" / "qwen3-mini" / kind, mini)
    export_model(model, tmp_path / "out", "speculators")
    assert_drafts_as_expected(model, their_drafts(tmp_path / "out", DATA / "qwen3-mini"))


@pytest.mark.parametrize("name", ["dflash", "dspark_markov", "dspark_rnn", "dspark_gated"])
def test_so_does_one_with_a_window_a_draft_vocabulary_and_a_learned_mask(name, tmp_path):
    tiny = rounded_target(tmp_path)
    config = replace(load_model(PARITY / name, tiny).config, window=9)
    model = blank_model(config, tiny, torch.arange(1, 96, 3))
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = (weight + 0.2 * torch.randn(weight.shape)).bfloat16().float()
    export_model(model, tmp_path / "out", "speculators")
    assert_drafts_as_expected(model, their_drafts(tmp_path / "out", tiny.name))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        verifier = rounded_target(Path()).name
        for case in ("dspark_causal", "dflash_causal"):
            write(case, STORED / case, verifier)
            save_file(their_drafts(STORED / case, verifier), STORED / case / "expected.safetensors")
            (STORED / case / "config.py").unlink()
