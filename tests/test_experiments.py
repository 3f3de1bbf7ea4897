"""The experiments, at a toy size on qwen3-mini."""

import numpy as np
import pandas as pd
import pytest
from test_cli import run

from dspark_mini import DSparkError, load_drafter
from dspark_mini.cli.experiment import EXPERIMENTS
from dspark_mini.engine.replay import Replay, expected_rounds
from dspark_mini.evaluation import confidence
from dspark_mini.evaluation.acceptance import full_block_run
from dspark_mini.evaluation.records import recorded
from dspark_mini.experiments import ablations, drafters, serving
from dspark_mini.prompts import shipped_prompts

TOY = ["--per-domain", 1, "--max-new-tokens", 8]


@pytest.mark.parametrize(
    "passes, rounds",
    [
        (np.zeros((6, 2)), 6),
        (np.ones((6, 2)), 2),
        (np.ones((7, 2)), 3),
        (np.array([[0.25], [0.0]]), 1.75),
    ],
)
def test_expected_rounds(passes, rounds):
    assert expected_rounds(passes) == pytest.approx(rounds)


@pytest.mark.parametrize("name", ["dspark", "eagle3"])
def test_a_replay_takes_as_many_rounds_as_decoding_does(mini, name):
    drafter = load_drafter(name, mini)
    prompts = shipped_prompts("test", 16)
    run = full_block_run(mini, drafter, prompts, 48)
    responses = [(prompt, c.token_ids) for prompt, c in zip(prompts, run, strict=True)]
    replayed = sum(row[2] for row in Replay(mini, responses, drafter.feature_layers).score(drafter))
    decoded = sum((np.cumsum([1, *c.round_lengths[:-1]]) < len(c.token_ids)).sum() for c in run)
    assert replayed == pytest.approx(decoded, rel=0.04)
    assert decoded < 0.8 * 47 * len(prompts)


def test_an_rnn_head_can_start_as_the_markov_head(mini):
    model = load_drafter("dspark", mini).model
    replay = Replay.record(
        mini, shipped_prompts("test", 2), model.config.feature_layers, 32, seed=0
    )
    rounds = [
        sum(row[2] for row in replay.score(m.drafter()))
        for m in (model, ablations.reshaped(model, 7, True))
    ]
    assert rounds[1] == pytest.approx(rounds[0], rel=0.01)


@pytest.fixture
def small(monkeypatch):
    corpus = shipped_prompts("train")[:8]
    monkeypatch.setattr(ablations, "shipped_prompts", lambda split=None: corpus)
    monkeypatch.setattr(ablations, "SHARD", 4)
    monkeypatch.setattr(ablations, "RUNS", ablations.RUNS[:2] + ablations.RUNS[-1:])
    monkeypatch.setattr(ablations, "DATA_RUNS", [("dspark", 4), ("eagle3", 8)])
    monkeypatch.setattr(ablations, "SIZES", (3,))
    monkeypatch.setattr(confidence, "MIN_ROUNDS", 1)
    monkeypatch.setattr(serving, "LEVELS", (2,))
    monkeypatch.setattr(serving, "SEEDS", 1)


RANGES = dict.fromkeys(["survival", "conditional", "ece", "acceptance_rate"], (0, 1))
RANGES |= dict.fromkeys(["tokens_per_s", "throughput", "speedup"], (1e-6, 1e9))
RANGES |= dict.fromkeys(["accepted_length", "gained", "sent"], (1, 8))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_writes_its_recorded_tables_with_possible_values(name, small, tmp_path):
    steps = ["--steps", 1] * (EXPERIMENTS[name].module == "ablations")
    run("experiment", name, *TOY, *steps, "--out", tmp_path)
    for table in EXPERIMENTS[name].tables:
        made = pd.read_csv(tmp_path / f"{table}.csv")
        assert len(made) and set(recorded(table)) - set(made) <= {"drafter", "temperature"}
        for column in set(made) & set(RANGES):
            values = made[column].dropna()
            assert len(values) and values.between(*RANGES[column]).all(), f"{table}: {column}"
        if "low" in made:
            assert not (made.low > made.high).any()
    with pytest.raises(DSparkError, match="already exists"):
        run("experiment", name, *TOY, "--out", tmp_path)


def test_a_killed_experiment_carries_on(tmp_path, monkeypatch):
    calls = []

    def dies_once(*args):
        calls.append(args)
        if len(calls) == 5:
            raise RuntimeError("killed")
        return full_block_run(*args)

    monkeypatch.setattr(drafters, "full_block_run", dies_once)
    with pytest.raises(RuntimeError, match="killed"):
        run("experiment", "acceptance", *TOY, "--out", tmp_path)
    assert not list(tmp_path.glob("*.csv"))
    run("experiment", "acceptance", *TOY, "--out", tmp_path)
    assert len(calls) == 12 + 1 and len(pd.read_csv(tmp_path / "table1.csv")) == 12 * 4
