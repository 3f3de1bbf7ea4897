"""What each release stored is still found, and means the same."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from released.write import CALIBRATION, drafted, opened, seconds

from dspark_mini import DSparkError, prepare
from dspark_mini.drafters.finding import trained_folder
from dspark_mini.engine import profile
from dspark_mini.storage import home

RELEASED = Path(__file__).parent / "released"
STORED = [
    pytest.param(path.parent.name, name, expected, id=f"{path.parent.name}-{name}")
    for path in sorted(RELEASED.glob("*/expected.json"))
    for name, expected in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize("release, name, expected", STORED)
def test_drafters_calibrations_and_cost_tables(tiny, release, name, expected):
    shutil.copytree(RELEASED / release, home())
    drafter = opened(name, tiny)
    assert replace(drafter.calibration, fits=[]) == CALIBRATION

    draft = drafted(drafter, tiny)
    assert draft["tokens"] == expected["tokens"]
    assert draft["probs"] == [pytest.approx(q, abs=1e-4) for q in expected["probs"]]
    assert draft["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)

    times = [seconds(profile.read_table(path)) for path in home().glob("costs/*.json")]
    assert pytest.approx(expected["seconds"]) in times


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_scheduler_does_not_go_by_tables_that_timed_other_code(tiny, monkeypatch, release):
    shutil.copytree(RELEASED / release, home())
    old = [profile.read_table(path) for path in home().glob("costs/*.json")]
    monkeypatch.setattr(profile, "describe_hardware", lambda device: "a fixture")
    assert profile.cost_table(tiny, opened("dspark", tiny)) not in old


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_plan_is_followed_unless_its_format_is_unknown(tiny, monkeypatch, release):
    def stop(preparation, plan):
        raise InterruptedError(f"{plan.responses} responses, {plan.steps} steps")

    shutil.copytree(RELEASED / release, home())
    monkeypatch.setattr(prepare._Preparation, "_train_as_planned", stop)
    with pytest.raises(InterruptedError, match="48 responses, 11 steps"):
        prepare.prepare(tiny, ["dflash"], minutes=20)
    path = trained_folder("dflash", tiny).with_name("plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(DSparkError, match="format 99"):
        prepare.prepare(tiny, ["dflash"])
