"""Write this release's fixture. See README.md."""

import json
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from dspark_mini import __version__, load_drafter, load_target, prepare
from dspark_mini.calibration import Calibration, Fit
from dspark_mini.drafters.checkpoint import blank_model, save_calibration, save_model
from dspark_mini.drafters.finding import trained_folder
from dspark_mini.drafters.heads import MarkovHead
from dspark_mini.drafters.lookup import LookupDrafter, LookupHead
from dspark_mini.drafters.lookup_file import LOOKUP, LOOKUP_CALIBRATION, save_lookup
from dspark_mini.engine import profile
from dspark_mini.sampling import Sampler
from dspark_mini.storage import home, require_unused
from dspark_mini.training.features import make_example
from dspark_mini.training.loop import train
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.responses import Response
from dspark_mini.training.start import draft_config, new_model

CONTEXT = [3, 1, 4, 1, 5, 9, 2, 6]
RECIPE = replace(SMALL_BUDGET, layers=1, rank=4, batch_size=1, anchors=4, learning_rate=0.03)
CALIBRATION = Calibration([0.5, 1.5, 2.0], [0.7, 0.6, 0.4], [[0.8, 0.3, 0.1]])
FITS = [Fit(t, [0.9, 1.1, t], [0.2, t, 0.4], [-t, 0.1, 0.3]) for t in (0.7, 1.5)]


class OwnHead(MarkovHead):
    def step(self, code, hidden, state):
        return 3 * self.markov_w2(code), None


def with_own_head(model):
    size = model.target.config.vocab_size
    model.markov_head = OwnHead(size, size, 4, model.config.stack.hidden_size)
    nn.init.normal_(model.markov_head.markov_w2.weight)
    return model


def opened(name, target):
    """A fixture's drafter: a folder at the top of ``DSPARK_HOME``, or else a kind."""
    place = home() / name if (home() / name).is_dir() else name
    return load_drafter(place, target, with_own_head if name == "own-head" else None)


def drafted(drafter, target):
    """What a drafter makes of ``CONTEXT``."""
    cache = drafter.new_cache(16, 1)
    drafter.observe(cache, target.read(CONTEXT[:-1], None, drafter.feature_layers))
    draft = drafter.draft(cache, {0: CONTEXT}, Sampler(1, seed=0))
    logits = drafter.calibration.logits(draft.confidence_logits, draft.probs, Sampler(1))
    values = {"tokens": draft.tokens, "probs": draft.probs, "confidence": logits.sigmoid()}
    return {key: tensor[0].tolist() for key, tensor in values.items()}


def seconds(costs):
    return [float(costs.seconds(n, 3, n)) for n in (1, 2, 5)]


def trained(kind, target):
    config = draft_config(kind, target, RECIPE, 3)
    response = Response(CONTEXT, [7, 9, 11] * 6)
    examples = [make_example(target, response, config.feature_layers, 0.7)]
    model = new_model(config, target, RECIPE, examples, torch.arange(1, 17, 2))
    train(model, examples, RECIPE, 5)
    return model


def write(target):
    calibration, plain = replace(CALIBRATION, fits=FITS), draft_config("dflash", target, RECIPE, 3)
    models = {trained_folder(kind, target): trained(kind, target) for kind in ("dspark", "eagle3")}
    models[home() / "own-head"] = with_own_head(blank_model(plain, target))
    models[home() / "causal"] = blank_model(replace(plain, causal_layers=(0,)), target)
    for folder, model in models.items():
        save_model(model, folder)
        save_calibration(calibration, folder, {})

    folder, head = trained_folder("dspark", target), LookupHead(target.config.hidden_size, 4)
    save_lookup(LookupDrafter(opened("dspark", target), head), folder / LOOKUP)
    save_calibration(calibration, folder, {}, LOOKUP_CALIBRATION)
    preparation = prepare._Preparation(target, ["dspark"], folder.parent, home(), 20)
    preparation._saved(prepare.Plan(responses=48, steps=11))

    profile.describe_hardware, profile.BATCH_SIZES = lambda device: "a fixture", (1, 2)
    expected = {}
    for name in ["dspark-lookup", *(folder.name for folder in models)]:
        costs = profile.replace_table(target, drafter := opened(name, target), even_if_busy=True)
        expected[name] = drafted(drafter, target) | {"seconds": seconds(costs)}
    (home() / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.environ["DSPARK_HOME"] = str(Path(__file__).parent / __version__)
    require_unused(home())
    torch.manual_seed(0)
    write(load_target(Path(__file__).parents[1] / "parity" / "target", "cpu", "float32"))
