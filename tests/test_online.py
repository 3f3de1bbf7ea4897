"""The cost table that learns as it goes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini.scheduling.costs import Curve
from dspark_mini.scheduling.online import OnlineCosts, OnlineScheduler

TABLE = Curve([1000 / (10 + tokens) for tokens in range(1, 40)])
factors = st.floats(0.7, 3)


def real_seconds(plain, added, guesses):
    return (plain * 14 + added * guesses) / 1000  # with four requests


@given(factors, factors)
def test_it_finds_a_change_in_each_part(plain, added):
    costs = OnlineCosts(TABLE)
    for guesses in [0, 4, 12, 28] * 40:
        costs.update(4, 7, guesses, real_seconds(plain, added, guesses))
    expected = [real_seconds(plain, added, guesses) for guesses in (0, 20)]
    assert costs.seconds(4, 7, [0, 20]) == pytest.approx(expected, rel=0.05)


def test_one_hiccup_changes_little():
    costs = OnlineCosts(TABLE)
    for seconds in [0.022] * 50 + [5]:
        costs.update(4, 7, 8, seconds)
    assert costs.seconds(4, 7, 8) == pytest.approx(0.022, rel=0.05)


def test_the_scheduler_verifies_less_when_guesses_get_dearer_and_more_when_they_recover():
    confidence = np.full((4, 7), 0.8)
    scheduler, budgets = OnlineScheduler(TABLE, confidence.cumprod(1)), []
    for added in (1, 4, 1):
        for guesses in [2, 16] * 60:
            scheduler.timed(4, 7, guesses, real_seconds(1, added, guesses))
        budgets.append(sum(scheduler.choose(range(4), confidence)))
    assert budgets[1] < budgets[0] == budgets[2]
    assert list(scheduler.fresh().costs.factors) == [1, 1]
