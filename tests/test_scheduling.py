"""The schedulers against brute force, and their exact output distributions."""

from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dspark_mini import DSparkError
from dspark_mini.evaluation.enumeration import WORLDS, exact_bias, output_distribution
from dspark_mini.scheduling import early_exit
from dspark_mini.scheduling.asynchronous import AsyncScheduler
from dspark_mini.scheduling.costs import CostTable, Curve
from dspark_mini.scheduling.early_exit import EarlyExit, best_slots
from dspark_mini.scheduling.lossy import LossyDeeperFirst, LossyGlobalSearch, LossyNewcomers
from dspark_mini.scheduling.online import OnlineScheduler
from dspark_mini.scheduling.prefix import PrefixScheduler, rank
from dspark_mini.scheduling.protocol import fresh
from dspark_mini.scheduling.static import FixedLength, StaticThreshold
from dspark_mini.scheduling.tiles import TileScheduler

shapes = st.tuples(st.integers(1, 3), st.integers(1, 3))
confidences = arrays(float, shapes, elements=st.sampled_from([0, 0.1, 0.35, 0.6, 0.9, 1]))
any_curve = st.lists(st.floats(0.1, 10), min_size=12, max_size=12).map(Curve)
increments = st.lists(st.floats(0.01, 1), min_size=12, max_size=12)
falling_curve = increments.map(lambda steps: Curve(1 / (1 + np.cumsum(steps))))

CLIFFS = Curve([1, 0.5, 0.45, 0.4, 0.25, 0.24, 0.2, 0.19, 0.18] + [0.1] * 15)
SMOOTH = Curve([1 / (1 + 0.45 * tokens) for tokens in range(1, 25)])
TABLE = CostTable([1, 4], [0, 2], [[1], [4]], [[10, 12], [12, 20]], [12, 16], 0.1)
LONG_TABLE = CostTable([1, 4], [0, 7], [[3], [14]], [[10, 17], [12, 40]], [17, 26], 0.1)


def theta(lengths, confidence, curve):
    kept = sum(a[:n].sum() for a, n in zip(confidence.cumprod(1), lengths, strict=True))
    return (len(lengths) + kept) * curve.sps[len(lengths) + sum(lengths) - 1]


def best_by_budget(confidence, curve):
    """Brute force: the best throughput for each total number of guesses."""
    best = np.zeros(confidence.size + 1)
    for lengths in product(range(confidence.shape[1] + 1), repeat=len(confidence)):
        best[sum(lengths)] = max(best[sum(lengths)], theta(lengths, confidence, curve))
    return best


@given(confidences, falling_curve)
def test_algorithm_1_is_optimal_when_throughput_has_one_peak(confidence, curve):
    best = best_by_budget(confidence, curve)
    assume((np.diff(best[: best.argmax() + 1]) > 1e-9).all())
    lengths = PrefixScheduler(curve).choose(range(len(confidence)), confidence)
    assert theta(lengths, confidence, curve) == pytest.approx(best.max())


@given(confidences, any_curve)
def test_the_asynchronous_budget_is_optimal_on_any_curve(confidence, curve):
    scheduler, ids = AsyncScheduler(curve, [1] * 3), range(len(confidence))
    lengths = [scheduler.choose(ids, confidence) for _ in range(3)][-1]
    assert theta(lengths, confidence, curve) == pytest.approx(
        best_by_budget(confidence, curve).max()
    )


@given(confidences, any_curve, st.data())
def test_no_later_confidence_decides_whether_a_guess_is_verified(confidence, curve, data):
    row, slot = (data.draw(st.integers(0, size - 1)) for size in confidence.shape)
    changed, ids = confidence.copy(), range(len(confidence))
    changed[row, slot + 1 :] = data.draw(st.sampled_from([0, 0.5, 1]))
    for scheduler in (
        PrefixScheduler(curve),
        TileScheduler(curve, 3),
        AsyncScheduler(curve, [0.7] * 3),
    ):
        verified = [fresh(scheduler).choose(ids, c)[row] > slot for c in (confidence, changed)]
        assert verified[0] == verified[1]


@given(confidences, falling_curve, st.integers(1, 5))
def test_the_last_tile_is_filled_and_no_other_is_begun(confidence, curve, tile):
    ids = range(len(confidence))
    before, after = (
        s.choose(ids, confidence) for s in (PrefixScheduler(curve), TileScheduler(curve, tile))
    )
    assert min(np.subtract(after, before)) >= 0 and sum(after) - sum(before) < tile
    assert (len(ids) + sum(after)) % tile == 0 or sum(after) == confidence.size


def test_ties_go_to_the_earlier_slot_and_then_the_lower_id():
    assert rank([7, 3], np.ones((2, 2)))[1].tolist() == [1, 0, 1, 0]


def test_the_budget_lags_by_two_rounds_and_forgets_those_who_left():
    scheduler, sure, hopeless = AsyncScheduler(SMOOTH, [0.0, 0.0]), [1.0, 1.0], [0.0, 0.0]
    assert scheduler.choose([0, 1], np.array([sure, sure])) == [0, 0]
    assert scheduler.choose([0, 1], np.array([hopeless, hopeless])) == [0, 0]
    assert scheduler.choose([1, 2], np.array([hopeless, sure])) == [0, 2]
    assert scheduler.fresh().choose([1], np.array([sure])) == [0]


