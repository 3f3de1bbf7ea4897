"""Kills, full disks and read-only places: the job finishes or names the cause, and tidies up."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from test_training import QUICK

from dspark_mini import DSparkError, Engine, load_drafter, storage
from dspark_mini.engine import profile
from dspark_mini.prompts import shipped_prompts
from dspark_mini.storage import atomic, home, require_unused, workspace, write_json
from dspark_mini.training import features, responses
from dspark_mini.training.pipeline import train_drafter
from dspark_mini.training.start import draft_config

HOLDS_FILES = """
import sys, pathlib
from dspark_mini.storage import atomic, workspace

with workspace("first") as folder, atomic(pathlib.Path(sys.argv[1])) as scratch:
    for place in (folder, scratch):
        place.mkdir()
        (place / "large").write_text("work")
    print(folder, flush=True)
    input()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def train(target, folder):
    config, prompts = draft_config("dspark", target, QUICK), shipped_prompts("train", 2)
    return [step["loss"] for step in train_drafter(target, config, prompts, QUICK, folder, 2, 8)]


def test_what_a_killed_process_leaves_is_reused_or_removed(tmp_path, temporary):
    (out := tmp_path / "out").mkdir()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDS_FILES, out], **options) as child:
        left = Path(child.stdout.readline().strip())
        with workspace("second"):
            assert (left / "large").exists()  # a live run is left alone
        child.kill()
    copy = shutil.copytree(left, tmp_path / "copy")
    with workspace("first") as folder:
        assert (folder / "large").read_text() == "work"
    assert not files(temporary)
    shutil.copytree(copy, left)
    with workspace("second"):
        assert not files(temporary)

    assert len(files(out)) == 1
    require_unused(out)
    with atomic(out) as scratch:
        write_json(scratch / "config.json", {})
    assert [path.name for path in out.iterdir()] == ["config.json"]


@pytest.fixture
def unwritable_home(tmp_path, monkeypatch):
    """Its parent is a file, which stops even an administrator."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "file" / "home"))


def test_an_engine_times_the_machine_once_without_a_home(
    tiny, tiny_dspark, unwritable_home, capsys
):
    first, second = (Engine(tiny, tiny_dspark, "prefix") for _ in range(2))
    assert first.scheduler.costs == second.scheduler.costs
    assert capsys.readouterr().err.count("Carrying on") == 1
    with pytest.raises(DSparkError, match="Cannot write to .*costs"):
        profile.cost_table(tiny, tiny_dspark, remeasure=True)


def test_training_needs_no_home(mini, tmp_path, temporary, request):
    usual = train(mini, tmp_path / "usual")
    request.getfixturevalue("unwritable_home")
    assert train(mini, tmp_path / "homeless") == usual and not files(temporary)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_disk_that_fills_up_gets_its_space_back(
    mini, tmp_path, temporary, monkeypatch, everywhere
):
    write = Path.write_bytes

    def one_shard_fits(path, data):
        limited = path.parent == home() / "features" or (everywhere and temporary in path.parents)
        if limited and files(path.parent):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(features, "SHARD", 2)
    monkeypatch.setattr(Path, "write_bytes", one_shard_fits)
    if everywhere:
        with pytest.raises(DSparkError, match="home.features.*No space.*temporary.*No space"):
            train(mini, tmp_path / "out")
    else:
        assert train(mini, tmp_path / "out")
    assert not files(home() / "features") and not files(temporary)


def test_an_unwritable_result_is_refused_before_any_work(mini, unwritable_home, monkeypatch):
    monkeypatch.setattr(responses, "respond", None)
    with pytest.raises(DSparkError, match="Cannot write to .*out: (Not a dir|The .*(path|dir))"):
        train(mini, home() / "out")


def test_an_empty_folder_is_filled_and_not_replaced(mini, tmp_path, monkeypatch):
    (tmp_path / "mount" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mount")
    train(mini, Path())
    assert sorted(os.listdir()) == ["config.json", "history.csv", "lost+found", "model.safetensors"]
    assert load_drafter(".", mini).block_size == 7


def test_a_suspended_run_does_not_hold_up_another_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CLAIM_SECONDS", 0.01)
    paths = [tmp_path / "held", tmp_path / "free"]
    with ThreadPoolExecutor() as pool, closing(storage.claimed(paths)) as suspended:
        assert next(suspended) == paths[0]
        assert sorted(pool.submit(list, storage.claimed(paths)).result(10)) == sorted(paths)
