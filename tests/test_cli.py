import json
import shutil
import subprocess
import sys

import huggingface_hub
import pandas as pd
import pytest
from conftest import PARITY
from typer.testing import CliRunner

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.cli import app, main
from dspark_mini.cli.output import printable
from dspark_mini.drafters.loading import drafter_folder

MINI = ["--target", "qwen3-mini", "--dtype", "float32", "--device", "cpu"]


def run(*arguments, **options):
    result = CliRunner().invoke(
        app, [*map(str, arguments), *MINI], catch_exceptions=False, **options
    )
    assert result.exit_code == 0, result.output
    return result


def test_generate_streams_what_the_library_returns(mini):
    [expected] = Engine(mini, load_drafter("dspark", mini)).generate(["Hi"], 40, temperature=0)
    command = ["generate", "Hi", "--max-new-tokens", 40, "--temperature", 0]
    result = run(*command)
    assert result.stdout == expected.text + "\n"
    assert "accepted length" in result.stderr and "tokens/s" in result.stderr
    command += ["--scheduler", "fixed"]  # the default may find that drafting does not pay here
    assert "\x1b[32m" in run(*command, color=True, env={"NO_COLOR": None}).stdout
    plain = json.loads(run(*command, "--drafter", "none", "--json").stdout)
    assert plain["token_ids"] == expected.token_ids


def test_train_then_eval_on_the_users_prompts(tmp_path):
    prompts, out, table = tmp_path / "mine.txt", tmp_path / "drafter", tmp_path / "table.csv"
    prompts.write_text("".join(f"What is {i} + {i}?\n" for i in range(8)))
    common = ["--prompts", prompts, "--max-new-tokens", 24]
    result = run("train", *common, "--steps", 2, "--layers", 1, "--head", "rnn", "--out", out)
    assert all(stage in result.stderr for stage in ("responses", "features", "training"))

    result = run(
        "eval", *common, "--drafter", out, "--drafter", "dspark", "--json", "--save", table
    )
    rows = json.loads(result.stdout)
    assert [row["domain"] for row in rows] == ["mine", "mean"] * 2
    assert rows[0]["accepted_length"] < rows[2]["low"] <= rows[2]["accepted_length"]
    assert set(pd.read_csv(table).target) == {"qwen3-mini"}


def test_calibrate_stores_a_calibration_and_keeps_it(mini, tmp_path):
    ignore = shutil.ignore_patterns("calibration.json")
    folder = shutil.copytree(drafter_folder("dspark", mini), tmp_path / "drafter", ignore=ignore)
    command = [
        "calibrate",
        "--drafter",
        folder,
        "--per-domain",
        3,
        "--max-new-tokens",
        64,
        "--json",
    ]
    rows = json.loads(run(*command).stdout)
    stored = load_drafter(folder, mini).calibration.temperatures
    assert [row["sts_temperature"] for row in rows[:-1]] == pytest.approx(stored)
    with pytest.raises(DSparkError, match="--replace"):
        run(*command)


def test_profile_and_load():
    assert [row["requests"] for row in json.loads(run("profile", "--json").stdout)] == [1, 4]
    for arrivals in ([], ["--rate", 50, "--simulate"], ["--rate", 50, "--burst", 3]):
        sizes = ["--concurrency", 2, "--requests", 4, "--max-new-tokens", 8]
        rows = json.loads(run("load", *sizes, *arrivals, "--json").stdout)
        verified = {row["policy"]: row["verified_per_request"] for row in rows}
        assert [verified[policy] for policy in ("plain", "1", "fixed")] == [1, 2, 8]
        assert all((row.get("simulated", 0) > 0) == ("--simulate" in arrivals) for row in rows)


def test_bench_reports_every_contestant_and_splits_a_round():
    command = ["bench", "--per-domain", 1, "--max-new-tokens", 6, "--requests", 2, "--repeats", 1]
    table = pd.DataFrame(json.loads(run(*command, "--json").stdout))
    theirs = {1: ["transformers", "transformers, prompt lookup"], 2: ["transformers, batched"]}
    assert table.groupby("requests").decoder.agg(list).to_dict() == {
        1: [*theirs[1], "plain", "dspark, whole block", "dspark, scheduled"],
        2: [*theirs[2], "plain", "dspark, scheduled"],
    }
    parts = table.filter(like="_ms").dropna()
    total = parts.drop(columns=["round_ms", "weights_ms"]).sum(axis=1)
    assert len(parts) == 3 and list(total) == pytest.approx(list(parts.round_ms))
    assert "weights_ms" in run(*command).stdout


def test_eval_prints_the_papers_figure_for_its_benchmarks(tmp_path):
    files = []
    for name in ("gsm8k", "arena-hard-v2", "mine"):
        (tmp_path / f"{name}.jsonl").write_text('{"turns": ["What is 2 + 2?"]}')
        files += ["--prompts", tmp_path / f"{name}.jsonl"]
    result = run("eval", *files, "--drafter", "eagle3", "--max-new-tokens", 8, "--json")
    rows = json.loads(result.stdout)
    assert [row["paper"] for row in rows] == [5.14, 2.55, None, None]
    assert rows[0]["paper_target"] == "Qwen3-4B" and "--temperature 1" in result.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["generate", "", *MINI], "empty"),
        (["generate", "word " * 5000, *MINI], "too long"),
        (["generate", "\udcff", *MINI], "not valid Unicode"),
        (["generate", "Hi", "--top-p", "2", *MINI], "top_p"),
        (["generate", "Hi", "--drafter", PARITY / "dflash", *MINI], "another target"),
        (["generate", "Hi", "--target", "smollm2-135m"], "could not be downloaded.*qwen3-mini"),
        (["generate", "Hi", "--target", "typo"], "no target 'typo'"),
        (["generate", "Hi", "--dtype", "int8"], "dtype"),
        (["generate", "Hi", "--device", "cuda:99"], "no such GPU"),
        (["eval", "--prompts", "absent.jsonl", *MINI], "no prompt file"),
        (["train", "--out", PARITY / "dflash", *MINI], "already exists"),
        (["train", "--drafter", "ngram", *MINI], "can be trained"),
        (["train", "--block-size", "0", *MINI], "block_size"),
    ],
)
def test_bad_input_gives_one_line(monkeypatch, arguments, message):
    def unreachable(*args, **options):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    monkeypatch.setattr(sys, "argv", ["dspark", *map(str, arguments)])
    with pytest.raises(SystemExit, match=f"Error: .*{message}") as stopped:
        main()
    assert "\n" not in stopped.value.code


def test_model_text_cannot_command_the_terminal():
    assert printable("a\x1b[2J\r\n\té") == "a\\x1b[2J\\r\n\té"


def test_help_does_not_import_torch():
    code = "import sys, dspark_mini.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
