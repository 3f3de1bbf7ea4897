import itertools
import math
import random
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from conftest import PARITY
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest

from dspark_mini import DSparkError, Engine, load_drafter, load_target, sampling
from dspark_mini.decode import begin, plain_decode, speculative_decode
from dspark_mini.engine import backlog
from dspark_mini.engine import engine as engine_module
from dspark_mini.engine.batch import PREFILL_TOKENS, prefill_chunks
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.static import FixedLength, StaticThreshold
from dspark_mini.verify import Draft

PROMPT = [3, 1, 4, 1, 5]


def test_the_engine_samples_what_the_one_screen_loop_samples(tiny, tiny_dspark):
    [batched] = Engine(tiny, tiny_dspark, "fixed").generate([PROMPT], 30, seed=5)
    assert batched == speculative_decode(tiny, tiny_dspark, PROMPT, Sampler(seed=5), 30)


@given(st.dictionaries(st.integers(0, 40), st.integers(1, 60) | st.integers(1, 1100), min_size=1))
@pytest.mark.parametrize("padded", [False, True])
def test_prompts_are_read_whole_and_in_order_in_passes_of_bounded_size(padded, lengths):
    prompts = {row: list(range(length)) for row, length in sorted(lengths.items())}
    read = {row: [] for row in prompts}
    for chunk in prefill_chunks(prompts, padded):
        sizes = [len(piece) for piece in chunk.values()]
        rectangle = (max(chunk) + 1 - min(chunk)) * max(sizes)
        assert (rectangle if padded else sum(sizes)) <= PREFILL_TOKENS
        for row, piece in chunk.items():
            read[row] += piece
    assert read == prompts


def test_newcomers_share_a_pass_unless_the_rows_between_them_would_be_padding():
    near, far = {0: PROMPT, 9: PROMPT}, {0: PROMPT, 200: PROMPT}
    assert list(prefill_chunks(near, padded=True)) == [near]
    assert list(prefill_chunks(far, padded=False)) == [far]
    assert list(prefill_chunks(far, padded=True)) == [{0: PROMPT}, {200: PROMPT}]


def test_seeds(tiny, tiny_dspark):
    def run(seed):
        return Engine(tiny, tiny_dspark).generate([PROMPT, [7]], 20, seed=seed)

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


