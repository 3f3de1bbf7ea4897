import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dspark_mini import DSparkError
from dspark_mini.evaluation.exactness import goodness_of_fit
from dspark_mini.sampling import Sampler


@pytest.mark.parametrize("top_k", [None, 0, 1, 5, 500])
@pytest.mark.parametrize("top_p", [None, 0.01, 0.8, 1.0])
def test_options_mean_what_they_mean_in_transformers(top_k, top_p):
    logits = 3 * torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    expected = TemperatureLogitsWarper(0.7)(None, logits)
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    if top_p:
        expected = TopPLogitsWarper(top_p)(None, expected)
    torch.testing.assert_close(Sampler(0.7, top_k, top_p).probs(logits), expected.softmax(-1))


def test_top_k_keeps_every_tie():
    logits = torch.tensor([[3.0] + [1.0] * 9 + [0.0] * 5])
    assert (Sampler(1, top_k=2).probs(logits) > 0).sum() == 10


def test_greedy_takes_the_first_of_equal_maxima():
    assert Sampler(0).probs(torch.tensor([[1.0, 2.0, 2.0]])).tolist() == [[0, 1, 0]]


def test_samples_follow_probs():
    sampler, logits = (
        Sampler(0.9, top_k=4, top_p=0.9, seed=0),
        torch.tensor([0, 2, -9, 1, 1.5, 0.5]),
    )
    samples = sampler.sample(logits.expand(20_000, -1)).tolist()
    assert goodness_of_fit(samples, dict(enumerate(sampler.probs(logits).tolist()))) > 0.001


def test_a_large_draw_follows_its_weights():
    weights = torch.zeros(512)
    weights[[0, 127, 128, 300, 511]] = torch.tensor([1.0, 2, 3, 4, 10])
    samples = Sampler(seed=0).draw(weights.expand(100, 50, -1)).flatten().tolist()
    assert goodness_of_fit(samples, dict(enumerate((weights / 20).tolist()))) > 0.001


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 2}, {"top_p": 0.5}])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_logits_raise(options, broken):
    with pytest.raises(DSparkError, match="NaN"):
        Sampler(**options).sample(torch.tensor([[0.0, broken, 1.0, 2.0]]))
