import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.calibration import (
    Calibration,
    Fit,
    calibration_error,
    conditional_rates,
    fit_temperatures,
    sharpness,
    survived,
)
from dspark_mini.drafters.loading import drafter_folder
from dspark_mini.evaluation.confidence import Rounds, fit_calibration, record_rounds, score
from dspark_mini.prompts import shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.storage import DATA


def perfect_head(rounds):
    generator = torch.Generator().manual_seed(0)
    logits = 1 + 1.5 * torch.randn(rounds, 3, generator=generator)
    return logits, torch.bernoulli(logits.sigmoid(), generator=generator).cumprod(1)


def test_ece_and_rates_by_hand():
    predicted, labels = torch.tensor([1.0, 1.0, 0.25, 0.25]), torch.tensor([1.0, 0, 0, 0])
    assert calibration_error(predicted, labels) == 0.375
    labels = survived(torch.tensor([0, 1, 2]), 2)
    assert labels.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert conditional_rates(labels) == [2.5 / 4, 1.5 / 3]


def test_sts_recovers_a_different_temperature_for_each_slot():
    logits, labels = perfect_head(40_000)
    assert fit_temperatures(logits * torch.tensor([2, 0.5, 1]), labels) == pytest.approx(
        [2, 0.5, 1], rel=0.1
    )


def test_a_perfect_head_scores_about_the_stated_noise():
    logits, labels = perfect_head(3000)
    table = score(logits.sigmoid(), labels)
    assert ((table.ece - table.noise).abs() < 3 * table.noise_sd).all() and (table.auc > 0.7).all()


@settings(max_examples=8)
@given(st.floats(0.3, 1.5), st.floats(0, 0.8), st.floats(-1, 1))
def test_a_fit_recovers_a_planted_head_peak_and_bias(head, peak, bias):
    generator = torch.Generator().manual_seed(0)
    logits = 1 + 1.5 * torch.randn(4000, 3, generator=generator)
    peaks = torch.rand(4000, 3, generator=generator)
    truth = (head * logits + peak * sharpness(peaks) + bias).sigmoid()
    labels = torch.bernoulli(truth, generator=generator).cumprod(1)
    rounds = Rounds(logits, labels.sum(1).long(), labels, torch.zeros(4000), peaks)
    assert (rounds.calibrated(fit_calibration(rounds)) - truth).abs().mean() < 0.025


TWO_FITS = Calibration([2.0], [0.5], [[0.5]], [Fit(0, [1], [0], [1]), Fit(1, [3], [2], [-1])])


@given(st.floats(0, 3))
def test_weights_are_interpolated_between_sampling_temperatures(temperature):
    probs, share = torch.tensor([[[0.2, 0.8]]]), min(temperature, 1)
    found = TWO_FITS.logits(torch.tensor([[5.0]]), probs, Sampler(temperature))
    assert found.item() == pytest.approx(6 + share * (8 + 2 * 1.3863), abs=1e-3)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_k": 4}, {"top_p": 0.3}])
def test_a_peak_that_a_tight_filter_made_is_not_believed(options):
    head, certain = torch.tensor([[5.0]]), torch.ones(1, 1, 1)
    assert TWO_FITS.logits(head, certain, Sampler(1, **options)).item() == 2.5
    assert TWO_FITS.logits(head, certain, Sampler(0, **options)).item() == 6
    assert replace(TWO_FITS, fits=TWO_FITS.fits[1:]).logits(head, certain, Sampler(0.3)) == 2.5


@pytest.mark.parametrize("name, temperature", [("dspark", 0), ("dspark", 1), ("eagle3", 0.7)])
def test_the_engine_applies_what_was_fitted_and_leaves_the_guesses_alone(mini, name, temperature):
    drafter, prompts = load_drafter(name, mini), shipped_prompts("test", 1)
    rounds = record_rounds(drafter, prompts, 24, temperature, at_least=9)
    run = Engine(mini, drafter, "fixed", overrun=True).generate(prompts, 24, temperature, seed=0)
    whole = [r for c in run for r in c.rounds if len(r.guesses) == 7]
    assert [r.accepted for r in whole] == rounds.accepted.tolist()
    applied = torch.tensor([r.confidence_logits for r in whole]).sigmoid()
    torch.testing.assert_close(applied, rounds.calibrated(drafter.calibration))
    assert not applied.allclose(rounds.calibrated(replace(drafter.calibration, fits=[])))


@pytest.mark.parametrize("name", ["dspark", "dspark-lookup", "dflash", "eagle3"])
def test_a_calibrated_confidence_does_not_depend_on_its_own_guess(mini, name):
    """Drafts that agree before a slot have the same confidence in it."""
    engine = Engine(mini, load_drafter(name, mini), "fixed", max_batch=64)
    seen, forks = {}, 0
    for completion in engine.generate(["Name a fruit."] * 64, 3, 1, seed=0):
        first = completion.rounds[0]
        for k, guess in enumerate(first.guesses):
            before = completion.token_ids[0], *first.guesses[:k]
            logit, other = seen.setdefault(before, (first.confidence_logits[k], guess))
            assert first.confidence_logits[k] == pytest.approx(logit, abs=1e-3)
            forks += guess != other
    assert forks > 10


def test_every_shipped_drafter_is_calibrated_at_several_temperatures():
    records = [json.loads(path.read_text()) for path in DATA.glob("drafters/*/*/*calibration.json")]
    assert [len(record["calibration"]["fits"]) for record in records] == [5] * 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.update(format=3),
        lambda record: record["calibration"].pop("rates"),
        lambda record: record["calibration"]["temperatures"].pop(),
        lambda record: record["calibration"].update(temperatures=[0] * 7),
        lambda record: record["calibration"].pop("fits"),
        lambda record: record["calibration"]["fits"].reverse(),
        lambda record: record["calibration"]["fits"][1]["peak"].pop(),
        lambda record: record["calibration"]["fits"][1].update(bias=[float("nan")] * 7),
    ],
)
def test_a_damaged_calibration_is_refused(mini, tmp_path, damage):
    path = (
        shutil.copytree(drafter_folder("dspark", mini), tmp_path / "drafter") / "calibration.json"
    )
    record = json.loads(path.read_text())
    damage(record)
    path.write_text(json.dumps(record))
    with pytest.raises(DSparkError, match="calibration.json.*dspark calibrate"):
        load_drafter(path.parent, mini)
