import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini.completion import Completion
from dspark_mini.evaluation.exactness import goodness_of_fit
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft, accept_prefix, residual, verify

weights = st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(any)
distributions = weights.map(lambda w: torch.tensor(w) / sum(w))


def first_tokens(draft, p, sampler):
    accepted, next_token = verify(draft, p.expand(2 * len(draft.lengths), -1), sampler)
    return torch.where(accepted > 0, draft.tokens[:, 0], next_token).tolist()


@given(distributions, distributions, st.permutations(range(4)))
def test_output_follows_p_for_any_q_on_any_support(p, q, order):
    n, sampler, support = 4000, Sampler(1, seed=0), torch.tensor(order)
    tokens = support[sampler.draw(q.expand(n, 1, 4))]
    draft = Draft(tokens, q.expand(n, 1, 4), support.expand(n, 1, 4), [1] * n)
    assert goodness_of_fit(first_tokens(draft, p, sampler), dict(enumerate(p.tolist()))) > 1e-5


@given(distributions, distributions)
def test_accepted_mass_and_residual_add_up_to_p(p, q):
    leftover = residual(p[None], q[None], torch.arange(4)[None])[0]
    shared = torch.minimum(p, q)
    torch.testing.assert_close(shared + (1 - shared.sum()) * leftover / leftover.sum(), p)


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=1, max_size=5))
def test_each_request_of_a_ragged_batch_is_judged_by_its_own_rows(guesses):
    wanted = [[(b + k) % 2 for k in range(len(g) + 1)] for b, g in enumerate(guesses)]
    target_probs = torch.eye(2)[sum(wanted, [])]
    accepted, next_token = verify(Draft.certain(guesses), target_probs, Sampler(1, seed=0))
    for b, guess in enumerate(guesses):
        matches = next((k for k, token in enumerate(guess) if token != wanted[b][k]), len(guess))
        assert (accepted[b], next_token[b]) == (matches, wanted[b][matches])


def test_a_drafter_that_takes_the_argmax_does_not_sharpen_the_output():
    samples = first_tokens(
        Draft.certain([[0]] * 10_000), torch.tensor([0.6, 0.4]), Sampler(1, seed=0)
    )
    assert goodness_of_fit(samples, {0: 0.6, 1: 0.4}) > 0.001


def test_a_cut_guess_never_enters_the_residual():
    draft = Draft.certain([[0]] * 5000).cut([0] * 5000)
    _, tokens = verify(draft, torch.tensor([0.6, 0.4]).expand(5000, 2), Sampler(1, seed=0))
    assert goodness_of_fit(tokens.tolist(), {0: 0.6, 1: 0.4}) > 0.001


def test_an_empty_residual_falls_back_to_p():
    p = torch.tensor([[1.0, 0, 0]])
    assert Sampler(1, seed=0).draw(residual(p, p, torch.arange(3)[None])).tolist() == [0]


def test_an_impossible_guess_fails_even_when_the_uniform_is_zero():
    assert accept_prefix(torch.zeros(1, 1), torch.ones(1, 1), torch.zeros(1, 1)) == 0


@pytest.mark.parametrize("stop_at", range(6))
@pytest.mark.parametrize("room", range(1, 7))
def test_nothing_is_kept_past_a_stop_token_or_the_limit(stop_at, room):
    block = [5, 6, 7, 8, 9]
    completion = Completion([1], max_new_tokens=1 + room, stop_token_ids={5 + stop_at})
    completion.commit([], 0, 2)
    completion.commit(block[:4], 4, block[4])
    assert completion.token_ids == [2, *block[: min(stop_at + 1, room)]]
    assert len(completion.fates) == len(completion.token_ids)
    assert (completion.finish_reason == "stop") == (stop_at < min(room, 5))


def test_fates():
    completion = Completion([1], 20, set())
    completion.commit([], 0, 2)
    completion.commit([3, 4], 1, 5)
    completion.commit([6], 1, 7)
    assert completion.fates == ["plain", "accepted", "corrected", "accepted", "bonus"]


@pytest.mark.parametrize("overrun, finish_reason", [(False, "length"), (True, None)])
def test_landing_on_the_limit_ends_a_response_unless_counting_as_deepspec(overrun, finish_reason):
    completion = Completion([1], 4, set(), overrun=overrun)
    completion.commit([], 0, 2)
    completion.commit([3, 4], 2, 5)
    assert completion.finish_reason == finish_reason