TYPICAL = np.array([[0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]])
LOSSLESS = {
    "whole block": lambda costs: FixedLength(),
    "length 1": lambda costs: FixedLength(1),
    "threshold": lambda costs: StaticThreshold(0.5),
    "prefix": PrefixScheduler,
    "tiles": lambda costs: TileScheduler(costs, 2),
    "async": lambda costs: AsyncScheduler(costs, [0.9] * 7),
    "async, lag 1": lambda costs: AsyncScheduler(costs, [0.6] * 7, lag=1),
    "early exit": lambda costs: EarlyExit(PrefixScheduler(costs), costs, TYPICAL),
    "online": lambda costs: OnlineScheduler(costs, TYPICAL),
}


@pytest.mark.parametrize("name", LOSSLESS)
@pytest.mark.parametrize("costs", [CLIFFS, SMOOTH, LONG_TABLE], ids=["cliffs", "smooth", "table"])
def test_every_shipped_scheduler_is_exact(name, costs, monkeypatch):
    for constant, value in {"MEMORY": 2, "PLAN_EVERY": 1, "PROBE_EVERY": 3}.items():
        monkeypatch.setattr(early_exit, constant, value)  # so that it adapts within a few rounds
    assert max(exact_bias(LOSSLESS[name](costs), world) for world in WORLDS.values()) < 1e-12


@pytest.mark.parametrize(
    "scheduler",
    [LossyGlobalSearch(CLIFFS), LossyDeeperFirst(1), LossyNewcomers(CLIFFS, [0.9] * 7)],
    ids=lambda scheduler: type(scheduler).__name__,
)
def test_every_exhibit_is_caught(scheduler):
    assert max(exact_bias(scheduler, world) for world in WORLDS.values()) > 0.1
    assert exact_bias(scheduler, WORLDS["joins and departures"]) > 1e-3


class Gate:
    """Verifies ``sure`` guesses, and the rest if the ``watched`` slots are confident on average."""

    def __init__(self, sure, watched, threshold=0.6):
        self.sure, self.watched, self.threshold = sure, watched, threshold

    def choose(self, request_ids, confidence):
        opens = confidence[:, self.watched].mean(1) > self.threshold
        return np.where(opens, confidence.shape[1], self.sure)


@pytest.mark.parametrize(("guess", "slot"), list(product(range(7), repeat=2)))
def test_a_peek_at_any_later_slot_is_caught(guess, slot):
    for threshold in (0.05, 0.95):
        bias = exact_bias(Gate(guess, [slot], threshold), WORLDS["seven slots"])
        assert bias > 1e-3 if slot > guess else bias < 1e-12


@pytest.mark.parametrize("world", ["seven slots", "seven mild slots"])
def test_the_mean_confidence_of_the_rest_leaks(world):
    assert exact_bias(Gate(3, slice(3, None), 0.6 + 1e-9), WORLDS[world]) > 0.01


def test_a_scheduler_for_shorter_blocks_is_audited_on_those():
    world = WORLDS["seven slots"]
    assert exact_bias(AsyncScheduler(CLIFFS, [0.9, 0.9]), world) < 1e-12
    assert exact_bias(LossyNewcomers(CLIFFS, [0.9, 0.9]), world) > 0.01


def test_the_audit_tells_a_scheduler_the_time():
    class Turning(LossyGlobalSearch):
        honest = True

        def timed(self, requests, slots, guesses, seconds):
            self.honest = False

        def choose(self, request_ids, confidence):
            return (
                [0] * len(request_ids) if self.honest else super().choose(request_ids, confidence)
            )

    assert exact_bias(Turning(CLIFFS), WORLDS["joins and departures"]) > 1e-3


def test_the_papers_counterexample():
    for kind, share in [(LossyGlobalSearch, 0.85), (PrefixScheduler, 0.7)]:
        output = output_distribution(kind(CLIFFS), WORLDS["one request"])
        assert output[((0,),)] == pytest.approx(share, abs=1e-12)


def test_early_exit_stops_drafting_and_starts_again():
    scheduler = EarlyExit(FixedLength(), TABLE, np.array([[0.9, 0.8]]))

    def drafted(confidence, rounds):
        history = []
        for _ in range(rounds):
            history.append(scheduler.slots(4, 2))
            if history[-1]:
                scheduler.choose(range(4), np.full((4, history[-1]), confidence))
        return history

    hard = drafted(0.05, 200)
    assert hard[0] == 2 and 0 < np.mean(hard[100:]) < 0.1  # only the probes are left
    assert drafted(1.0, 2000)[-10:] == [2] * 10
    assert best_slots(np.array([[0.9, 0.0]]), 1, TABLE) == 1


def test_early_exit_does_not_probe_where_no_guess_could_pay():
    saturated = Curve([1 / tokens for tokens in range(1, 13)])
    scheduler = EarlyExit(FixedLength(), saturated, np.array([[0.9, 0.8]]))
    assert not any(scheduler.slots(4, 2) for _ in range(200))


def test_a_cost_table_returns_what_was_measured_and_joins_the_dots():
    assert TABLE.seconds(4, 0, 0) == 12
    assert TABLE.seconds(4, 2, [2, 8]).tolist() == pytest.approx([4 + 16, 4 + 20])
    assert TABLE.seconds(2, 0, 0) == pytest.approx(10 + 2 / 3)
    assert TABLE.seconds(7, 2, 14) == pytest.approx(7 + 28)


@pytest.mark.parametrize("bad", [0, -1, float("nan"), float("inf"), None])
def test_a_broken_curve_is_refused(bad):
    with pytest.raises(
        DSparkError, match="must be numbers" if bad is None else "zero, negative, NaN"
    ):
        Curve([1, bad])


def test_a_curve_is_never_read_past_its_end():
    with pytest.raises(DSparkError, match="ends at 2"):
        PrefixScheduler(Curve([1, 1])).choose([0], np.ones((1, 2)))
