"""A target without shipped drafters: preparing, sharing and finding them."""

import shutil
import time
from dataclasses import replace
from functools import partial
from itertools import count

import huggingface_hub
import pandas as pd
import pytest
import torch
from conftest import PARITY
from test_cli import app
from test_training import QUICK, interrupt
from typer.testing import CliRunner

from dspark_mini import DSparkError, load_drafter, load_target, prepare
from dspark_mini.cli import options
from dspark_mini.drafters.checkpoint import training_record
from dspark_mini.drafters.loading import drafter_folder, trained_folder
from dspark_mini.evaluation import confidence, speed
from dspark_mini.model import loading, synthetic
from dspark_mini.model.config import ModelConfig
from dspark_mini.prepare import Plan
from dspark_mini.prompts import Prompt
from dspark_mini.storage import home
from dspark_mini.training import budget, features, optimizer, responses
from dspark_mini.training.loop import Trainer
from dspark_mini.training.muon import Muon
from dspark_mini.training.recipe import Recipe
from dspark_mini.training.responses import gather_responses
from dspark_mini.training.start import draft_config, new_model

SMALL = ModelConfig("qwen3", 4200, 32, 48, 4, 4, 2, 16, 2048, tie_word_embeddings=True)


@pytest.fixture
def bare(mini, monkeypatch):
    """A target that has no drafters, and sizes to suit it."""
    monkeypatch.setattr(prepare, "named_recipe", lambda name, kind: QUICK)
    monkeypatch.setattr(prepare, "HELD_OUT_TOKENS", 24)
    monkeypatch.setattr(prepare, "LOOKUP_PROMPTS", (2, 2))
    monkeypatch.setattr(prepare, "fit_lookup", partial(prepare.fit_lookup, steps=3))
    monkeypatch.setattr(features, "SHARD", 4)
    monkeypatch.setattr(budget, "SHARD", 4)
    monkeypatch.setattr(budget, "BATCH", 8)
    monkeypatch.setattr(budget, "gather_responses", partial(gather_responses, max_new_tokens=12))
    return synthetic.random_target(SMALL, "cpu", "float32", mini.tokenizer)


class Clock:
    """Time passes only where it is told to, so a machine of any speed takes no time to try."""

    def __init__(self, monkeypatch, step=lambda number: 4):
        self.now, self.patch, steps = 0.0, monkeypatch.setattr, count()
        self.patch(time, "monotonic", lambda: self.now)
        self.charge(responses, "respond", lambda target, prompts, *rest: 3 * len(prompts))
        self.charge(features, "make_examples", lambda target, shard, *rest: len(shard))
        self.charge(optimizer.Optimizer, "step", lambda *rest: step(next(steps)))
        self.charge(features.FeatureCache, "__getitem__", lambda *rest: 0.1)  # the disk
        self.charge(confidence, "full_block_run", lambda *args: len(args[2]))

    def charge(self, owner, name, seconds):
        real = getattr(owner, name)

        def slowed(*args, **options):
            self.now += seconds(*args)
            return real(*args, **options)

        self.patch(owner, name, slowed)


MACHINES = {
    "a stall while it is first timed": lambda number: 25 if number < 3 else 8,
    "a stall halfway": lambda number: 100 if number == 30 else 8,
    "half the speed from halfway on": lambda number: 6 if number < 40 else 12,
}


def test_steps_that_the_loss_scaler_skips_are_not_timed(mini, monkeypatch):
    config, real = draft_config("dflash", mini, QUICK), optimizer.Optimizer.backward
    response = responses.Response(Prompt("Hi", "chat"), list(range(30, 50)))
    examples = [features.make_example(mini, response, config.feature_layers, 0.7)]
    trainer = Trainer(new_model(config, mini, QUICK, examples), examples, QUICK, 20)
    trainer.optimizer.scaler = torch.GradScaler("cpu")
    monkeypatch.setattr(  # the first four overflow
        optimizer.Optimizer,
        "backward",
        lambda self, loss: real(self, loss * (1e36 if len(self.history) < 4 else 1e-3)),
    )
    Clock(monkeypatch, lambda number: 1).charge(Muon, "step", lambda *rest: 7)
    assert budget.trial_pace(trainer) == pytest.approx(1 + 7)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_budget_is_kept_and_used(bare, monkeypatch, machine):
    monkeypatch.setattr(prepare, "MAX_EPOCHS", 100)
    clock, kinds = Clock(monkeypatch, MACHINES[machine]), ["dflash", "eagle3"]
    prepare.prepare(bare, kinds, 20)
    assert 0.9 * 1200 < clock.now < 1.02 * 1200
    plan = prepare.read_plan(trained_folder("dflash", bare).with_name("plan.json"))
    for record in (training_record(drafter_folder(kind, bare)) for kind in kinds):
        assert Plan(record["responses"], record["steps"]) == plan
    assert 1 < plan.steps * QUICK.batch_size / plan.responses < 4


