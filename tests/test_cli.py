import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
from conftest import PARITY
from typer.testing import CliRunner

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.cli import app, main
from dspark_mini.drafters.loading import drafter_folder
from dspark_mini.engine.batch import RunningBatch
from dspark_mini.errors import printable
from dspark_mini.prompts import Prompt, shipped_prompts
from dspark_mini.storage import DATA, home

MINI = ["--target", "qwen3-mini", "--dtype", "float32", "--device", "cpu"]
FURTHER = ["--start-from", "dspark", "--out", "unused", *MINI]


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
    assert all(part in result.stderr for part in ("accepted length", "tokens/s", "dspark-lookup"))
    command += ["--scheduler", "fixed"]  # the default may find that drafting does not pay here
    assert "\x1b[32m" in run(*command, color=True, env={"NO_COLOR": None}).stdout
    plain = json.loads(run(*command, "--drafter", "none", "--json").stdout)
    assert plain["token_ids"] == expected.token_ids


def test_generate_can_ask_for_graphs(monkeypatch):
    batches, use_graphs = [], RunningBatch.use_graphs
    monkeypatch.setattr(RunningBatch, "use_graphs", lambda b: batches.append(use_graphs(b)))
    command = ["generate", "Hi", "--max-new-tokens", 12, "--temperature", 0, "--scheduler", "fixed"]
    without = run(*command).stdout
    assert not batches
    assert run(*command, "--graphs").stdout == without and batches


def test_generate_takes_a_system_prompt_or_raw_text(mini):
    talk = [{"role": "system", "content": "Write Python."}, {"role": "user", "content": "Once"}]
    run_all = Engine(mini).generate(["Once", talk, mini.encode_raw("Once")], 12, temperature=0)
    command = ["generate", "Once", "--max-new-tokens", 12, "--temperature", 0, "--drafter", "none"]
    texts = [run(*command, *more).stdout for more in ([], ["--system", "Write Python."], ["--raw"])]
    assert texts == [c.text + "\n" for c in run_all] and len(set(texts)) == 3


def test_generate_picks_a_new_seed_and_reports_it():
    command = ["generate", "Hi", "--max-new-tokens", 20, "--temperature", 9, "--drafter", "none"]
    first, second = (json.loads(run(*command, "--json").stdout) for _ in range(2))
    again = json.loads(run(*command, "--json", "--seed", first["seed"]).stdout)
    assert again["token_ids"] == first["token_ids"] != second["token_ids"]


def test_train_then_the_command_that_it_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "qwen3-mini", "my target")
    candidates = [Prompt(f"What is {i} + {i}?", "") for i in range(200)]
    seen, held = ([p.text for p in candidates if (p.split == "train") == x] for x in (True, False))
    Path("my prompts.txt").write_text("\n".join(seen[:6] + held[:4]))
    common = ["--prompts", "my prompts.txt", "--max-new-tokens", "24", "--dtype", "float32"]
    shape = ["--steps", "2", "--layers", "1", "--head", "rnn", "--target", "my target"]
    result = CliRunner().invoke(app, ["train", *common, *shape, "--out", "./dspark"])
    assert all(stage in result.stderr for stage in ("responses", "features", "training"))

    printed = shlex.split(result.stdout.partition("Try it with: dspark")[2])
    shipped = ["--drafter", str(DATA / "drafters/qwen3-mini/dspark")]
    result = CliRunner().invoke(app, [*printed, *common[2:], *shipped, "--json", "--save", "t.csv"])
    rows = json.loads(result.stdout)
    assert [(row["domain"], row["prompts"]) for row in rows] == [("my prompts", 4), ("mean", 4)] * 2
    assert "trained on 6 of these prompts" in result.stderr
    assert rows[0]["accepted_length"] < rows[2]["low"] <= rows[2]["accepted_length"]
    assert set(pd.read_csv("t.csv").target) == {"my target"}

    Path("again.txt").write_text(seen[0])
    run(
        "train",
        "--start-from",
        "dspark",
        "--layers",
        1,
        "--per-domain",
        1,
        "--steps",
        1,
        *common[2:4],
        "--out",
        "more",
    )
    Path("shipped.txt").write_text(
        next(p.text for p in shipped_prompts("train", 1) if "\n" not in p.text), "utf-8"
    )
    for file in ("again.txt", "shipped.txt"):
        with pytest.raises(DSparkError, match="more was trained on all"):
            run("eval", "--drafter", "more", "--prompts", file)


def test_two_files_of_one_name_are_two_domains(tmp_path):
    files = []
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.txt").write_text(f"Why {name}?\nHow {name}?")
        files += ["--prompts", tmp_path / name / "test.txt"]
    result = run("eval", *files, "--per-domain", 1, "--max-new-tokens", 4, "--json")
    assert [row["domain"] for row in json.loads(result.stdout)] == ["a/test", "b/test", "mean"]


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


