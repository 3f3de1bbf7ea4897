"""What a chapter's setup cell opens: a target, held-out prompts, the checks and the scoreboard."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from IPython.display import HTML

from dspark_mini.completion import Completion
from dspark_mini.coursework.compare import fault, show
from dspark_mini.coursework.workbook import Workbook
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.speed import our_decoders, race
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.loading import load_target
from dspark_mini.prepare import prepare
from dspark_mini.prompts import Prompt, Split, shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.training.responses import Response, gather_responses
from dspark_mini.viz.interactive import fold_solutions
from dspark_mini.viz.plots import show_table

#: Decodes a prompt's token ids with a sampler, up to a number of new tokens.
Loop = Callable[[list[int], Sampler, int], Completion]


class Lab(Workbook):
    """Loads a target, as :func:`~dspark_mini.load_target` does, and says which.

    Attributes:
        target: The target.
        measured: The label for anything measured in this lab.
    """

    def __init__(self, target: str | None = None) -> None:
        super().__init__()
        fold_solutions()
        self.target = load_target(target)
        name, hardware = Path(self.target.name).name, describe_hardware(self.target.device)
        self.measured = f"Measured on {name} in {dtype_name(self.target.dtype)} ({hardware})."
        print(f"Target: {name}, {dtype_name(self.target.dtype)}, on {hardware}")

    def prepare(self, *kinds: str, minutes: float | None = None) -> None:
        """Train those of these drafters that the target lacks. Shipped targets lack none."""
        prepare(self.target, kinds, minutes)

    def prompts(self, per_domain: int) -> list[Prompt]:
        """Math, code and chat prompts from the test split, which nothing was trained on."""
        return shipped_prompts("test", per_domain)

    def plain_completions(self, per_domain: int = 3) -> list[Completion]:
        """The target's own 64-token responses to :meth:`prompts`, the same in every chapter."""
        return Engine(self.target).generate(self.prompts(per_domain), 64, seed=0)

    def responses(self, split: Split, count: int) -> list[Response]:
        """Training responses to ``count`` prompts of a split, spread evenly over it."""
        prompts = shipped_prompts(split)
        prompts = prompts[:: max(1, len(prompts) // count)][:count]
        return gather_responses(self.target, prompts)

    def scoreboard(
        self, drafters: Mapping[str, Drafter | Engine], loops: Mapping[str, Loop] | None = None
    ) -> HTML:
        """Race plain decoding, the drafters and any decode loops on the same nine prompts."""

        def decode(loop: Loop, ids: list[int], limit: int, temperature: float, seed: int) -> Any:
            done = loop(ids, Sampler(temperature, seed=seed, device=self.target.device), limit)
            return len(done.token_ids), done.round_lengths

        decoders = our_decoders(self.target, drafters)
        decoders |= {name: partial(decode, loop) for name, loop in (loops or {}).items()}
        table = race(self.target, decoders, self.prompts(3), 96, seed=0)
        speed = "{0.tokens_per_s:.0f} ({0.low:.0f} to {0.high:.0f})".format
        table["tokens/s (95% interval)"] = [speed(row) for row in table.itertuples()]
        table = table[["decoder", "accepted_length", "tokens/s (95% interval)", "speedup"]]
        note = "Nine test prompts, one at a time, up to 96 tokens at temperature 0.7."
        return show_table(table, f"{self.measured} {note} {self.whose_code()}".strip())


def check(answer: Any, expected: Any) -> bool:
    """Say whether a value is the expected one, be it a number, a list, an array or a tensor."""
    if answer is None:
        print("Not attempted yet.")
        return False
    if found := fault(answer, expected):
        print(f"Not yet: expected {show(expected)}, got {show(answer)}. {found[0]}")
        return False
    print("Correct.")
    return True
