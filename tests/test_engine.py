import math

import pytest
import torch
from conftest import PARITY

from dspark_mini import DSparkError, Engine, load_drafter, load_target
from dspark_mini.decode import begin, speculative_decode
from dspark_mini.engine import engine as engine_module
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.static import FixedLength, StaticThreshold
from dspark_mini.verify import Draft

PROMPT = [3, 1, 4, 1, 5]


def test_the_engine_samples_what_the_one_screen_loop_samples(tiny, tiny_dspark):
    [batched] = Engine(tiny, tiny_dspark, "fixed").generate([PROMPT], 30, seed=5)
    assert batched == speculative_decode(tiny, tiny_dspark, PROMPT, Sampler(seed=5), 30)


def test_seeds(tiny, tiny_dspark):
    def run(seed):
        return Engine(tiny, tiny_dspark).generate([PROMPT, [7]], 20, seed=seed)

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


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


def test_two_streams_of_one_engine_do_not_disturb_each_other(tiny, tiny_dspark):
    engine = Engine(tiny, tiny_dspark, "fixed")
    paused = engine.stream([PROMPT], 20)
    next(paused), next(paused)
    engine.generate([[9, 9]], 20)
    assert dict(paused)[0] == engine.generate([PROMPT], 20)[0]


def test_the_target_reads_only_scheduled_tokens(tiny, tiny_dspark, monkeypatch):
    reads, read = [], tiny.read

    def spy(tokens, *args):
        reads.append(len(tokens[0]))
        return read(tokens, *args)

    monkeypatch.setattr(tiny, "read", spy)
    Engine(tiny, tiny_dspark, FixedLength(1)).generate([PROMPT], 10)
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
    assert [index for index, _ in Engine(tiny).stream([[1], [2]], 3)] == [0, 0, 0, 1, 1, 1]


def test_a_request_may_fill_the_context_exactly(tiny, tiny_dspark):
    assert len(Engine(tiny, tiny_dspark).generate([[1] * 250], 6)[0].token_ids) == 6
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
        (["Hello"], {}, "no tokenizer"),
        ([PROMPT], {"max_new_tokens": 0}, "max_new_tokens"),
        ([PROMPT], {"temperature": -1}, "temperature"),
        ([PROMPT], {"temperature": math.nan}, "temperature"),
        ([PROMPT], {"top_k": 0}, "top_k"),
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
