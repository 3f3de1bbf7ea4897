"""Drafters for qwen3-mini that are as unlike ours as other people's may be: ``make test-foreign``.

They have random weights, other formats, other feature layers and other block sizes, and no
calibration, lookup head or training record.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from dspark_mini import load_target
from dspark_mini.drafters.checkpoint import blank_model, export_model
from dspark_mini.drafters.config import DraftConfig

HEADS = {"head": "vanilla", "rank": 16, "confidence": True}
#: Each kind's format, and its settings.
DRAFTERS = {
    "dspark": ("speculators", HEADS | {"feature_layers": (0, 2), "block_size": 4}),
    "dflash": ("deepspec", {"feature_layers": (1, 2, 3, 4), "block_size": 8}),
    "eagle3": ("deepspec", {"feature_layers": (0, 1, 2, 3, 4), "autoregressive": True}),
}


def write_drafters(folder):
    """Write a subfolder for each kind, as ``DSPARK_DRAFTERS`` wants."""
    target = load_target("qwen3-mini", "cpu", "float32")
    for kind, (format, settings) in DRAFTERS.items():
        config = DraftConfig.for_target(target.config, layers=1, **settings)
        if format == "speculators":
            config = replace(config, causal_layers=(0,), anchor_predicts=False)
        export_model(blank_model(config, target), folder / kind, format)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.foreign", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    write_drafters(parser.parse_args().folder)
