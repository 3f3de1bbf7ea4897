"""What the decode loop and the engine ask of a drafter."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

from torch import Tensor

from dspark_mini.calibration import Calibration
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class Drafter:
    """Anything that guesses tokens. A subclass needs only :meth:`draft`: the rest has defaults.

    What it remembers of a request belongs in its cache, so that one drafter can serve many runs.

    Attributes:
        block_size: The most tokens that it guesses in a round.
        feature_layers: The target layers whose features it wants to observe.
        target: The target that it was made for, or ``None`` if any will do.
        calibration: What the engine applies to its confidence, if anything.
        ends_at_stop: Whether to submit nothing after a drafted stop token.
    """

    block_size: int = 7
    feature_layers: tuple[int, ...] = ()
    target: Target | None = None
    calibration: Calibration | None = None
    ends_at_stop: bool = False

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess how each of ``{row: committed tokens}`` goes on, by up to ``block_size`` tokens.

        The last token of a sequence is its anchor, which the target has not read yet. Draw guesses
        with ``sampler.draw``, and report the distributions that they were really drawn from.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a draft method.")

    def new_cache(self, capacity: int, rows: int) -> Any:
        """Working memory for ``rows`` requests of up to ``capacity`` tokens. By default, none."""

    def observe(self, cache: Any, output: TargetOutput) -> None:
        """Take note of a target pass. It includes guesses that will turn out to be rejected.

        The engine holds back prompts and plain rounds until the next draft, and may join them.
        """

    def forget(self, cache: Any, row: int) -> None:
        """A request has finished, and another may get its row. Drop what the cache knows of it."""

    def columns(self, tokens: Tensor) -> Tensor:
        """Where ``tokens [...]`` are in the distributions that it draws from: by default, by id."""
        return tokens

    def shapes(self) -> dict[str, Any]:
        """What its speed depends on besides its class and block size. It picks the cost table."""
        return {}

    def shortened(self, slots: int) -> Self:
        """The same drafter, sharing its weights, with a block of only ``slots``."""
        require_integer("slots", slots, 1, self.block_size)
        twin = copy(self)
        twin.block_size = slots
        twin.calibration = self.calibration and self.calibration.first(slots)
        return twin

    def calibrated(self, calibration: Calibration | None) -> Self:
        """The same drafter, sharing its weights, with another calibration or with none."""
        if calibration is not None and len(calibration.rates) != self.block_size:
            raise DSparkError(f"The calibration is not for a block of {self.block_size}.")
        twin = copy(self)
        twin.calibration = calibration
        return twin


def checked_drafter(drafter: Any, target: Target) -> Drafter:
    """A drafter that suits ``target``. Any other object with a ``draft`` gets the defaults."""
    if not isinstance(drafter, Drafter):
        members = {name: getattr(drafter, name) for name in dir(drafter) if name[:2] != "__"}
        if "draft" not in members:
            raise DSparkError(f"{drafter!r} is not a drafter: make one with load_drafter.")
        if shorten := members.get("shortened"):
            members["shortened"] = lambda slots: checked_drafter(shorten(slots), target)
        drafter = type(type(drafter).__name__, (Drafter,), {})()
        vars(drafter).update(members)
    require_integer("A drafter's block_size", drafter.block_size, 1, 64)
    made_for = drafter.target or target
    if made_for is not target and _signature(made_for) != _signature(target):
        raise DSparkError(f"The drafter was loaded for another target, {made_for}.")
    return drafter


def _signature(target: Target) -> tuple[object, ...]:
    return target.identity, target.dtype, target.device
