"""Cost tables: fitted through noise, and kept only if they can be trusted."""

import json
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.decode import begin
from dspark_mini.engine import profile
from dspark_mini.engine.batch import Step
from dspark_mini.engine.profile import cost_table, replace_table, table_path
from dspark_mini.engine.stopwatch import Stopwatch
from dspark_mini.model import kernels
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.fitting import fit_table

POINTS = [(r, k) for r in (1, 2, 4, 8, 16) for k in (0, 1, 3, 7)]


@pytest.fixture(scope="module")
def dspark(mini):
    return load_drafter("dspark", mini)


def line(requests, slots, guesses):
    """The seconds of drafting, and of a whole round."""
    drafting = (slots > 0) * (2 + 0.2 * slots + 0.05 * requests * slots) / 1000
    return drafting, drafting + (12 + 0.2 * requests + 0.4 * (requests + guesses)) / 1000


@pytest.fixture
def machine(monkeypatch):
    """Rounds take the time of :func:`line`, times what its ``noise`` gives, plus its ``extra``."""
    machine = SimpleNamespace(now=0, noise=lambda: 1, extra=lambda lengths, sampler: 0)

    def one_round(self, lengths, sampler):
        drafting, whole = np.multiply(
            line(len(lengths), max(lengths), sum(lengths)), machine.noise()
        )
        whole += machine.extra(lengths, sampler)
        machine.now += whole
        return Step([], seconds=whole, draft_seconds=drafting)

    monkeypatch.setattr(Stopwatch, "round", one_round)
    monkeypatch.setattr(Stopwatch, "prefill", lambda self: 1e-4)
    monkeypatch.setattr(profile, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(profile, "BATCH_SIZES", (1, 2, 4, 8, 16, 32, 64))
    monkeypatch.setattr(profile, "SWEEPS", 4)
    monkeypatch.setattr(profile, "MOST_SCATTER", 0.1)
    return machine


def worst_error(table):
    cases = [
        (r, k, n) for r in (1, 3, 8, 64, 100) for k in (0, 1, 4, 7) for n in (r * k // 3, r * k)
    ]
    return max(abs(table.seconds(*case) / line(*case)[1] - 1) for case in cases)


def test_a_slow_start_and_a_few_hiccups_leave_no_trace(mini, dspark, machine):
    rng, calls = np.random.default_rng(0), count()
    machine.noise = lambda: 2000 if next(calls) == 0 else rng.choice([1, 1, 1, 1, 3])
    table = cost_table(mini, dspark)
    assert table.requests[-1] == 64 and worst_error(table) < 0.01
    assert table_path(mini, dspark).exists()


def test_a_slow_machine_is_timed_briefly_and_extrapolated(mini, dspark, machine):
    machine.noise = lambda: 5
    table = cost_table(mini, dspark)
    assert 1 < table.requests[-1] < 16 and machine.now < 1.2 * profile.SECONDS
    assert table.seconds(64, 2, 99) == pytest.approx(5 * line(64, 2, 99)[1])


@pytest.mark.parametrize("sign", ["of the processor", "disagree"])
def test_a_disturbed_table_serves_but_is_never_kept(
    mini, dspark, machine, monkeypatch, sign, capsys
):
    rng = np.random.default_rng(0)
    if sign == "disagree":
        machine.noise = lambda: 1 + rng.exponential()
    else:
        monkeypatch.setattr(profile, "processor_share", lambda device: 0.75)
    table, path = cost_table(mini, dspark), table_path(mini, dspark)
    assert cost_table(mini, dspark) is table and worst_error(table) < 0.6 and not path.exists()
    assert capsys.readouterr().err.count(sign) == 1

    kept = replace_table(mini, dspark, even_if_busy=True)
    with pytest.raises(DSparkError, match=f"nothing was saved.*{sign}"):
        cost_table(mini, dspark, remeasure=True)
    assert cost_table(mini, dspark) == kept


def test_a_dear_filter_is_charged_only_to_runs_that_use_it(mini, dspark, machine):
    machine.extra = lambda lengths, sampler: (
        bool(sampler.top_p) * (len(lengths) + sum(lengths)) / 500
    )
    engine = Engine(mini, dspark)

    def extra(**options):
        scheduler = engine.new_batch([begin(mini, "Hi", 4)], Sampler(**options)).scheduler
        assert scheduler.scheduler.costs == scheduler.costs
        return scheduler.costs.seconds(8, 3, 12) - line(8, 3, 12)[1]

    assert extra(top_p=0.8) == pytest.approx(20 / 500)
    for options in ({}, {"top_p": 0.8, "top_k": 9}, {"top_p": 0.8, "temperature": 0}):
        assert extra(**options) == pytest.approx(0, abs=1e-6)


def test_only_padded_attention_makes_a_ragged_pass_dearer(mini, dspark, machine):
    machine.extra = lambda lengths, _: (len(lengths) * max(lengths) - sum(lengths)) / 5000
    assert worst_error(cost_table(mini, dspark)) < 1e-6
    with kernels.disabled():
        padded = cost_table(mini, dspark).seconds(8, 7, 20)
    assert padded == pytest.approx(line(8, 7, 20)[1] + (56 - 20) / 5000)


@given(st.lists(st.floats(1e-3, 1), min_size=35, max_size=35))
def test_whatever_was_timed_more_work_is_never_faster(times):
    draft = dict(zip([point for point in POINTS if point[1]], times[20:], strict=True))
    table = fit_table(draft, dict(zip(POINTS, times[:20], strict=True)), 7, 1e-3)
    for grid in (table.draft, table.verify):
        assert min(np.diff(grid, axis=0).min(), np.diff(grid, axis=1).min()) > -1e-12


@given(st.sampled_from(POINTS), st.floats(1, 50))
def test_one_wild_point_hardly_bends_the_line(point, factor):
    times = {(r, k): line(r, k, r * k) for r, k in POINTS}
    rest = {p: (whole - part) * (factor if p == point else 1) for p, (part, whole) in times.items()}
    table = fit_table({p: t[0] for p, t in times.items() if p[1]}, rest, 7, 1e-3)
    assert table.seconds(*point, np.prod(point)) < 1.3 * times[point][1]


def test_a_table_is_measured_once_for_each_setting(mini, dspark, monkeypatch):
    table, path = cost_table(mini, dspark), table_path(mini, dspark)
    assert cost_table(mini, dspark) == table != cost_table(mini, dspark, remeasure=True)
    assert table_path(mini, load_drafter("dflash", mini)) != path
    with kernels.disabled():
        assert table_path(mini, dspark) != path and cost_table(mini, dspark).ragged
    assert table.ragged is None
    monkeypatch.setattr(profile, "describe_hardware", lambda device: "another machine")
    assert table_path(mini, dspark) != path


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda saved: saved["table"]["verify"][0].pop(), "gaps"),
        (lambda saved: saved["table"]["draft"].pop(), "gaps"),
        (lambda saved: saved["table"].update(ragged=[0, 1]), "zero"),
        (lambda saved: saved["table"].update(filters={"top_p": -1}), "negative"),
        (lambda saved: saved["table"].update(prefill=float("nan")), "NaN"),
        (lambda saved: saved["table"].update(ragged=["1", "2"]), "must be numbers"),
        (lambda saved: saved["table"].update(requests=[1, "4"]), "rise from 1"),
        (lambda saved: saved["table"].update(requests=[2, 4]), "rise from 1"),
        (lambda saved: saved["measured_on"].update(hardware="a GPU"), "measured on.*a GPU"),
        (lambda saved: saved.update(format=3), "newer release"),
    ],
)
def test_a_bad_table_is_never_used(mini, dspark, damage, message):
    cost_table(mini, dspark)
    saved = json.loads(table_path(mini, dspark).read_text())
    damage(saved)
    table_path(mini, dspark).write_text(json.dumps(saved))
    with pytest.raises(DSparkError, match=f"{message}.*dspark profile"):
        Engine(mini, dspark)
