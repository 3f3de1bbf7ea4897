"""Exporting to other programs' formats."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import PARITY
from safetensors.torch import load_file
from test_cli import run
from test_drafters import drafted

from dspark_mini import DSparkError, load_drafter
from dspark_mini.drafters.checkpoint import blank_model, export_model, load_model
from dspark_mini.drafters.loading import as_drafter
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.synthetic import random_target
from dspark_mini.sampling import Sampler
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.start import draft_config


def assert_same_drafts(target, *drafters):
    """Greedy guesses would hide small differences, so compare q at the same sampled tokens."""
    drafts = [
        drafted(d.calibrated(None), target, [5, 9, 2, 7], Sampler(0.7, seed=0)) for d in drafters
    ]
    zeros = torch.zeros(*drafts[0].tokens.shape, target.config.vocab_size)
    torch.testing.assert_close(*(zeros.scatter(-1, d.support, d.probs) for d in drafts))
    torch.testing.assert_close(*(d.confidence() for d in drafts), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["dspark", "dflash", "eagle3"])
def test_a_shipped_drafter_drafts_the_same_after_export(mini, kind, tmp_path):
    run("export", tmp_path / "out", "--drafter", kind)
    assert_same_drafts(mini, load_drafter(kind, mini), load_drafter(tmp_path / "out", mini))
    with pytest.raises(DSparkError, match="already exists"):
        run("export", tmp_path / "out", "--drafter", kind)


@pytest.mark.parametrize("kind", ["dspark", "dflash", "eagle3"])
def test_so_does_one_with_a_draft_vocabulary(mini, kind, tmp_path):
    config = draft_config(kind, mini, replace(SMALL_BUDGET, layers=1))
    model = blank_model(config, mini, torch.arange(3, 4000, 9))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = (weight + 0.05 * torch.randn(weight.shape, generator=generator)).bfloat16()
    export_model(model.float(), tmp_path / "out")
    assert_same_drafts(mini, as_drafter(model), load_drafter(tmp_path / "out", mini))
    needs_our_key = "draft_token_ids" in (tmp_path / "out" / "config.json").read_text()
    assert needs_our_key == (kind != "dspark")


@pytest.mark.parametrize("name", ["dspark_markov", "dspark_rnn", "dflash", "eagle3"])
def test_the_tensors_and_keys_are_those_that_deepspec_writes(tiny, name, tmp_path):
    export_model(load_model(PARITY / name, tiny), tmp_path / name)
    ours, theirs = (load_file(root / name / "model.safetensors") for root in (tmp_path, PARITY))
    torch.testing.assert_close(ours, {key: t.bfloat16() for key, t in theirs.items()})
    ours, theirs = (
        json.loads((root / name / "config.json").read_text()) for root in (tmp_path, PARITY)
    )
    free = {"dtype", "num_anchors", "target_model_name_or_path"}
    assert all(ours[key] == theirs[key] for key in set(ours) & set(theirs) - free)
    assert {"layer_types", "num_target_layers", "target_layer_ids"} <= set(ours)


def test_what_the_format_cannot_hold_is_refused(mini, tmp_path):
    rnn = blank_model(draft_config("dspark", mini, SMALL_BUDGET, head="rnn"), mini, torch.arange(9))
    with pytest.raises(DSparkError, match="--full-vocabulary"):
        export_model(rnn, tmp_path / "out")
    llama = random_target(ModelConfig("llama", 16, 8, 8, 3, 2, 2, 4, 64), "cpu")
    with pytest.raises(DSparkError, match="Qwen3 targets"):
        export_model(
            blank_model(draft_config("dflash", llama, SMALL_BUDGET), llama), tmp_path / "x"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "kind, format, topics",
    [
        ("dspark", "deepspec", ["learned mask"]),
        ("dflash", "deepspec", ["learned mask", "markov_rank=0"]),
        ("eagle3", "deepspec", []),
        ("dflash", "sglang", ["nearest row"]),
        ("dflash", "speculators", ["learned mask", "name_or_path"]),
    ],
)
def test_an_export_says_what_other_programs_will_not_take(mini, kind, format, topics, tmp_path):
    caveats = export_model(load_drafter(kind, mini).model, tmp_path / "out", format)
    assert all(topic in caveat for topic, caveat in zip(topics, caveats, strict=True))


def test_a_shipped_drafter_drafts_the_same_from_speculators_format(mini, tmp_path):
    shipped = load_drafter("dspark", mini)
    export_model(shipped.model, tmp_path / "out", "speculators")
    assert_same_drafts(mini, shipped, load_drafter(tmp_path / "out", mini))
    with pytest.raises(DSparkError, match="not Eagle3"):
        export_model(load_drafter("eagle3", mini).model, tmp_path / "x", "speculators")


@pytest.mark.parametrize("depth, taps", [(28, 5), (6, 5), (5, 4)])
def test_eagle3_gets_the_five_taps_that_deepspecs_trainer_wants(depth, taps, tmp_path):
    target = random_target(ModelConfig("qwen3", 16, 8, 8, depth, 2, 2, 4, 64), "cpu", "float32")
    model = blank_model(draft_config("eagle3", target, replace(SMALL_BUDGET, layers=1)), target)
    caveats = export_model(model.bfloat16().float(), tmp_path / "out")
    exported = load_drafter(tmp_path / "out", target)
    assert len(exported.feature_layers) == taps and bool(caveats) == (taps != 5)
    assert_same_drafts(target, model.drafter(), exported)


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
@pytest.mark.parametrize("vocabulary", [None, torch.arange(3, 96, 4)])
def test_an_export_for_sglang_has_a_head_and_the_targets_embedding(
    tiny, kind, vocabulary, tmp_path
):
    model = blank_model(draft_config(kind, tiny, SMALL_BUDGET), tiny, vocabulary).bfloat16().float()
    rows, mask = tiny.embedding.bfloat16(), model.backbone.mask_embedding
    mask.data = 0.9 * rows[17].float()
    export_model(model, tmp_path / "out", "sglang")
    raw = json.loads((tmp_path / "out/config.json").read_text())
    assert raw["markov_rank"] and raw["mask_token_id"] == 17 and "draft_token_ids" not in raw
    assert load_file(tmp_path / "out/model.safetensors")["embed_tokens.weight"].equal(rows)
    mask.data = rows[17].float()
    assert_same_drafts(tiny, model.drafter(), load_drafter(tmp_path / "out", tiny))
