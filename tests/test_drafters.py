import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import PARITY
from safetensors.torch import load_file, save_file

from dspark_mini import DSparkError, load_drafter, load_target
from dspark_mini.drafters.checkpoint import load_model, save_model, training_stages
from dspark_mini.drafters.loading import as_drafter, drafter_folder
from dspark_mini.drafters.ngram import lookup
from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.storage import DATA
from dspark_mini.training.anchors import label_slots
from dspark_mini.training.forward import draft_logits, packed_hidden


@pytest.mark.parametrize(
    "sequence, expected",
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 2, 7, 7, 7, 9, 2, 8, 8, 1, 2], [7, 7, 7]),  # the longer match beats the later one
        ([2, 7, 7, 7, 2, 8, 8, 8, 2], [8, 8, 8]),
        ([1, 2, 1], [2, 1, 2]),
    ],
)
def test_lookup(sequence, expected):
    assert lookup(sequence, 3) == expected


def drafted(drafter, target, tokens, sampler):
    cache = drafter.new_cache(64, 1)
    drafter.observe(cache, target.read(tokens[:-1], None, drafter.feature_layers))
    return drafter.draft(cache, {0: tokens}, sampler)


@pytest.mark.parametrize("name", ["dspark", "dflash", "dspark_rnn", "dspark_gated"])
def test_training_and_decoding_give_the_same_distributions(name, tiny, mini):
    target = tiny if "_" in name else mini
    drafter = load_drafter(PARITY / name if "_" in name else name, target).calibrated(None)
    context, sampler, size = list(range(20, 31)), Sampler(1, seed=0), drafter.block_size
    draft = drafted(drafter, target, context, sampler)

    tokens = torch.tensor([context + draft.tokens[0].tolist()])
    features = target.read(tokens[0].tolist(), None, drafter.feature_layers).features[None]
    slots = label_slots(tokens, tokens >= 0, torch.tensor([[10]]), torch.tensor([[True]]), size)
    assert slots.positions.flatten().tolist() == list(range(10, 10 + size))
    hidden = packed_hidden(drafter.model, features, slots)
    logits, confidence = draft_logits(drafter.model, hidden, slots)
    torch.testing.assert_close(sampler.probs(logits[0]), draft.probs, atol=1e-4, rtol=1e-3)
    if confidence is not None:
        torch.testing.assert_close(confidence[0], draft.confidence_logits, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["dspark", "eagle3"])
def test_a_drafter_sees_nothing_beyond_its_window(mini, name):
    model, tokens = load_drafter(name, mini).model, list(range(20, 60))
    model.config = replace(model.config, window=16)

    def probs_if_changed(position):
        drafter, output = (
            as_drafter(model),
            mini.read(tokens[:-1], None, model.config.feature_layers),
        )
        output.features[position] *= -1
        drafter.observe(cache := drafter.new_cache(64, 1), output)
        return drafter.draft(cache, {0: tokens}, Sampler(1, seed=0)).probs

    assert torch.equal(probs_if_changed(3), probs_if_changed(20))
    assert not torch.equal(probs_if_changed(3), probs_if_changed(35))


def test_a_drafter_saved_without_a_window_sees_everything(mini, tmp_path):
    folder = shutil.copytree(drafter_folder("dspark", mini), tmp_path / "drafter")
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("context_window") >= 256
    (folder / "config.json").write_text(json.dumps(config))
    assert load_drafter(folder, mini).new_cache(8, 1).window is None


def test_float16_survives_huge_features(mini):
    half = load_target("qwen3-mini", "cpu", "float16")
    tokens, logits = mini.encode("Hi"), []
    for target in (mini, half):
        drafter = load_drafter("dspark", target)
        drafter.model.backbone.fc.weight.data *= 100  # the norm undoes this, unless it overflows
        drafter = type(drafter)(drafter.model)
        output, cache = (
            target.read(tokens[:-1], None, drafter.feature_layers),
            drafter.new_cache(64, 1),
        )
        output.features[0, ::7] = 1e4
        drafter.observe(cache, TargetOutput(output.hidden, output.features, output.layout))
        logits.append(drafter.propose(cache, {0: tokens})[1].float())
    torch.testing.assert_close(*logits, atol=0.2, rtol=0.05)


@pytest.mark.parametrize(
    "name", ["dflash", "dspark_markov", "dspark_rnn", "dspark_gated", "eagle3"]
)
def test_a_saved_drafter_loads_back(name, tiny, tmp_path):
    model = load_model(PARITY / name, tiny)
    save_model(model, tmp_path / "copy")
    again = load_model(tmp_path / "copy", tiny)
    assert again.config == model.config
    expected = {key: value.bfloat16().float() for key, value in model.state_dict().items()}
    torch.testing.assert_close(dict(again.state_dict()), expected, atol=0, rtol=0)
    assert "embed_tokens.weight" not in load_file(tmp_path / "copy" / "model.safetensors")
    with pytest.raises(DSparkError, match="already exists"):
        save_model(model, tmp_path / "copy")


def test_a_drafter_for_another_target_is_refused_even_at_the_same_shape(tiny, mini, tmp_path):
    shutil.copytree(PARITY / "target", tmp_path / "twin")
    weights = load_file(PARITY / "target" / "model.safetensors")
    save_file({name: -w for name, w in weights.items()}, tmp_path / "twin" / "model.safetensors")
    save_model(load_model(PARITY / "dflash", tiny), tmp_path / "ours")
    for folder in (tmp_path / "ours", PARITY / "dflash"):
        for target in (load_target(tmp_path / "twin"), mini):
            with pytest.raises(DSparkError, match="another target"):
                load_drafter(folder, target)


@pytest.mark.parametrize(
    "file, damage, message",
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: data.replace(b'"block_size"', b'"x"'), "block_size"),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "upgrade"),
        ("config.json", lambda data: data.replace(b"DSparkModel", b"Other"), "Qwen3Other"),
    ],
)
def test_damaged_checkpoints(mini, tmp_path, file, damage, message):
    folder = shutil.copytree(drafter_folder("dspark", mini), tmp_path / "drafter")
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(DSparkError, match=message):
        load_drafter(folder, mini)


def test_missing_drafters(tiny):
    with pytest.raises(DSparkError, match="dspark prepare"):
        load_drafter("dspark", tiny)
    with pytest.raises(DSparkError, match="no drafter 'dspork'"):
        load_drafter("dspork", tiny)


UNEQUAL = pytest.mark.xfail(strict=True, reason="Eagle3's first stage had a third of the data.")


@pytest.mark.parametrize(
    "target, rival",
    [
        ("qwen3-mini", "dflash"),
        ("qwen3-mini", "eagle3"),
        ("smollm2-135m", "dflash"),
        pytest.param("smollm2-135m", "eagle3", marks=UNEQUAL),
    ],
)
def test_shipped_rivals_had_equal_data_steps_and_losses_in_every_stage(target, rival):
    def budget(kind):
        stages = training_stages(DATA / "drafters" / target / kind)
        return [(s["steps"], s["responses"], s["recipe"] | {"layers": None}) for s in stages]

    assert budget("dspark") and budget("dspark") == budget(rival)


def test_a_full_disk_leaves_no_drafter_behind(tiny, tmp_path, monkeypatch):
    model, write = load_model(PARITY / "dflash", tiny), Path.write_bytes

    def fills_up(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fills_up)
    with pytest.raises(OSError, match="No space"):
        save_model(model, tmp_path / "drafter")
    assert not list(tmp_path.iterdir())
