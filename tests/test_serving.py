"""Schedulers inside the real engine, load tests and the simulator."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from conftest import PARITY
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.engine import defaults
from dspark_mini.engine.batch import RunningBatch
from dspark_mini.engine.replay import Replay
from dspark_mini.evaluation import breakdown
from dspark_mini.evaluation.exactness import audit, detectable_bias, goodness_of_fit
from dspark_mini.evaluation.load import LoadTest, burst_arrivals, load_test, poisson_arrivals
from dspark_mini.evaluation.same_text import ScriptedBatch, write_scripts
from dspark_mini.evaluation.simulate import simulate
from dspark_mini.prompts import shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.asynchronous import AsyncScheduler
from dspark_mini.scheduling.costs import Curve
from dspark_mini.scheduling.early_exit import EarlyExit
from dspark_mini.scheduling.online import OnlineScheduler
from dspark_mini.scheduling.prefix import PrefixScheduler
from dspark_mini.scheduling.static import FixedLength, StaticThreshold
from dspark_mini.verify import Draft

LINE = Curve([1 / (200 + tokens) for tokens in range(1, 2100)])


@pytest.fixture(scope="module")
def dspark(mini):
    return load_drafter("dspark", mini)


def test_the_scheduler_cuts_before_the_target_reads(tiny, monkeypatch):
    class Confident:
        block_size, feature_layers = 3, ()
        new_cache = observe = lambda *args: None

        def draft(self, cache, sequences, sampler):
            draft = Draft.certain([[1, 2, 3]])
            logits = torch.tensor([[0.9, 0.5, 0.1]]).logit()
            return Draft(draft.tokens, draft.probs, draft.support, draft.lengths, logits)

    reads, read = [], tiny.read
    monkeypatch.setattr(tiny, "read", lambda new, *args: reads.append(new[0]) or read(new, *args))
    Engine(tiny, Confident(), PrefixScheduler(Curve([100, 90, 70, 50]))).generate([[5]], 6, seed=0)
    assert {len(tokens) for tokens in reads[1:]} == {2}


@pytest.mark.parametrize("scheduler", [None, "prefix", "async", "online"])
@pytest.mark.parametrize("name", ["dspark", "dflash"])
def test_greedy_output_does_not_depend_on_the_scheduler(mini, name, scheduler, monkeypatch):
    # On this machine's own table or clock, a scheduler might rightly never speculate.
    monkeypatch.setattr(defaults, "cost_table", lambda *args, **options: LINE)
    monkeypatch.setattr(defaults, "OnlineScheduler", OnAScriptedClock)
    prompts = shipped_prompts("test", 2)
    scheduled = Engine(mini, load_drafter(name, mini), scheduler, 3).generate(prompts, 40, 0)
    plain = Engine(mini).generate(prompts, 40, 0)
    assert [c.token_ids for c in scheduled] == [c.token_ids for c in plain]
    fates = Counter(fate for completion in scheduled for fate in completion.fates)
    assert fates["accepted"] > 20 and fates["corrected"] > 20
    assert min(n for completion in scheduled for n in completion.verified_lengths) < 7


class OnAScriptedClock(OnlineScheduler):
    """On the real clock it learns that no guess pays in so large a batch, and verifies none."""

    def timed(self, requests, slots, guesses, seconds):
        super().timed(requests, slots, guesses, 1.3 * (200 + requests) + 0.8 * guesses)


class Peeking:
    """The second confidence gives the first guess away: it verifies one guess but not its rival."""

    def choose(self, request_ids, confidence):
        _, group = np.unique(confidence[:, 1].round(3), return_inverse=True)
        return (group == np.bincount(group).argmax()) * confidence.shape[1]


@pytest.mark.parametrize(
    "name", ["length 1", "threshold", "prefix", "async", "early exit", "online", "peeking"]
)
def test_the_statistical_audit(mini, dspark, repetitive, name):
    typical = np.array(dspark.calibration.typical)
    scheduler = {
        "length 1": FixedLength(1),
        "threshold": StaticThreshold(0.3),
        "prefix": PrefixScheduler(LINE),
        "async": AsyncScheduler(LINE, dspark.calibration.rates),
        "early exit": EarlyExit(PrefixScheduler(LINE), LINE, typical),
        "online": OnAScriptedClock(LINE, typical),
        "peeking": Peeking(),
    }[name]
    result = audit(Engine(mini, dspark, scheduler, max_batch=200), repetitive, samples=4000)
    assert result.passed == (name != "peeking")
    assert result.guesses_verified > 0.2 and result.detectable < 0.06


def test_the_audit_catches_the_bias_that_it_claims_to():
    rng, bias = np.random.default_rng(0), detectable_bias(cells=4, samples=2000)
    skewed, fair = 0.25 + np.array([1, 1, -1, -1]) * bias / 2, dict.fromkeys(range(4), 0.25)
    caught = [goodness_of_fit(rng.choice(4, 2000, p=skewed), fair) < 0.001 for _ in range(200)]
    assert 0.83 < np.mean(caught) < 0.97


def test_a_scheduler_forgets_earlier_runs(mini, dspark):
    engine = Engine(mini, dspark, AsyncScheduler(LINE, [0.0] * 7))
    assert engine.generate(["Hi"], 30, seed=0) == engine.generate(["Hi"], 30, seed=0)


@pytest.mark.parametrize("answer", [[], [1, 1], [8], [-1], [0.5], None])
def test_a_scheduler_that_answers_nonsense_is_named(mini, dspark, answer):
    class Broken:
        def choose(self, request_ids, confidence):
            return answer

    with pytest.raises(DSparkError, match="scheduler must give 1 whole numbers from 0 to 7"):
        Engine(mini, dspark, Broken()).generate(["Hi"], 8, seed=0)


def test_load_aware_schedulers_need_confidence(mini):
    with pytest.raises(DSparkError, match="confidence"):
        Engine(mini, load_drafter("ngram", mini), "prefix")


def test_a_thousand_mixed_requests_share_one_small_cache(tiny, tiny_dspark, monkeypatch):
    prompts, caches, new_cache = [[i % 96] * (1 + i % 23) for i in range(1000)], [], tiny.new_cache
    engine = Engine(tiny, tiny_dspark, AsyncScheduler(LINE, [0.5] * 5), max_batch=32)
    monkeypatch.setattr(tiny, "new_cache", lambda *size: caches.append(size) or new_cache(*size))
    completions = engine.generate(prompts, 20, stop_token_ids=range(0, 96, 12), seed=0)
    assert [c.prompt_ids for c in completions] == prompts
    assert all(c.finish_reason for c in completions)
    assert len({len(c.token_ids) for c in completions}) > 10
    assert caches == [(23 + 20 + 5,), (23 + 20 + 5, 32)]  # one row is made first, to weigh it


def test_the_engine_is_usable_after_an_interrupt(mini, dspark, monkeypatch):
    engine = Engine(mini, dspark)
    expected, calls, logits = engine.generate(["Hi", "Why?"], 30, seed=0), count(), mini.logits

    def interrupted(hidden):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return logits(hidden)

    monkeypatch.setattr(mini, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["Hi", "Why?"], 30, seed=0)
    assert engine.generate(["Hi", "Why?"], 30, seed=0) == expected


def test_arrivals():
    assert burst_arrivals(5, 2, 3.0) == [0, 0, 3, 3, 6]
    gaps = np.diff(poisson_arrivals(5000, per_second=4))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.05)


def test_a_load_test_accounts_for_every_token(mini, dspark):
    prompts, engines = shipped_prompts("test", 3), {"": Engine(mini, dspark, "fixed", max_batch=2)}
    [result] = load_test(engines, prompts, burst_arrivals(9, 3, 1000), 12).values()
    users = result.requests
    assert len(users) == 9 and users.tokens.sum() == result.steps.tokens.sum()
    assert ((users.arrived < users["first"]) & (users["first"] <= users["last"])).all()
    assert result.steps.requests.max() == 2 and result.steps.end.max() > 2000


@given(st.integers(1, 6), st.lists(st.integers(0, 3), min_size=1, max_size=9), st.integers(2, 20))
def test_a_closed_load_test_keeps_the_batch_full_and_scores_whole_responses(rows, accepted, tokens):
    replay, flat = (np.full((len(accepted), 3), 0.5), np.array(accepted)), Curve([10] * 24)
    result = simulate(*replay, FixedLength(), flat, rows, 7, response_tokens=tokens)
    assert set(result.steps.query("~prefill").requests) == {rows}
    assert list(result.requests.tokens) == [tokens] * 7
    per_user = 7 * tokens / (result.requests["last"] - result.requests["first"]).sum()
    assert result.summary()["throughput"] == pytest.approx(rows * per_user)


@pytest.fixture(scope="module")
def scripts(mini):
    return write_scripts(mini, shipped_prompts("test", 10), 48)


@pytest.mark.parametrize("name, slots", [("dspark-lookup", 3), ("dflash", 7), ("eagle3", 7)])
def test_the_same_text_takes_the_rounds_that_it_should(mini, scripts, name, slots):
    """Every drafter writes the script, in as many rounds as a replay of that text expects."""
    drafter, mine = load_drafter(name, mini), deepcopy(scripts)
    batch = ScriptedBatch(Engine(mini, drafter, FixedLength(slots)), mine, Sampler(seed=0))
    LoadTest(batch, list(enumerate(mine)), [0] * len(mine)).result()
    assert [script.token_ids for script in mine] == [script.written for script in scripts]
    pairs = [(p, s.written) for p, s in zip(shipped_prompts("test", 10), scripts, strict=True)]
    scores = Replay(mini, pairs, drafter.feature_layers).score(drafter.shortened(slots))
    expected = sum(rounds for _, _, rounds in scores)
    assert sum(len(script.rounds) for script in mine) == pytest.approx(expected, rel=0.04)


def test_the_simulator_on_a_case_worked_by_hand():
    """Every round accepts 2 guesses and takes 0.1 s, so a user gains 30 tokens a second."""
    replay, flat = (np.full((5, 3), 0.5), np.full(5, 2)), Curve([10] * 16)
    for scheduler, per_user in [(None, 10), (FixedLength(1), 20), (FixedLength(), 30)]:
        summary = simulate(*replay, scheduler, flat, 4, requests=8, response_tokens=600).summary()
        assert summary["tokens_per_s_per_user"] == pytest.approx(per_user, rel=0.01)
        assert summary["throughput"] == pytest.approx(4 * per_user, rel=0.01)


def test_the_parts_of_a_round_are_those_of_the_engines_log(tiny, monkeypatch):
    step = RunningBatch.step

    def on_a_scripted_clock(batch):
        times = {"draft_seconds": 0.004, "schedule_seconds": 0.001, "verify_seconds": 0.010}
        return replace(step(batch), seconds=0.017, **times)

    monkeypatch.setattr(RunningBatch, "step", on_a_scripted_clock)
    monkeypatch.setattr(
        breakdown, "drafting_seconds", lambda *args: {"observe": 5e-4, "head": 3e-3}
    )
    engine = Engine(tiny, load_drafter(PARITY / "dflash", tiny), "fixed")
    [row] = breakdown.round_breakdown({"": engine}, [[1, 2], [3]], 12).to_dict("records")
    expected = {"draft": 1.5, "head": 3, "schedule": 1, "verify": 9.5, "overhead": 2, "round": 17}
    assert {part: row[f"{part}_ms"] for part in expected} == pytest.approx(expected)
