"""Whatever the drafter, the output is the target's own."""

import pytest
import torch
from conftest import PARITY

import dspark_mini.verify
from dspark_mini import Engine, load_drafter, load_target
from dspark_mini.decode import plain_decode, speculative_decode
from dspark_mini.evaluation.exactness import goodness_of_fit, sequence_probabilities
from dspark_mini.model.reference import reference_generate, reference_model
from dspark_mini.prompts import shipped_prompts
from dspark_mini.sampling import Sampler

TARGETS = ["qwen3-mini", pytest.param("smollm2-135m", marks=pytest.mark.download)]


@pytest.fixture(scope="module", params=TARGETS)
def greedy_case(request):
    target = load_target(request.param, "cpu", "float32")
    prompts = [target.encode(prompt.text) for prompt in shipped_prompts("test", 2)]
    prompts.append(target.encode("Count: " + ", ".join(map(str, range(150)))))  # several prefills
    model = reference_model(target)
    return target, prompts, [reference_generate(model, ids, 40, 0) for ids in prompts]


@pytest.mark.parametrize("name", [None, "ngram", "dflash", "dspark", "eagle3"])
def test_greedy_equals_transformers_alone_and_in_a_ragged_batch(greedy_case, name):
    target, prompts, expected = greedy_case
    drafter = name and load_drafter(name, target)
    for max_batch in (1, 3):
        completions = Engine(target, drafter, "fixed", max_batch).generate(prompts, 40, 0)
        assert [c.token_ids for c in completions] == expected
    if drafter:
        assert max(length for c in completions for length in c.round_lengths) > 1
        alone = speculative_decode(target, drafter, prompts[0], Sampler(0), 40)
    else:
        alone = plain_decode(target, prompts[0], Sampler(0), 40)
    assert alone.token_ids == expected[0]


def test_in_16_bits_greedy_leaves_the_float32_path_only_at_near_ties(mini):
    rounded = load_target("qwen3-mini", "cpu", "bfloat16")
    engine = Engine(rounded, load_drafter("dspark", rounded), "fixed")
    for c in engine.generate([p.text for p in shipped_prompts("test", 2)], 48, temperature=0):
        logits = mini.logits(mini.read(c.sequence[:-1]).hidden[len(c.prompt_ids) - 1 :])
        shortfall = logits.amax(-1) - logits[torch.arange(len(logits)), c.token_ids]
        assert shortfall.max() < 0.3


def sampled_fit(target, drafter, prompt, samples=4000, **options):
    """The p-value of 4-token responses against exact probabilities, and the guesses accepted."""
    exact = sequence_probabilities(target, prompt, 4, Sampler(**options))
    engine = Engine(target, drafter.shortened(3), "fixed", 500)  # no later guess could show
    completions = engine.generate([prompt] * samples, 4, seed=0, **options)
    accepted = sum(c.fates.count("accepted") for c in completions)
    return goodness_of_fit([tuple(c.token_ids) for c in completions], exact), accepted


@pytest.mark.parametrize(
    "name, options",
    [
        ("ngram", {"temperature": 1.5, "top_k": 3}),
        ("dflash", {"temperature": 1.0, "top_k": 3}),
        ("eagle3", {"temperature": 1.0, "top_k": 3}),
        ("dspark", {"temperature": 1.0, "top_k": 3}),
        ("dspark", {"temperature": 0.7, "top_k": 5, "top_p": 0.8}),
    ],
)
def test_sampled_sequences_follow_exact_probabilities(mini, repetitive, name, options):
    p_value, accepted = sampled_fit(mini, load_drafter(name, mini), repetitive, **options)
    assert p_value > 0.001 and accepted > 400


def test_sampling_through_the_rnn_head_is_exact(tiny):
    drafter = load_drafter(PARITY / "dspark_rnn", tiny)
    p_value, accepted = sampled_fit(tiny, drafter, [3, 1, 4], temperature=1, top_k=4)
    assert p_value > 0.001 and accepted > 100


@pytest.mark.parametrize("fault", ["redraws from p", "accepts too readily"])
def test_the_same_test_catches_a_biased_verifier(mini, repetitive, monkeypatch, fault):
    honest = dspark_mini.verify.accept_prefix
    if fault == "redraws from p":
        monkeypatch.setattr(dspark_mini.verify, "residual", lambda p, q, support: p)
    else:
        monkeypatch.setattr(
            dspark_mini.verify, "accept_prefix", lambda p, q, u: honest(2 * p, q, u)
        )
    p_value, _ = sampled_fit(mini, load_drafter("dspark", mini), repetitive, temperature=1, top_k=3)
    assert p_value < 1e-6
