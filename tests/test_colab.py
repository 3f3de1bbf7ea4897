"""Training once: Drive, the archive that stands in for it, and other people's drafters."""

import json
import os
import shutil
import sys
import zipfile
from itertools import count
from pathlib import Path

import nbformat
import pytest
from conftest import PARITY
from test_target import variant

from dspark_mini import DSparkError, archive, colab, lab, load_drafter
from dspark_mini.drafters.checkpoint import save_model
from dspark_mini.drafters.loading import drafter_folder, existing_folder, trained_folder
from dspark_mini.model import loading
from dspark_mini.storage import DATA, home
from tools import ROOT, pretend_colab
from tools.pretend_colab import ASKED

TINY, CAUSAL = str(PARITY / "target"), PARITY.with_name("speculators_parity")
SOURCES = {"dspark": "dspark_markov", "dflash": "dflash"}
needs_links = pytest.mark.skipif(os.name == "nt", reason="The pretend Drive is a symbolic link.")


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    """The kinds that were trained. Training only saves a ready-made drafter."""
    done = []

    def prepare(target, kinds, minutes):
        for kind in (kind for kind in kinds if not existing_folder(kind, target)):
            model = load_drafter(PARITY / SOURCES[kind], target).model
            save_model(model, trained_folder(kind, target))
            done.append(kind)

    monkeypatch.setattr(lab, "prepare", prepare)
    monkeypatch.setenv("DSPARK_DRAFTERS", "")  # so that what a lab sets is undone
    monkeypatch.chdir(tmp_path)
    return done


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Open a lab on a fresh Colab machine. What it downloads goes into ``tmp_path``."""
    numbers = count()

    def open_notebook(drive=None, uploads=()):
        (machine := tmp_path / f"machine{next(numbers)}").mkdir()
        monkeypatch.chdir(machine)
        for name, value in {"HOME": machine, "USERPROFILE": machine, "DSPARK_HOME": ""}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(colab, "MOUNT", machine / "drive")
        for name, module in pretend_colab.modules(drive, tmp_path).items():
            monkeypatch.setitem(sys.modules, name, module)
        for path in uploads:
            shutil.copy(path, path.name.replace(".zip", " (1).zip"))
        return lab.Lab(TINY)

    return open_notebook


@needs_links
def test_drive_keeps_a_drafter_for_the_next_notebook(notebook, trained, tmp_path):
    (drive := tmp_path / "my drive").mkdir()
    for _ in range(2):
        notebook(drive).prepare("dspark")
        assert ASKED == ["drive"] and trained == ["dspark"]
    assert list(drive.glob("dspark/drafters/*/dspark/model.safetensors"))


def test_without_drive_one_file_keeps_them_all(notebook, trained, tmp_path):
    notebook().prepare("dflash")
    assert ASKED == ["drive", "download"]
    notebook(uploads=tmp_path.glob("*.zip")).prepare("dflash", "dspark")
    assert ASKED == ["drive", "download"]
    [file] = tmp_path.glob("*.zip")
    notebook(uploads=[file]).prepare("dspark", "dflash")
    assert ASKED == [] and trained == ["dflash", "dspark"]


@needs_links
def test_an_upload_moves_to_drive_once_that_is_accepted(notebook, trained, tmp_path):
    notebook().prepare("dflash")
    (drive := tmp_path / "my drive").mkdir()
    notebook(drive, tmp_path.glob("*.zip")).prepare("dflash", "dspark")
    notebook(drive).prepare("dflash", "dspark")
    assert trained == ["dflash", "dspark"]


@needs_links
def test_a_drive_that_takes_no_files_counts_as_declined(notebook, tmp_path):
    (tmp_path / "file").touch()
    notebook(tmp_path / "file").prepare("dspark")
    assert ASKED == ["drive", "download"]


def test_a_home_of_the_readers_own_is_left_alone(notebook, trained, tmp_path, monkeypatch):
    opened = notebook()
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "mine"))
    opened.prepare("dspark")
    assert ASKED == [] and trained == ["dspark"] and home().name == "mine"


@pytest.fixture
def packed(tiny, tmp_path):
    """The members of an archive of two drafters, which are then removed from the home."""
    lab.Lab(TINY).prepare("dspark", "dflash")
    archive.pack(tiny, tmp_path / "good.zip")
    shutil.rmtree(home())
    with zipfile.ZipFile(tmp_path / "good.zip") as good:
        return {name: good.read(name) for name in good.namelist()}


def upload(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path := Path("dspark-drafters.zip"), "w", method) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def setting(**changes):
    name = "dflash/config.json"
    return lambda members: {name: json.dumps(json.loads(members[name]) | changes)}


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda _: {"../outside.json": "{}"}, "outside.json', which is no part"),
        (lambda _: {"dspark/model.pt": ""}, "model.pt', which is no part"),
        (lambda _: {"plan.json": " " * 70_000}, "larger than 65,536 bytes"),
        (lambda _: {"plan.json": '{"format": 99}'}, "format 99"),
        (lambda _: {"dflash/model.safetensors": "x"}, "truncated or damaged"),
        (lambda _: {"dflash/lookup.safetensors": "x"}, "truncated or damaged"),
        (lambda _: {"dflash/calibration.json": "{}"}, "calibration.json"),
        (lambda _: {"eagle3/history.csv": ""}, "config.json is missing"),
        (setting(intermediate_size=10_000), "larger than the target"),
        (setting(target_layer_ids=3), "not iterable"),
    ],
)
def test_a_bad_archive_is_refused_whole_and_nothing_trains(packed, trained, change, reason):
    upload(packed | change(packed))
    with pytest.raises(DSparkError, match=f"Cannot use dspark-drafters.zip: .*{reason}"):
        lab.Lab(TINY).prepare("dspark")
    assert not home().exists() and len(trained) == 2


def test_so_is_one_that_was_damaged_on_the_way(packed, tiny):
    whole = (path := upload(packed, zipfile.ZIP_STORED)).read_bytes()
    middle = len(whole) // 3
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content, reason in [(whole[:middle], "not a zip file"), (flipped, "CRC")]:
        path.write_bytes(content)
        with pytest.raises(DSparkError, match=f"{reason}.*still being uploaded"):
            archive.unpack(path, tiny)
    for members, method, reason in [({}, 0, "no drafter"), (packed, zipfile.ZIP_LZMA, "unusual")]:
        with pytest.raises(DSparkError, match=reason):
            archive.unpack(upload(members, method), tiny)
    assert not home().exists()


def test_an_archive_serves_only_its_target_and_replaces_nothing(packed, tiny, tmp_path, capsys):
    path = upload(packed)
    colab.pick_up(variant(tmp_path, rms_norm_eps=1e-5))
    assert "is for another target" in capsys.readouterr().err and not home().exists()
    save_model(load_drafter(PARITY / "dspark_rnn", tiny).model, trained_folder("dspark", tiny))
    assert archive.unpack(path, tiny) == ["dflash"]
    assert load_drafter("dspark", tiny).model.config.head == "rnn"


@pytest.mark.parametrize("page", ["intro", "playground"])
def test_the_first_pages_never_train(page):
    cells = nbformat.read(ROOT / f"book/{page}.ipynb", 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert "target = lab.without_training()" in code and "prepare" not in code


def test_a_page_that_never_trains_replaces_only_a_default_target(monkeypatch, capsys):
    monkeypatch.delenv("DSPARK_TARGET", raising=False)
    monkeypatch.setattr(loading, "DEFAULT_TARGETS", {"cpu": TINY, "cuda": TINY})
    monkeypatch.setattr(lab, "DEFAULT_TARGETS", {"cpu": "qwen3-mini"})
    assert lab.Lab(TINY).without_training().name == TINY
    assert "n-gram" in capsys.readouterr().out
    assert (opened := lab.Lab("default")).without_training().name == "qwen3-mini"
    assert "another target" in capsys.readouterr().out and "qwen3-mini" in opened.measured
    lab.Lab().prepare("dspark")
    assert lab.Lab().without_training().name == TINY


@pytest.mark.parametrize(
    "kind, folder",
    [
        ("dspark", CAUSAL / "dspark_causal"),
        ("dflash", CAUSAL / "dflash_causal"),
        ("dspark", PARITY / "dspark_rnn"),
        ("dflash", PARITY / "dflash"),
        ("eagle3", PARITY / "eagle3"),
    ],
)
def test_a_named_drafter_stands_in_for_its_kind_until_it_is_unnamed(tiny, trained, kind, folder):
    lab.Lab(TINY, f" {folder} ").prepare(kind)
    found = [existing_folder(name, tiny) for name in ("dspark", "dflash", "eagle3")]
    assert list(filter(None, found)) == [folder] and not trained
    lab.Lab(TINY)
    assert existing_folder(kind, tiny) is None


def test_a_named_drafter_that_cannot_serve_is_refused_at_once(tmp_path):
    for source, reason in [(DATA / "drafters/qwen3-mini", "another target"), (tmp_path, "is no")]:
        with pytest.raises(DSparkError, match=reason):
            lab.Lab(TINY, str(source))


@pytest.mark.parametrize("folder, used", [(PARITY / "dflash", 1), (CAUSAL / "dflash_causal", 0)])
def test_a_chapter_rebuilds_only_a_dflash_like_the_papers(tiny, folder, used, capsys):
    lab.Lab(TINY, str(folder)).prepare("dflash", rebuild=True)
    assert (drafter_folder("dflash", tiny) == folder) == used
    assert ("has causal blocks" in capsys.readouterr().out) != used


def test_a_claim_stops_a_chapter_only_with_the_shipped_drafters(capsys):
    shipped, other = lab.Lab("qwen3-mini"), lab.Lab(TINY)
    shipped.prepare("dspark"), other.prepare("dspark")
    with pytest.raises(AssertionError, match="It wins."):
        shipped.expect(False, "It wins.")
    other.expect(False, "It wins.")
    assert "not here: It wins." in capsys.readouterr().out
