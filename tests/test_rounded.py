"""Training's products in 16-bit integers, against float32."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dspark_mini import load_drafter
from dspark_mini.model import kernels
from dspark_mini.model.linear import NarrowLinear
from dspark_mini.prompts import shipped_prompts
from dspark_mini.training.features import collate, make_examples
from dspark_mini.training.loop import draw_slots, quick_losses
from dspark_mini.training.optimizer import seeded
from dspark_mini.training.responses import respond

if sys.platform != "linux":
    pytest.skip("the kernels run on Linux", allow_module_level=True)

from dspark_mini.model.kernels import rounded

pytestmark = pytest.mark.skipif("+avx2" not in rounded.FEATURES, reason="it needs AVX2")
CPU = torch.device("cpu")


@pytest.fixture
def rounding(monkeypatch):
    """The context that training enters, on any processor that can run it."""
    monkeypatch.setattr(rounded, "PAYS", True)
    return lambda: kernels.rounded_products(CPU, torch.float32)


def product(inputs, weight):
    assert kernels.usable(CPU, torch.float32)
    return rounded.multiply(inputs, rounded.panels(weight, rounded.COLUMNS), len(weight))


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 40), st.booleans(), st.booleans())
def test_a_product_is_close_in_any_shape_layout_and_scale(rows, width, outputs, first, second):
    generator = seeded(rows, width, outputs)
    sizes = torch.logspace(-9, 9, rows)[:, None]
    inputs = sizes * torch.randn(rows, width, generator=generator)
    weight = torch.randn(outputs, width, generator=generator)
    inputs = inputs.T.contiguous().T if first else inputs
    weight = weight.T.contiguous().T if second else weight
    lengths = inputs.norm(dim=1)[:, None] * weight.norm(dim=1)
    gaps = (product(inputs, weight) - inputs @ weight.T) / lengths
    assert gaps.abs().max() < 2e-4


@pytest.mark.parametrize("size", [1.0, 1e-25, 0.0])
def test_the_largest_sums_do_not_overflow(size):
    rows = torch.stack([torch.ones(8192), -torch.ones(8192), torch.eye(1, 8192)[0]])
    expected = size * rows @ rows.T
    torch.testing.assert_close(product(size * rows, rows), expected, rtol=5e-3, atol=1e-15)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_row_is_not_hidden(broken):
    inputs = torch.ones(3, 8)
    inputs[1, 2] = broken
    assert product(inputs, torch.ones(4, 8)).isfinite().any(1).tolist() == [True, False, True]


def test_a_changed_weight_is_rounded_again(rounding):
    inputs, weight = torch.randn(2, 128, 128, generator=seeded(0))
    with rounding():
        before = F.linear(inputs, weight)
        assert error(F.linear(inputs, weight.mul_(2)), 2 * before) < 1e-3


def test_a_frozen_product_is_rounded_only_when_asked(rounding):
    inputs, weight = torch.randn(2, 128, 128, generator=seeded(0)).half().float()
    if not NarrowLinear.suits(weight):
        pytest.skip("PyTorch lacks the kernels")
    linear, expected = NarrowLinear(weight, weight[0]), inputs @ weight.T + weight[0]
    with rounding():
        assert 1e-5 < error(linear(inputs), expected) < 1e-3
    assert error(linear(inputs), expected) < 1e-5


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
def test_a_drafter_gets_the_same_gradient(mini, rounding, kind):
    model = copy.deepcopy(load_drafter(kind, mini).model)
    written = respond(mini, shipped_prompts("train", 2), 40)
    batch = collate(make_examples(mini, written, model.config.feature_layers, 0.7))
    slots = draw_slots(batch, 24, 7, seeded(0))

    def gradient():
        loss = quick_losses(model, batch, slots, 0.7, {"warm_ce": 2, "confidence": 1})["loss"]
        return torch.autograd.grad(loss, list(model.parameters()))

    with rounding():
        found = gradient()
    assert 1e-5 < max(map(error, found, gradient())) < 1e-2
