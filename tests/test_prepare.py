"""A target without shipped drafters: preparing, sharing and finding them. And the GPU's checks."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from conftest import PARITY
from test_cli import app
from test_training import QUICK, interrupt
from typer.testing import CliRunner

from dspark_mini import DSparkError, load_drafter, load_target, prepare
from dspark_mini.drafters.checkpoint import training_record
from dspark_mini.drafters.loading import drafter_folder, trained_folder
from dspark_mini.experiments import checks
from dspark_mini.model import loading, synthetic
from dspark_mini.model.config import ModelConfig
from dspark_mini.prepare import Plan, fit_plan
from dspark_mini.storage import home

SMALL = ModelConfig("qwen3", 4200, 32, 48, 4, 4, 2, 16, 2048, tie_word_embeddings=True)


@pytest.fixture
def bare(mini, monkeypatch):
    """A target that has no drafters, and sizes to suit it."""
    monkeypatch.setattr(prepare, "CALIBRATION_PROMPTS", 3)
    monkeypatch.setattr(prepare, "BATCH", 4)
    monkeypatch.setattr(prepare, "named_recipe", lambda name, kind: QUICK)
    return synthetic.random_target(SMALL, "cpu", "float32", mini.tokenizer)


def test_a_plan_fills_its_budget():
    plan = fit_plan(1000, per_response=0.1, per_step=0.64, available=10**6)
    assert (plan.responses, plan.steps) == pytest.approx((5000, 781), abs=1)
    assert fit_plan(1000, 0.1, 0.64, available=4000) == Plan(4000, 937)  # spare time: more steps
    assert fit_plan(1000, 0.1, 0.64, available=160) == Plan(160, 60)  # but at most six epochs
    with pytest.raises(DSparkError, match="only 5 training responses.*smollm2-135m"):
        fit_plan(1.01, 0.1, 0.64, 10**6)


def test_a_measured_plan_fits_the_disk(bare, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    plan = prepare.measure_plan(bare, ["dspark"], seconds=1e6)
    assert 16 <= plan.responses < 10**7 / (200 * 4 * 32 * 4)


def test_preparing_is_announced_resumable_and_only_for_what_is_missing(bare, monkeypatch, capsys):
    plans = [Plan(16, 3)]
    monkeypatch.setattr(prepare, "measure_plan", lambda *args: plans.pop())
    trainings = interrupt(monkeypatch, prepare, "train_drafter", after=9)
    interrupt(monkeypatch, prepare, "fit_calibration", after=0)
    with pytest.raises(KeyboardInterrupt):
        prepare.prepare(bare, ["dspark"], 5)
    assert "about 5 minutes" in capsys.readouterr().err
    with pytest.raises(DSparkError, match="no dspark drafter"):
        load_drafter("dspark", bare)

    prepare.prepare(bare, ["dspark"])
    assert load_drafter("dspark", bare).calibration and len(trainings) == 1
    assert not trained_folder("eagle3", bare).exists() and not (home() / "features").exists()
    prepare.prepare(bare, ["dspark", "eagle3"])
    records = [training_record(drafter_folder(kind, bare)) for kind in ("dspark", "eagle3")]
    assert len(trainings) == 2 and [(r["responses"], r["steps"]) for r in records] == [(16, 3)] * 2
    for kinds in (["dspark"], ["dflash"]):
        with pytest.raises(DSparkError, match="minutes=60 cannot apply"):
            prepare.prepare(bare, kinds, 60)
    capsys.readouterr()
    prepare.prepare(bare, ["eagle3"], 5)
    assert capsys.readouterr().err == ""


def test_a_new_budget_replaces_one_that_made_no_drafter(bare, monkeypatch):
    def stop(target, config, prompts, recipe, folder, steps, **options):
        raise InterruptedError(f"{steps} steps")

    monkeypatch.setattr(prepare, "measure_plan", lambda target, kinds, seconds: Plan(16, seconds))
    monkeypatch.setattr(prepare, "train_drafter", stop)
    for minutes, steps in [(5, 300), (None, 300), (60, 3600)]:
        with pytest.raises(InterruptedError, match=f"^{steps} steps"):
            prepare.prepare(bare, ["dspark"], minutes)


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


def test_the_checks_and_the_rehearsal_run(monkeypatch):
    monkeypatch.setattr(synthetic, "QWEN3_0_6B", replace(SMALL, vocab_size=9000))
    monkeypatch.setattr(checks, "correctness", lambda *args: [("a", True, ""), ("b", False, "")])
    result = CliRunner().invoke(app, ["check-cuda", "--device", "cpu"])
    assert "dspark, graphs" in result.stdout and str(result.exception) == "These checks failed: b."
    result = CliRunner().invoke(app, ["rehearse", "--device", "cpu", "--max-new-tokens", "128"])
    stages = [line.split()[0] for line in result.stdout.splitlines()[2:]]
    assert stages == ["generation", "caching", "training", "calibration", "decoding"]


ON_A_PRETEND_GPU = """
from tools import pretend_gpu
pretend_gpu.start()

import torch
from dspark_mini.experiments import checks
from dspark_mini.model.graphs import Graphs

Graphs._record = lambda self, work, layout: work
checks.AUDIT_SAMPLES, checks.TRAINING_STEPS = 100, 4
verdicts = list(checks.correctness(torch.device("cuda"), torch.float16))
assert len(verdicts) == 22 and all(passed for _, passed, _ in verdicts), verdicts
assert not pretend_gpu.FAULTS, pretend_gpu.FAULTS

there = torch.ones(2, device="cuda")
there.numpy(), there + torch.ones(2), torch.ones(3)[there.long()], there.cpu().numpy()
assert len(pretend_gpu.FAULTS) == 3, pretend_gpu.FAULTS
"""


def test_the_checks_pass_on_a_pretend_gpu():
    subprocess.run(
        [sys.executable, "-c", ON_A_PRETEND_GPU], cwd=Path(__file__).parents[1], check=True
    )
