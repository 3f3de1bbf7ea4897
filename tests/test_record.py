"""``make results`` and its public prompts, with made-up commands and a server of our own."""

import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest
from test_cli import run

from dspark_mini import DSparkError
from dspark_mini.evaluation.records import fingerprint, recorded
from dspark_mini.prompts import read_prompts
from dspark_mini.storage import DATA
from tools import public_prompts, record

MINI = DATA / "drafters/qwen3-mini/dspark"


def test_a_saved_table_names_the_weights_that_it_is_of(tmp_path):
    options = ["--per-domain", 1, "--max-new-tokens", 4, "--save", tmp_path / "t.csv"]
    run("eval", "--drafter", "dspark-lookup", "--drafter", "ngram", *options)
    assert set(pd.read_csv(tmp_path / "t.csv").weights) == {f"dspark={fingerprint(MINI)}"}


@pytest.mark.parametrize("file", ["model.safetensors", "calibration.json", "lookup.safetensors"])
def test_the_fingerprint_changes_with_each_file_but_not_with_line_ends(file, tmp_path):
    copy = shutil.copytree(MINI, tmp_path / "copy")
    (copy / "config.json").write_bytes((MINI / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    assert fingerprint(copy) == fingerprint(MINI)
    (copy / file).write_bytes((MINI / file).read_bytes() + b" ")
    assert fingerprint(copy) != fingerprint(MINI)


@pytest.mark.parametrize("name", [table for run in record.RUNS for table in run.tables])
def test_each_table_is_of_the_shipped_weights(name):
    table, again = recorded(name), f"Run `make results TABLES={name}`."
    if "weights" not in table:
        pytest.xfail(f"It does not say which weights it is of. {again}")
    shipped = {f"{kind}={mark}" for kind, mark in record.shipped_weights().items()}
    if set(table.target) == {"smollm2-135m"}:  # a run on another target makes its own drafters
        assert set(" ".join(table.weights).split()) <= shipped | {"none"}, again


def test_every_recorded_table_has_a_run():
    made = [table for run in record.RUNS for table in run.tables] + ["chapter_times"]
    assert sorted(made) == sorted(path.stem for path in DATA.glob("results/*.csv"))


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    """Records two tables. Each holds the number of the call that wrote it."""
    calls, speeds = [], []

    def dspark(command, folder, home):
        calls.append(command.split()[0])
        (folder / command.split()[-1]).write_text(str(len(calls)))

    runs = [record.saving("first", "a", timed=False), record.saving("second", "b")]
    monkeypatch.setattr(record, "RUNS", runs)
    monkeypatch.setattr(record, "dspark", dspark)
    monkeypatch.setattr(record, "machine_speed", lambda: speeds.pop(0))
    return partial(record.record, work=tmp_path / "work", out=tmp_path), calls, speeds


def test_a_run_that_drifts_is_repeated_and_never_published(recorder, tmp_path):
    remake, calls, speeds = recorder
    (tmp_path / "second.csv").write_text("old")
    speeds += [100, 70] * record.ATTEMPTS
    with pytest.raises(DSparkError, match="unsteady for second"):
        remake()
    assert (tmp_path / "second.csv").read_text() == "old"

    speeds += [100, 130, 100, 105]
    remake()  # it carries on
    assert calls == ["a", *"b" * (record.ATTEMPTS + 2)]
    assert (tmp_path / "second.csv").read_text() == str(len(calls))

    remake(["first"])  # that was the end, so this is a new record
    assert calls[-1] == "a"
    with pytest.raises(DSparkError, match="no table third"):
        remake(["third"])


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves the three benchmarks, in their own layouts, and wants the second row of each."""
    rows = {
        "math": [{"question": "1 + 1?"}, {"question": "2 + 2?"}],
        "code": [{"prompt": "Sort."}, {"prompt": "Search."}],
        "chat": [{"turns": ["Hi.", "Bye."]}, {"turns": ["Hello.", "Again."]}],
    }
    for domain, (_, address) in public_prompts.SOURCES.items():
        (path := tmp_path / "site" / address).parent.mkdir(parents=True)
        lines = "\n".join(map(json.dumps, rows[domain])) + "\n"
        path.write_text(json.dumps(rows[domain]) if path.suffix == ".json" else lines)
    wanted = {"math": "2 + 2?" + public_prompts.BOXED, "code": "Search.", "chat": "Hello."}
    hashes = {domain: public_prompts.hashed(text) for domain, text in wanted.items()}
    (tmp_path / "hashes.json").write_text(json.dumps(hashes))
    monkeypatch.setattr(public_prompts, "HASHES", tmp_path / "hashes.json")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", wanted
        server.shutdown()


def test_the_public_prompts_are_those_that_were_measured_on_or_an_error(host, tmp_path):
    address, wanted = host
    public_prompts.fetch(tmp_path / "out", host=address)
    for domain, text in wanted.items():
        [prompt] = read_prompts(tmp_path / f"out/{domain}.jsonl")
        assert (prompt.text, prompt.domain) == (text, domain)
    public_prompts.fetch(tmp_path / "out", host=f"{address}/gone")  # it has them already
    with pytest.raises(DSparkError, match="404.*FROM=folder"):
        public_prompts.fetch(tmp_path / "other", host=f"{address}/gone")
    (tmp_path / "site" / public_prompts.SOURCES["math"][1]).write_text('{"question": "3 + 3?"}')
    with pytest.raises(DSparkError, match="lacks 1 of the 1 math"):
        public_prompts.fetch(tmp_path / "other", host=address)
