"""What a chapter's setup cell opens: a target, held-out prompts, the checks and the scoreboard."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.display import HTML

from dspark_mini.colab import pick_up, training_once
from dspark_mini.completion import Completion
from dspark_mini.coursework.compare import fault, show
from dspark_mini.coursework.workbook import Workbook
from dspark_mini.drafters.checkpoint import load_model, made_for
from dspark_mini.drafters.finding import shared_folder
from dspark_mini.drafters.loading import TRAINED, available_drafters, drafter_folder
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.speed import PLAIN
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.loading import DEFAULT_TARGETS, load_target
from dspark_mini.model.target import Target
from dspark_mini.prepare import prepare
from dspark_mini.prompts import Prompt, Split, shipped_prompts
from dspark_mini.scoreboard import Loop, scoreboard
from dspark_mini.storage import DATA
from dspark_mini.training.responses import Response, gather_responses
from dspark_mini.viz.interactive import fold_solutions
from dspark_mini.viz.plots import show_table

SHARED = "DSPARK_DRAFTERS"


class Lab(Workbook):
    """Loads a target, as :func:`~dspark_mini.load_target` does, and says which.

    Args:
        target: Its name, or ``"default"``.
        drafters: Somebody else's drafter, or a folder of them, to use in place of ours: a folder
            or a hub id. It becomes ``DSPARK_DRAFTERS``.

    Attributes:
        target: The target.
        measured: The label for anything measured in this lab.
    """

    _named = ""  # the drafters of the last lab, which running the setup cell again must undo

    def __init__(self, target: str | None = None, drafters: str = "") -> None:
        super().__init__()
        fold_solutions()
        target = None if target == "default" else target
        self._chosen, self._shipped = bool(target or os.environ.get("DSPARK_TARGET")), True
        self._open(target)
        if os.environ.get(SHARED) == Lab._named:
            del os.environ[SHARED]
        if drafters := drafters.strip():
            os.environ[SHARED] = Lab._named = drafters
            self._check_shared(drafters)

    def _open(self, target: str | None) -> None:
        self.target = load_target(target)
        name, hardware = Path(self.target.name).name, describe_hardware(self.target.device)
        self.measured = f"Measured on {name} in {dtype_name(self.target.dtype)} ({hardware})."
        print(f"Target: {name}, {dtype_name(self.target.dtype)}, on {hardware}")

    def _check_shared(self, source: str) -> None:
        """Refuse now what would otherwise be passed over in favour of training."""
        folders = {kind: folder for kind in TRAINED if (folder := shared_folder(kind))}
        if not folders:
            raise DSparkError(f"{source} is no drafter, and has no {', '.join(TRAINED)} folder.")
        for folder in folders.values():
            load_model(folder, self.target)
        self._chosen = True
        print(f"From {source}: {', '.join(folders)}")

    def prepare(self, *kinds: str, minutes: float | None = None, rebuild: bool = False) -> None:
        """Train those of these drafters that the target lacks. Shipped targets lack none.

        An archive of drafters beside the notebook is used first. On Colab, it offers to keep what
        it trains. With ``rebuild``, the chapter writes out DFlash's pass as the paper has it, so
        it cannot use somebody else's DFlash that works differently.
        """
        folder = shared_folder("dflash") if rebuild else None
        theirs = folder and made_for(folder, self.target) and load_model(folder, self.target)
        if theirs and (settings := theirs.config.unpackable()):
            source = os.environ.pop(SHARED)
            print(f"This chapter does without {source}: its DFlash has {settings}, unlike ours.")
        with training_once(self.target, kinds):
            prepare(self.target, kinds, minutes)
        self._shipped &= all(drafter_folder(k, self.target).is_relative_to(DATA) for k in kinds)

    def without_training(self) -> Target:
        """The target for a page that never trains.

        If it is only the default, and has no drafter yet, smollm2-135m takes its place. One that
        the reader chose stays, and may have just n-gram lookup.
        """
        if available_drafters(self.target) == ["ngram"]:
            pick_up(self.target)
        if available_drafters(self.target) == ["ngram"]:
            print(f"{self.target.name} has no drafter on this machine, and this page trains none.")
            if self._chosen:
                print("It uses n-gram lookup. The target smollm2-135m has trained drafters.")
            else:
                print("It uses another target, whose drafters ship with the book.")
                self._open(DEFAULT_TARGETS["cpu"])
        return self.target

    def expect(self, holds: Any, claim: str) -> None:
        """Test a claim of the text, which was written for the book's code and drafters.

        With the reader's code or with other drafters, a failure is only reported.
        """
        if holds or self._shipped:
            super().expect(holds, claim)
        else:
            text = f"This holds with the book's drafters, and not here: {claim}"
            print(f"{text} {self.whose_code()}".strip())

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
        self,
        drafters: Mapping[str, Drafter | Engine],
        loops: Mapping[str, Loop] | None = None,
        chapter: int = 0,
        rival: str = PLAIN,
    ) -> HTML:
        """Race plain decoding, the drafters and any decode loops, on the same text.

        Args:
            drafters: Each verifies whole blocks, unless it comes in an engine.
            loops: Decode loops of your own. Like an engine with your own verifier, each samples
                its own text.
            chapter: The decoders of the chapters before this one run too.
            rival: The row that ``drafters`` are compared with, by a paired interval.
        """
        table, note = scoreboard(self.target, drafters, loops or {}, chapter, rival)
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
