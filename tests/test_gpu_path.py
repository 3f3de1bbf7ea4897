"""What a GPU needs of a round, rehearsed on a CPU: few reads, and few shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import PARITY
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.calibration import Calibration, Fit
from dspark_mini.decode import begin
from dspark_mini.sampling import Sampler

READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
DRAFTERS = [None, "ngram", "dflash", "dspark_markov", "dspark_rnn", "eagle3"]


def tiny_drafter(name, tiny):
    if name in (None, "ngram"):
        return name and load_drafter(name, tiny)
    calibration = replace(Calibration.guessed(5), fits=[Fit(0, *[[0.5] * 5] * 3)])
    return load_drafter(PARITY / name, tiny).calibrated(calibration)


class Reads(TorchFunctionMode):
    """Counts reads of any tensor that does not descend from an earlier read."""

    count = 0

    def __init__(self, monkeypatch):
        super().__init__()
        from_numpy = torch.from_numpy
        monkeypatch.setattr(torch, "from_numpy", lambda array: self.on_host(from_numpy(array)))

    def on_host(self, result):
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                tensor.host = True
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if not (args and getattr(args[0], "host", False)):
            self.count += name in READS
        elif name == "to" and isinstance(args[1], torch.device):
            return result.clone()  # back on the device
        else:
            self.on_host(result)
        return result


@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.9}])
def test_a_round_reads_from_the_device_at_most_twice(tiny_on_torch, name, options, monkeypatch):
    tiny = tiny_on_torch

    def reads_per_round(lazy):
        requests = [begin(tiny, prompt, 30, []) for prompt in ([1, 2, 1, 2], [3], [4, 5, 4])]
        engine = Engine(tiny, tiny_drafter(name, tiny), "fixed", graphs=True)
        batch, counts = engine.new_batch(requests, Sampler(**options, seed=0, lazy=lazy)), set()
        batch.admit(list(enumerate(requests)))
        for _ in range(4):
            with Reads(monkeypatch) as reads:
                batch.step()
            counts.add(reads.count)
        return counts

    assert reads_per_round(lazy=True) == {2 if name else 1}
    assert min(reads_per_round(lazy=False)) > 2  # so the counter does see reads


@given(st.integers(1, 8), st.sampled_from([None, 0.5, 0.9]), st.integers(0, 99))
def test_lazy_filters_equal_the_usual_ones(top_k, top_p, seed):
    logits = torch.randn(30, 40, generator=torch.Generator().manual_seed(seed)).round()  # ties
    probs = [Sampler(0.8, top_k, top_p, lazy=lazy).probs(logits) for lazy in (True, False)]
    torch.testing.assert_close(*probs)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_lazy_sampler_reports_nan_when_fetching(temperature):
    sampler = Sampler(temperature, lazy=True)
    token = sampler.sample(torch.full((1, 4), torch.nan))
    assert 0 <= token < 4
    with pytest.raises(DSparkError, match="NaN"):
        sampler.fetch(token)


@pytest.mark.parametrize("name", DRAFTERS)
def test_padded_passes_change_nothing_and_have_few_shapes(tiny, name):
    rng, drafter = np.random.default_rng(0), tiny_drafter(name, tiny)

    class Ragged:
        def choose(self, request_ids, confidence):
            return [(i + len(request_ids)) % (confidence.shape[1] + 1) for i in request_ids]

    padded = Engine(tiny, drafter, Ragged(), max_batch=3, graphs=True)
    batches = []
    for _ in range(2):
        prompts = [rng.integers(96, size=size).tolist() for size in (1, 30, 7, 18, 4, 9, 2)]
        expected = Engine(tiny, drafter, Ragged(), max_batch=3).generate(prompts, 40, 1, seed=0)
        assert padded.generate(prompts, 40, 1, seed=0) == expected
        batches.append(padded._spare)
    assert batches[0] is batches[1] and 0 < len(batches[0].cache.graphs.recorded) <= 16
