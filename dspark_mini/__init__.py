"""DSpark, a lossless speculative decoder, small enough to read.

Shapes use ``B`` for requests, ``T`` for context tokens, ``K`` for draft positions, ``N`` for the
tokens of a flat batch, ``D`` for width, ``V`` for the vocabulary and ``S`` for the draft
vocabulary.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dspark_mini.completion import Completion
    from dspark_mini.drafters.loading import load_drafter
    from dspark_mini.engine.engine import Engine
    from dspark_mini.errors import DSparkError
    from dspark_mini.evaluation.compare import compare
    from dspark_mini.model.loading import load_target

__version__ = "0.3.0"
__all__ = ["Completion", "DSparkError", "Engine", "compare", "load_drafter", "load_target"]

_MODULES = {
    "Completion": "completion",
    "DSparkError": "errors",
    "Engine": "engine.engine",
    "compare": "evaluation.compare",
    "load_drafter": "drafters.loading",
    "load_target": "model.loading",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that ``dspark --help`` does not wait for PyTorch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