def test_the_schedule_ends_with_the_run_however_its_length_changes(bare, monkeypatch):
    rates, real = [], Recipe.rate_at
    monkeypatch.setattr(Recipe, "rate_at", lambda *args: rates.append(real(*args)) or rates[-1])
    Clock(monkeypatch, lambda number: 4 if number < 20 else 12)
    prepare.prepare(bare, ["dflash"], 12)
    assert rates[-1] < 0.1 * max(rates)


def test_the_features_fit_the_disk(bare, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    Clock(monkeypatch)
    [plan] = prepare.prepare(bare, ["dflash"], 600)[["responses", "steps"]][:1].itertuples()
    assert 4 < plan.responses < 10**6 / (20 * 4 * 32 * 4)
    assert plan.steps == prepare.MAX_EPOCHS * plan.responses // QUICK.batch_size


def test_a_budget_that_is_far_too_small_is_refused(bare, monkeypatch):
    Clock(monkeypatch)
    with pytest.raises(DSparkError, match="0.2 minutes are too few.*smollm2-135m"):
        prepare.prepare(bare, ["dspark"], 0.2)


def test_preparing_is_announced_resumable_and_only_for_what_is_missing(bare, monkeypatch, capsys):
    Clock(monkeypatch)
    monkeypatch.setattr(optimizer, "SAVE_SECONDS", 0)
    steps = interrupt(monkeypatch, optimizer.Optimizer, "step", after=3 + 6)
    interrupt(monkeypatch, prepare, "fit_calibration", after=1)
    for minutes in (7, None):  # it is killed in training, and then in calibration
        with pytest.raises(KeyboardInterrupt):
            prepare.prepare(bare, ["dspark"], minutes)
    assert "about 7 minutes" in capsys.readouterr().err
    with pytest.raises(DSparkError, match="no dspark drafter"):
        load_drafter("dspark", bare)

    table = prepare.prepare(bare, ["dspark"])
    plan = prepare.read_plan(trained_folder("dspark", bare).with_name("plan.json"))
    assert len(steps) == 3 + 1 + plan.steps  # the first timing, the kill, and each step once
    assert list(table.drafter) == ["ngram", "dspark", "dspark-lookup"]
    printed = capsys.readouterr().err
    assert all(
        f"{row.drafter:<14}{row.accepted_length:.2f}" in printed for row in table.itertuples()
    )
    assert all(load_drafter(name, bare).calibration for name in ("dspark", "dspark-lookup"))
    assert not trained_folder("eagle3", bare).exists() and not (home() / "features").exists()
    assert not list(home().glob("runs/*"))

    prepare.prepare(bare, ["dspark", "eagle3"])
    record = training_record(drafter_folder("eagle3", bare))
    assert Plan(record["responses"], record["steps"]) == plan
    for kinds in (["dspark"], ["dflash"]):
        with pytest.raises(DSparkError, match="minutes=60 cannot apply"):
            prepare.prepare(bare, kinds, 60)
    capsys.readouterr()
    assert prepare.prepare(bare, ["eagle3"], 7) is None and capsys.readouterr().err == ""


def test_a_new_budget_replaces_one_that_made_no_drafter(bare, monkeypatch):
    def stop(trainers, steps_left=None):
        raise InterruptedError(trainers[0].optimizer.steps)

    def steps_for(minutes):
        with pytest.raises(InterruptedError) as stopped:
            prepare.prepare(bare, ["dflash"], minutes)
        return stopped.value.args[0]

    Clock(monkeypatch)
    monkeypatch.setattr(prepare, "train_together", stop)
    assert steps_for(5) == steps_for(None) < steps_for(10) / 1.5


def test_the_command_records_its_result(bare, monkeypatch, tmp_path):
    Clock(monkeypatch)
    monkeypatch.setattr(options.Model, "load", lambda self: bare)
    monkeypatch.setattr(speed, "race", partial(shorter, speed.race))
    command = ["prepare", "--drafter", "dflash", "--minutes", "5", "--save"]
    CliRunner().invoke(app, [*command, str(tmp_path / "a.csv")], catch_exceptions=False)
    table = pd.read_csv(tmp_path / "a.csv", index_col="drafter")
    assert table.tokens_per_s.min() > 0 and 4.5 < table.minutes["dflash"] < 5.5
    ratio = table.accepted_length["dflash"] / table.accepted_length["ngram"]
    assert table.gain["dflash"] == pytest.approx(ratio - 1, abs=1e-3)
    again = CliRunner().invoke(app, [*command, str(tmp_path / "b.csv")])
    assert "nothing to save" in str(again.exception)


def test_train_takes_a_batch_size(tmp_path):
    sizes = ["--per-domain", "2", "--max-new-tokens", "6", "--steps", "1", "--batch-size", "3"]
    command = ["train", "--target", "qwen3-mini", "--out", str(tmp_path / "out"), *sizes]
    CliRunner().invoke(app, command, catch_exceptions=False)
    assert training_record(tmp_path / "out")["recipe"]["batch_size"] == 3


def shorter(race, target, decoders, prompts, tokens, **options):
    return race(target, decoders, prompts[:2], 4)


@pytest.mark.parametrize(
    "kinds, minutes", [(["dspark"], 60), (["ngram"], 1), (["dspark"], 0), ([], float("nan"))]
)
def test_bad_requests(mini, kinds, minutes):
    with pytest.raises(DSparkError, match="ngram|minutes"):
        prepare.prepare(mini, kinds, minutes)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose repositories are folders. It copies just the files that are asked for."""

    def download(name, allow_patterns, **options):
        source, copy = tmp_path / "hub" / name, tmp_path / "downloads" / name
        files = [str(p.relative_to(source)) for p in source.rglob("*.*")]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, copy / file)
        return copy

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path / "hub"


@pytest.mark.parametrize("by_id", [False, True])
def test_a_class_shares_drafters_by_folder_or_hub_id(tiny, hub, monkeypatch, by_id):
    shutil.copytree(PARITY / "dspark_markov", hub / "a/class/dspark")
    shutil.copytree(PARITY / "dflash", hub / "a/class/dflash")
    (hub / "a/class/dspark/calibration.json").write_text("{}")
    monkeypatch.setenv("DSPARK_DRAFTERS", "a/class" if by_id else str(hub / "a/class"))
    folder = drafter_folder("dspark", tiny)
    assert (folder / "calibration.json").exists() and folder.with_name("dflash").exists() != by_id
    prepare.prepare(tiny, ["dflash"])
    assert load_drafter("dflash", tiny).block_size and not home().exists()
    monkeypatch.setenv("DSPARK_DRAFTERS", "/misspelt")
    with pytest.raises(DSparkError, match="no DSPARK_DRAFTERS '/misspelt'"):
        load_drafter("dflash", tiny)


def test_qwen3_4b_finds_the_released_drafters(hub):
    shutil.copytree(PARITY / "target", hub / "Qwen/Qwen3-4B")
    released = {"dspark_markov": "dspark_qwen3_4b_block7", "eagle3": "eagle3_qwen3_4b_ttt7"}
    for source, name in (released | {"dflash": "dflash_qwen3_4b_block7"}).items():
        shutil.copytree(PARITY / source, hub / "deepseek-ai" / name)
    target = load_target("qwen3-4b", "cpu", "float32")
    configs = [load_drafter(kind, target).model.config for kind in ("dspark", "dflash", "eagle3")]
    assert [(c.confidence, c.autoregressive) for c in configs] == [(1, 0), (0, 0), (0, 1)]


def test_the_default_target_depends_on_the_device(monkeypatch):
    def refuse(source, *args):
        raise DSparkError(source)

    monkeypatch.delenv("DSPARK_TARGET", raising=False)
    monkeypatch.setattr(loading, "find_folder", refuse)
    monkeypatch.setattr(loading, "choose_device", torch.device)
    for device, expected in [("cuda", "Qwen/Qwen3-0.6B"), ("cpu", "SmolLM2")]:
        with pytest.raises(DSparkError, match=expected):
            load_target(device=device, dtype="float32")


def test_the_rehearsal_runs(monkeypatch):
    monkeypatch.setattr(synthetic, "QWEN3_0_6B", replace(SMALL, vocab_size=9000))
    result = CliRunner().invoke(app, ["rehearse", "--device", "cpu", "--max-new-tokens", "128"])
    stages = [line.split()[0] for line in result.stdout.splitlines()[2:]]
    assert stages == ["generation", "caching", "training", "calibration", "decoding"]