def test_load_compares_drafters_tables_and_baselines_on_the_same_text(mini):
    run("profile")
    [table] = map(str, home().glob("costs/*.json"))
    policies = [x for p in ("plain", "best", table, "transformers") for x in ("--policy", p)]
    sizes = ["--concurrency", 2, "--requests", 3, "--max-new-tokens", 8, "--drafter", "dspark"]
    rows = pd.DataFrame(
        json.loads(run("load", *policies, *sizes, "--drafter", "ngram", "--json").stdout)
    )
    assert list(rows.drafter) == ["dspark"] * 4 + ["ngram", "dspark"]
    assert list(rows.policy[[0, 3, 4, 5]]) == ["plain", table, "default", "transformers"]
    ours, speeds = rows[:5], rows.throughput
    assert list(ours.against_plain) == pytest.approx(list(speeds[:5] / speeds[0]))
    assert list(ours.against_transformers) == pytest.approx(list(speeds[:5] / speeds[5]))
    assert list(ours.against_fixed[:4]) == pytest.approx(list(speeds[:4] / speeds[:3].max()))
    assert (ours.requests_per_round == 2).all() and (ours.low < ours.high).all()


@pytest.mark.parametrize(
    "work, cases",
    [
        ("ragged", ["even", "ragged"] * 2),
        ("long-prompt", ["apart", "together"] * 2),
        ("first-token", ["first token"]),
    ],
)
def test_bench_times_each_overhead(work, cases, monkeypatch):
    monkeypatch.setattr("dspark_mini.cli.bench.LONG_PROMPT", 200)
    parse = "import sys, typer; from dspark_mini.cli import app; name, *rest = sys.argv[1:]; "
    parse += "print(typer.main.get_command(app).commands[name].make_context(name, rest).params)"
    monkeypatch.setattr("dspark_mini.evaluation.overheads.LAUNCH", parse)  # with no model to load
    sizes = ["--requests", 3, "--repeats", 1, "--max-new-tokens", 3]
    drafter = ["--drafter", "ngram"] * (work != "ragged")
    rows = json.loads(run("bench", "--work", work, *drafter, *sizes, "--json").stdout)
    assert [row["case"] for row in rows] == cases
    if work != "first-token":
        assert rows[1]["ratio"] == pytest.approx(rows[1]["ms"] / rows[0]["ms"])


def test_bench_reports_every_contestant_and_splits_a_round():
    command = ["bench", "--per-domain", 1, "--max-new-tokens", 6, "--requests", 2, "--repeats", 1]
    table = pd.DataFrame(json.loads(run(*command, "--thin", 2, "--json").stdout))
    assert list(table.runs) == [2, 3, 3, 3, 3, 1, 1, 1]
    assert table.against_transformers[:2].max() == table.speedup_low[2] == 1
    theirs = {1: ["transformers", "transformers, prompt lookup"], 2: ["transformers, batched"]}
    assert table.groupby("requests").decoder.agg(list).to_dict() == {
        1: [*theirs[1], "plain", "dspark, whole block", "dspark, scheduled"],
        2: [*theirs[2], "plain", "dspark, scheduled"],
    }
    parts = table.dropna(subset="round_ms").set_index("decoder")
    assert list(parts.index) == ["plain", "dspark, whole block", "dspark, scheduled"]
    assert parts.draft_ms["plain"] == 0 < (parts.draft_ms + parts.head_ms)["dspark, whole block"]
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
        (["train", "--drafter", "dflash", "--head", "rnn"], "--head does not apply"),
        (["train", *FURTHER, "--layers", "4", "--head", "rnn"], "--layers and --head cannot"),
        (["train", *FURTHER, "--drafter", "eagle3"], "--drafter cannot"),
        (["train", *FURTHER, "--block-size", "3"], "--block-size cannot"),
        (["prepare", "--minutes", "60", *MINI], "minutes=60 cannot apply"),
        (["generate", "Hi", "--raw", "--system", "Be brief."], "--system needs"),
        (["generate", "Hi", "--drafter", "none", "--scheduler", "async"], "--scheduler needs"),
        (["bench", "--requests", "0", "--repeats", "2"], "--repeats"),
        (["bench", "--work", "ragged", "--thin", "2"], "do not apply to ragged"),
        (["bench", "--work", "long-prompt", "--requests", "1"], "--requests of 2"),
        (["load", "--policy", "fastest"], "A policy is.*not 'fastest'"),
        (["load", "--policy", "absent.json"], "absent.json is missing"),
        (["experiment", "speed", "--steps", "2"], "--steps does not apply"),
        (["eval", "--save", PARITY], "is a folder"),
        (["eval", "--prompts", "a\x1b[2J\nb.txt"], r"a\\x1b\[2J b.txt"),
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
