"""``dspark check-cuda``: its checks on a pretend GPU, and its report."""

import getpass
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from test_cli import app
from typer.testing import CliRunner

from dspark_mini.experiments import correctness
from dspark_mini.experiments.bug_report import anonymous
from dspark_mini.model import synthetic

ON_A_PRETEND_GPU = """
from tools import pretend_gpu
pretend_gpu.start()

from dataclasses import replace

import torch
from dspark_mini.drafters.lookup import Matches
from dspark_mini.engine import profile
from dspark_mini.experiments import correctness
from dspark_mini.model.graphs import Graphs
from dspark_mini.training import muon
from dspark_mini.training.recipe import named_recipe

Graphs._record = lambda self, work, layout: work
correctness.AUDIT_SAMPLES, correctness.TRAINING_STEPS, correctness.TOKENS = 100, 4, 16
correctness.named_recipe = lambda *names: replace(named_recipe(*names), anchors=6)
profile.SWEEPS, profile.BATCH_SIZES, profile.MOST_SCATTER = 1, (1, 2), float("inf")
profile.processor_share = lambda device: 1
checks = correctness.Checks(torch.device("cuda"), torch.float16)
checks.prompts = checks.prompts[::2]
graphs = {name: check for name, check in checks.named(True).items() if "greedy" in name}
for name, check in [*checks.named().items(), *graphs.items()]:
    passed, found = check()
    assert passed, f"{name}: {found}"
assert not pretend_gpu.FAULTS, pretend_gpu.FAULTS

push, orthogonalise = Matches.push, muon.orthogonalise
Matches.push = lambda self, token: (token.tolist(), push(self, token))
muon.orthogonalise = lambda matrix, dtype: orthogonalise(matrix.to(dtype).float(), dtype)
profile.processor_share = lambda device: 0.1
for name in ("reads, dspark-lookup", "update, Muon", "profile, dspark"):
    assert not checks.named()[name]()[0], f"{name} missed a planted mistake"

there = torch.ones(2, device="cuda")
there.numpy(), there + torch.ones(2), torch.ones(3)[there.long()], there.cpu().numpy()
assert len(pretend_gpu.FAULTS) == 3, pretend_gpu.FAULTS
"""


def test_the_checks_pass_on_a_pretend_gpu_until_mistakes_are_planted():
    subprocess.run(
        [sys.executable, "-c", ON_A_PRETEND_GPU], cwd=Path(__file__).parents[1], check=True
    )


def test_the_report_outlives_a_check_that_raises(tiny, tmp_path, monkeypatch):
    def named(self, graphs):
        crash = (Path.home() / "secret plans" / "weights").read_bytes
        return {"a": lambda: (True, "fine")} if graphs else {"b": crash, "c": lambda: (False, "no")}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(synthetic, "QWEN3_0_6B", tiny.config)
    monkeypatch.setattr(correctness.Checks, "named", named)
    result = CliRunner().invoke(app, ["check-cuda", "--device", "cpu"])
    assert str(result.exception) == "These checks failed: b; c."
    [file] = tmp_path.glob("check-cuda-*.txt")
    text = file.read_text(encoding="utf-8")
    for part in ["torch 2.", "FAILED  b: FileNotFoundError", "passed  a, graphs", "transformers "]:
        assert part in text
    assert "graphs: plain" in text and "weights" in text and "secret" not in text
    again = CliRunner().invoke(app, ["check-cuda", "--device", "cpu", "--report", str(file)])
    assert "already exists" in str(again.exception) and file.read_text(encoding="utf-8") == text


@pytest.mark.parametrize(
    "text, expected",
    [
        ("no '/home/ada/my work/x.so' here", "no '.../x.so' here"),
        (r"in C:\Users\Ada Byron\x.py", "in .../x.py"),
        (r"open('C:\\Users\\other\\x')", "open('.../x')"),
        ("/home/ada is full", ".../NAME is full"),
        ("torchinductor_Ada on lab-7, an adapter", "torchinductor_NAME on NAME, an adapter"),
        ("1/2 of https://example.org/a/b", "1/2 of https://example.org/a/b"),
    ],
)
def test_a_report_names_no_user_machine_or_folder(text, expected, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7")
    assert anonymous(text) == expected
