import json
import shutil

import pytest
import torch

from dspark_mini import DSparkError, Engine, load_drafter
from dspark_mini.calibration import calibration_error, conditional_rates, fit_temperatures, survived
from dspark_mini.drafters.loading import drafter_folder
from dspark_mini.evaluation.confidence import score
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


def test_a_calibration_scales_confidence_and_leaves_the_guesses_alone(mini):
    drafter = load_drafter("dspark", mini)
    scaled, raw = (
        Engine(mini, d, "fixed").generate(["Hi"], 8, seed=0)[0].rounds[0]
        for d in (drafter, drafter.calibrated(None))
    )
    expected = torch.tensor(raw.confidence_logits) / torch.tensor(drafter.calibration.temperatures)
    assert scaled.guesses == raw.guesses
    assert scaled.confidence_logits == pytest.approx(expected.tolist())


def test_every_shipped_drafter_is_calibrated():
    assert [(f / "calibration.json").exists() for f in DATA.glob("drafters/*/*")] == [True] * 6


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.update(format=2),
        lambda record: record["calibration"].pop("rates"),
        lambda record: record["calibration"]["temperatures"].pop(),
        lambda record: record["calibration"].update(temperatures=[0] * 7),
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
