"""Write the fixture of whichever release is on ``PYTHONPATH``. See README.md."""

import json
import os
from dataclasses import replace
from pathlib import Path

import torch

from dspark_mini import __version__, load_drafter, load_target
from dspark_mini.calibration import Calibration
from dspark_mini.drafters import loading
from dspark_mini.drafters.checkpoint import save_calibration, save_model
from dspark_mini.engine import profile
from dspark_mini.sampling import Sampler
from dspark_mini.training.features import make_example
from dspark_mini.training.loop import train
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.responses import Response
from dspark_mini.training.start import draft_config, new_model

HOME, CONTEXT = Path(__file__).parent / __version__, [3, 1, 4, 1, 5, 9, 2, 6]
os.environ["DSPARK_HOME"] = str(HOME)
profile.describe_hardware, profile.BATCH_SIZES = lambda device: "a fixture", (1, 2)
target = load_target(Path(__file__).parents[1] / "parity" / "target", "cpu", "float32")
recipe = replace(SMALL_BUDGET, layers=1, rank=4, batch_size=1, anchors=4, learning_rate=0.03)
prompt, expected = type("Ids", (), {"text": CONTEXT, "content": CONTEXT}), {}

for kind in [kind for kind in loading.TRAINED if kind != "dflash"]:
    config, folder = draft_config(kind, target, recipe, 3), loading.trained_folder(kind, target)
    examples = [make_example(target, Response(prompt, [7, 9, 11] * 6), config.feature_layers, 0.7)]
    model = new_model(config, target, recipe, examples, torch.arange(1, 17, 2))
    train(model, examples, recipe, 5)
    save_model(model, folder, {"steps": 5})
    save_calibration(Calibration([0.5, 1.5, 2.0], [0.7, 0.6, 0.4], [[0.8, 0.3, 0.1]]), folder, {})

    drafter = load_drafter(kind, target)
    costs = profile.cost_table(target, drafter)
    cache = drafter.new_cache(16, 1)
    drafter.observe(cache, target.read(CONTEXT[:-1], None, drafter.feature_layers))
    draft = drafter.draft(cache, {0: CONTEXT}, Sampler(1, seed=0))
    expected[kind] = {
        "tokens": draft.tokens[0].tolist(),
        "probs": draft.probs[0].tolist(),
        "confidence": draft.confidence()[0].tolist(),
        "seconds": [float(costs.seconds(n, 3, n)) for n in (1, 2, 5)],
    }

if __version__ != "0.1.0":  # which had no plans
    from dspark_mini import prepare

    prepare.measure_plan = lambda *args: prepare.Plan(responses=48, steps=11)
    prepare._saved_plan(folder.parent / "plan.json", target, ["dspark"], 20)
(HOME / "expected.json").write_text(json.dumps(expected) + "\n")
