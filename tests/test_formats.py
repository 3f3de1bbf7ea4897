"""What each release stored is still found, and means the same."""

import json
import shutil
from pathlib import Path

import pytest

from dspark_mini import DSparkError, load_drafter, prepare
from dspark_mini.calibration import Calibration
from dspark_mini.drafters.finding import trained_folder
from dspark_mini.engine import profile
from dspark_mini.sampling import Sampler
from dspark_mini.storage import home

RELEASED, CONTEXT = Path(__file__).parent / "released", [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.mark.parametrize(
    "release, kind", [("0.1.0", "dspark"), ("0.2.0", "dspark"), ("0.2.0", "eagle3")]
)
def test_drafters_calibrations_and_cost_tables(tiny, monkeypatch, release, kind):
    shutil.copytree(RELEASED / release, home())
    expected = json.loads((home() / "expected.json").read_text())[kind]
    drafter = load_drafter(kind, tiny)
    assert drafter.calibration == Calibration([0.5, 1.5, 2.0], [0.7, 0.6, 0.4], [[0.8, 0.3, 0.1]])

    cache = drafter.new_cache(16, 1)
    drafter.observe(cache, tiny.read(CONTEXT[:-1], None, drafter.feature_layers))
    draft = drafter.draft(cache, {0: CONTEXT}, Sampler(1, seed=0))
    assert draft.tokens[0].tolist() == expected["tokens"]
    assert draft.probs[0].tolist() == [pytest.approx(q, abs=1e-4) for q in expected["probs"]]
    logits = drafter.calibration.logits(draft.confidence_logits, draft.probs, Sampler(1))
    assert logits[0].sigmoid().tolist() == pytest.approx(expected["confidence"], abs=1e-4)

    old = [profile.read_table(path) for path in home().glob("costs/*.json")]
    times = [[costs.seconds(n, 3, n) for n in (1, 2, 5)] for costs in old]
    assert pytest.approx(expected["seconds"]) in times
    # They timed other code, so the scheduler does not go by them.
    monkeypatch.setattr(profile, "describe_hardware", lambda device: "a fixture")
    assert profile.cost_table(tiny, drafter) not in old


def test_a_plan_is_followed_unless_its_format_is_unknown(tiny, monkeypatch):
    def stop(preparation, plan):
        raise InterruptedError(f"{plan.responses} responses, {plan.steps} steps")

    shutil.copytree(RELEASED / "0.2.0", home())
    monkeypatch.setattr(prepare._Preparation, "_train_as_planned", stop)
    with pytest.raises(InterruptedError, match="48 responses, 11 steps"):
        prepare.prepare(tiny, ["dflash"], minutes=20)
    path = trained_folder("dflash", tiny).with_name("plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(DSparkError, match="format 99"):
        prepare.prepare(tiny, ["dflash"])