@pytest.mark.parametrize("call", ["generate", "stream", "sampler", "shared seed"])
def test_unseeded_calls_are_independent_samples(tiny, monkeypatch, call):
    monkeypatch.setattr(sampling, "secrets", entropy := random.Random(0))
    entropy.randbits = entropy.getrandbits
    engine, places = Engine(tiny), []
    first_token = {
        "generate": lambda prompt: engine.generate([prompt], 1)[0].token_ids[0],
        "stream": lambda prompt: next(engine.stream([prompt], 1))[1].token_ids[0],
        "sampler": lambda prompt: plain_decode(tiny, prompt, Sampler(), 1).token_ids[0],
        "shared seed": lambda prompt: engine.generate([prompt], 1, seed=0)[0].token_ids[0],
    }[call]
    for prompt in ([i % 96, i // 96] for i in range(210)):
        probs = Sampler().probs(tiny.logits(tiny.read(prompt).hidden[-1]))
        token = first_token(prompt)
        # A random point in the token's part of [0, 1] is uniform if the token was drawn from probs.
        places.append(float(probs[:token].sum() + entropy.random() * probs[token]))
    assert (kstest(places, "uniform").pvalue > 0.001) == (call != "shared seed")


def test_conversations_columns_and_generators_are_prompts(mini):
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    prompts = [talk, "Hi", Prompt.of(talk, "chat")]
    for container in (list, iter, pd.Series):
        run = Engine(mini).generate(container(prompts), 1)
        texts = [mini.tokenizer.decode(c.prompt_ids) for c in run]
        assert ["Be brief." in text for text in texts] == [True, False, True]


def test_a_stream_has_the_text_so_far(mini):
    engine = Engine(mini, load_drafter("dspark", mini), "fixed")
    seen = [(c.text, list(c.token_ids)) for _, c in engine.stream(["Hi"], 20, temperature=0)]
    assert len(seen) > 3 and all(text == mini.tokenizer.decode(ids) != "" for text, ids in seen)
    assert seen[-1][0] == engine.generate(["Hi"], 20, temperature=0)[0].text


def test_the_cache_limit_includes_the_drafters(tiny, tiny_dspark, monkeypatch):
    monkeypatch.setattr(engine_module, "CACHE_BYTES", 10**6)
    completions = [begin(tiny, PROMPT, 50) for _ in range(99)]
    batch = Engine(tiny, tiny_dspark, "fixed", 99).new_batch(completions, Sampler())
    size = sum(
        t.nbytes for cache in (batch.cache, batch.draft_cache) for t in cache.keys + cache.values
    )
    assert size <= 10**6 < size * (batch.rows + 1) / batch.rows


def test_requests_join_as_others_leave_and_come_back_in_order(tiny, tiny_dspark):
    prompts = [[i] * (1 + i % 7) for i in range(40)]
    options = {"max_new_tokens": 12, "temperature": 0, "stop_token_ids": list(range(0, 96, 5))}
    engine = Engine(tiny, tiny_dspark, "fixed", max_batch=4)
    together = engine.generate(prompts, **options)
    assert together == [engine.generate([prompt], **options)[0] for prompt in prompts]
    assert {c.finish_reason for c in together} == {"stop", "length"}

    running, seen_a_newcomer_join = set(), False
    for index, completion in engine.stream(prompts, **options):
        seen_a_newcomer_join |= index >= 4 and index not in running and len(running) == 3
        (running.discard if completion.finish_reason else running.add)(index)
        assert len(running) <= 4
    assert seen_a_newcomer_join


def test_verifying_a_few_requests_at_a_time_changes_nothing(tiny, tiny_dspark):
    engine = Engine(tiny, tiny_dspark, StaticThreshold(0.5))
    prompts = [[i, 7, i] for i in range(7)]
    completions = [begin(tiny, prompt, 12) for prompt in prompts]
    batch = engine.new_batch(completions, Sampler(0))
    batch.rows_at_once = 5
    batch.admit(list(enumerate(completions)))
    while batch.running:
        batch.step()
    assert completions == engine.generate(prompts, 12, temperature=0)


class Pausing(FixedLength):
    """Drafts only in the rounds that it is told to."""

    def __init__(self, pattern):
        super().__init__()
        self.pattern = itertools.cycle(pattern)

    def slots(self, requests, block_size):
        return block_size * next(self.pattern)


@pytest.mark.parametrize("name", ["dspark_markov", "eagle3"])
@settings(max_examples=8)
@given(pattern=st.lists(st.booleans(), min_size=1, max_size=6), limit=st.sampled_from([4, 512]))
def test_a_drafter_that_catches_up_drafts_as_if_it_had_seen_every_pass(tiny, name, pattern, limit):
    drafter, prompts = load_drafter(PARITY / name, tiny), [[i] * (1 + i) for i in range(5)]
    with patch.object(backlog, "PASS_TOKENS", limit):
        run = Engine(tiny, drafter, Pausing(pattern), max_batch=3).generate(prompts, 9, 0)
    for completion in run:
        known = len(completion.prompt_ids) + 1
        for round in completion.rounds:
            text, cache = completion.sequence[:known], drafter.new_cache(99, 1)
            drafter.observe(cache, tiny.read(text[:-1], None, drafter.feature_layers))
            fresh = drafter.draft(cache, {0: text}, Sampler(0)).tokens[0].tolist()
            assert round.guesses == fresh[: len(round.guesses)]
            known += round.gained


def test_a_drafter_that_is_never_asked_does_no_work(tiny, tiny_dspark):
    with patch.object(type(tiny_dspark), "observe") as observe:
        Engine(tiny, tiny_dspark, Pausing([False]), max_batch=2).generate([PROMPT] * 3, 9)
    observe.assert_not_called()


def test_two_streams_of_one_engine_do_not_disturb_each_other(tiny, tiny_dspark):
    engine = Engine(tiny, tiny_dspark, "fixed")
    paused = engine.stream([PROMPT], 20, seed=0)
    next(paused), next(paused)
    engine.generate([[9, 9]], 20)
    assert dict(paused)[0] == engine.generate([PROMPT], 20, seed=0)[0]


def test_the_target_reads_only_scheduled_tokens(tiny, tiny_dspark, monkeypatch):
    reads, read = [], tiny.read

    def spy(tokens, *args):
        reads.append(len(tokens[0]))
        return read(tokens, *args)

    monkeypatch.setattr(tiny, "read", spy)
    Engine(tiny, tiny_dspark, FixedLength(1)).generate([PROMPT], 10, seed=0)
    assert reads[0] == len(PROMPT) and set(reads[1:]) == {2}


def test_caches_stay_fresh_through_any_pattern_of_acceptance(mini):
    """Force 0, 2, 7 and 0 accepted guesses, and compare both caches with recomputation."""
    dspark, prompt = load_drafter("dspark", mini), mini.encode("Explain gravity.")
    truth = Engine(mini).generate([prompt], 40, 0, stop_token_ids=[])[0].sequence
    forced = iter([0, 2, 7, 0, 0])

    class Scripted:
        block_size, feature_layers = 7, dspark.feature_layers
        new_cache, observe = dspark.new_cache, dspark.observe

        def draft(self, cache, sequences, sampler):
            tokens, fresh = sequences[0], dspark.new_cache(99, 1)
            dspark.observe(fresh, mini.read(tokens[:-1], None, self.feature_layers))
            cached, recomputed = (dspark.propose(c, sequences)[1] for c in (cache, fresh))
            torch.testing.assert_close(cached, recomputed, atol=1e-3, rtol=1e-3)
            guesses, right = truth[len(tokens) :][:7], next(forced)
            return Draft.certain([guesses[:right] + [token ^ 1 for token in guesses[right:]]])

    [completion] = Engine(mini, Scripted(), "fixed").generate([prompt], 14, 0, stop_token_ids=[])
    assert completion.round_lengths[:4] == [1, 3, 8, 1]
    assert completion.sequence == truth[: len(prompt) + 14]


def test_a_large_cache_means_a_smaller_batch(tiny, monkeypatch):
    monkeypatch.setattr(engine_module, "CACHE_BYTES", 1)
    assert [index for index, _ in Engine(tiny).stream([[1], [2]], 3, seed=0)] == [0, 0, 0, 1, 1, 1]


def test_no_round_is_thrown_away(tiny, tiny_dspark):
    def idle_rounds(overrun):
        engine = Engine(tiny, tiny_dspark, "fixed", overrun=overrun)
        run = engine.generate([[i] for i in range(20)], 9, temperature=0)
        return sum(1 + sum(c.round_lengths[:-1]) == 9 for c in run)

    assert idle_rounds(overrun=False) == 0 < idle_rounds(overrun=True)


def test_a_request_may_fill_the_context_exactly(tiny, tiny_dspark):
    assert len(Engine(tiny, tiny_dspark).generate([[1] * 250], 6, seed=0)[0].token_ids) == 6
    assert Engine(tiny).generate([]) == []


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ([[]], {}, "empty"),
        ([PROMPT, " \n"], {}, "Prompt 2 of 2.*empty"),
        ([[1] * 250], {"max_new_tokens": 7}, "too long.*256"),
        ([[96]], {}, "0 to 95"),
        ([[1.5]], {}, "token ids"),
        (PROMPT, {}, "token ids"),
        ("Hello", {}, "must be a list"),
        (None, {}, "must be a list, not NoneType"),
        ({"a": PROMPT}, {}, "must be a list, not dict"),
        ({(1, 2), (3,)}, {}, "must be a list, not set"),
        (pd.DataFrame({"prompt": ["Hi"]}), {}, "must be a list, not DataFrame"),
        ([b"text"], {}, "not bytes"),
        ([{"role": "user", "content": "Hi"}], {}, "brackets of its own"),
        ((prompt for prompt in (PROMPT, [])), {}, "Prompt 2 of 2.*empty"),
        (["Hello"], {}, "no tokenizer"),
        ([PROMPT], {"max_new_tokens": 0}, "max_new_tokens"),
        ([PROMPT], {"temperature": -1}, "temperature"),
        ([PROMPT], {"temperature": math.nan}, "temperature"),
        ([PROMPT], {"top_k": -1}, "top_k"),
        ([PROMPT], {"top_p": 1.5}, "top_p"),
        ([PROMPT], {"seed": 0.5}, "seed"),
        ([PROMPT], {"stop_token_ids": [-1]}, "stop_token_ids"),
    ],
)
def test_bad_requests(tiny, prompts, options, message):
    with pytest.raises(DSparkError, match=message):
        Engine(tiny).generate(prompts, **options)


def test_bad_engines(tiny, mini, tiny_dspark):
    for arguments, message in [
        ((tiny, None, "fastest"), "scheduler"),
        ((tiny, None, "fixed", 0), "max_batch"),
        ((tiny, "dspark"), "load_drafter"),
        ((mini, tiny_dspark), "another target"),
        ((load_target(PARITY / "target", "cpu", "float16"), tiny_dspark), "another target"),
    ]:
        with pytest.raises(DSparkError, match=message):
            Engine(*arguments)
