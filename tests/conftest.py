import math
import os
from pathlib import Path

import pytest
from hypothesis import settings

from dspark_mini import load_drafter, load_target
from dspark_mini.engine import profile
from dspark_mini.model import kernels

PARITY = Path(__file__).parent / "parity"
#: Marking limits a student's code by POSIX calls, and these import it.
collect_ignore = ["test_marking.py", "test_jupyterlab.py"] if os.name == "nt" else []

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Keep every test out of the user's cache, and make the profiling that it sets off brief."""
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DSPARK_TARGET", "qwen3-mini")
    monkeypatch.setattr(profile, "SWEEPS", 1)
    monkeypatch.setattr(profile, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(profile, "processor_share", lambda device: 1)  # tests run side by side
    monkeypatch.setattr(profile, "MOST_SCATTER", math.inf)


@pytest.fixture(scope="session")
def tiny():
    """A random Qwen3 with 96 tokens and no tokenizer."""
    return load_target(PARITY / "target", "cpu", "float32")


@pytest.fixture
def tiny_on_torch():
    """The same with none of the CPU's kernels, as a GPU runs it."""
    with kernels.disabled():
        yield load_target(PARITY / "target", "cpu", "float32")


@pytest.fixture(scope="session")
def tiny_dspark(tiny):
    return load_drafter(PARITY / "dspark_markov", tiny)


@pytest.fixture(scope="session")
def mini():
    return load_target("qwen3-mini", "cpu", "float32")


@pytest.fixture(scope="session")
def repetitive(mini):
    """A prompt with something to look up. It is short, since an audit reads it 4,000 times."""
    return mini.tokenizer.encode("It is a good idea. It")
