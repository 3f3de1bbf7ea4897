"""A piece of code for the reader to write, and its grading."""

import inspect
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from dspark_mini.coursework.compare import Mismatch, agree, describe_error
from dspark_mini.coursework.forms import Form, leading_tensor
from dspark_mini.coursework.source import blanked, exercise_stub, functions
from dspark_mini.errors import require_integer

#: Tries an answer on one input, and raises :class:`Mismatch` if it is wrong. It is given a source
#: of randomness and a size from 1 to 4.
Trial = Callable[[Any, np.random.Generator, int], None]

HANDOUT = tomllib.loads(Path(__file__).with_name("handout.toml").read_text(encoding="utf-8"))
TASKS: dict[str, "Task"] = {}


@dataclass(frozen=True)
class Verdict:
    """How an answer did. It is true if the answer passed.

    Attributes:
        status: A ``"wrong"`` answer gives wrong values. A ``"broken"`` one raises an error, or
            returns something that no caller could use.
        message: For those two, the smallest input that failed, what was expected and what came.
    """

    status: Literal["passed", "wrong", "broken", "unanswered"]
    message: str = ""

    def __bool__(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True)
class Task:
    """An assignment, which is one of the library's definitions, or a chapter's coding exercise.

    Attributes:
        name: The name of the function or class to write.
        chapter: Where it is set.
        points: What it is worth.
        stub: The source that the reader starts from.
        hints: Markdown, from the gentlest to the strongest.
        reference: A right answer.
        trial: Tries an answer on one generated input.
        origin: An assignment's dotted name in the library. An exercise has none.
        needs: The assignments that it may call.
        returns: What the result of the function, or of each method, is converted to.
        cases: How many inputs the chapter's check tries.
    """

    name: str
    chapter: int
    points: int
    stub: str = field(repr=False)
    hints: Sequence[str] = field(repr=False)
    reference: Any = field(repr=False)
    trial: Trial = field(repr=False)
    origin: str | None = None
    needs: Sequence[str] = ()
    returns: Mapping[str, Form] = field(default_factory=dict, repr=False)
    cases: int = 24

    @property
    def check(self) -> str:
        """The source of the cell that follows the answer."""
        if self.origin:
            return f'{self.name} = lab.use("{self.name}", {self.name})'
        return f'lab.grade("{self.name}", {self.name});'

    def grade(self, answer: Any, seed: int = 0, cases: int | None = None) -> Verdict:
        """Try an answer on inputs made from ``seed``, smallest first. It prints nothing.

        Meanwhile the answer calls the library's versions of what it ``needs``, so that a mistake
        in one assignment is not charged to another.
        """
        cases = self.cases if cases is None else cases
        require_integer("cases", cases, 4)
        if answer is None:
            return Verdict("unanswered")
        rng, verdict = np.random.default_rng(seed), Verdict("passed")
        with self._isolated(answer), torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            for case in range(cases):
                try:
                    self.trial(self.adapted(answer), rng, 1 + 4 * case // cases)
                except NotImplementedError:
                    return Verdict("unanswered")
                except Mismatch as mismatch:
                    if not mismatch.usable:
                        return Verdict("broken", str(mismatch))
                    verdict = Verdict("wrong", verdict.message or str(mismatch))
                except Exception as error:  # as when a class lacks a part that the trial reads
                    return Verdict("broken", describe_error(error))
        return verdict

    def adapted(self, answer: Any, guard: Callable[[str, Any], Any] = lambda name, f: f) -> Any:
        """An answer that returns what the library does, be its own result a tensor, array or list.

        ``guard`` is given the name and the converted version of each function, to wrap it again.
        """
        if not inspect.isclass(self.reference):
            return guard(self.name, self._converting(answer, self.returns.get(self.name)))
        methods = {
            name: guard(name, self._converting(getattr(answer, name), form))
            for name, form in self.returns.items()
        }
        return type(answer.__name__, (answer,), methods | {"__module__": answer.__module__})

    @contextmanager
    def _isolated(self, answer: Any) -> Iterator[None]:
        scopes = [function.__globals__ for function in functions(answer)]
        own = [(scope, n, scope[n]) for scope in scopes for n in self.needs if n in scope]
        for scope, name, _ in own:
            scope[name] = TASKS[name].reference
        try:
            yield
        finally:
            for scope, name, code in own:
                scope[name] = code

    def _converting(self, function: Any, form: Form | None) -> Any:
        @wraps(function)
        def converted(*arguments: Any, **named: Any) -> Any:
            result = function(*arguments, **named)
            if result is None:
                raise TypeError("it returned None") if self.origin else NotImplementedError
            return form(result, leading_tensor([*arguments, *named.values()])) if form else result

        return converted


def assignment(
    reference: Any, returns: Form | Mapping[str, Form], cases: int = 24
) -> Callable[[Trial], Trial]:
    """Set a definition of the library, with the decorated trial and its text in the handout."""

    def register(trial: Trial) -> Trial:
        name = reference.__name__
        text = HANDOUT[name]
        TASKS[name] = Task(
            name,
            text["chapter"],
            text["points"],
            blanked(reference, text.get("methods") or {name: text["specification"]}),
            tuple(text["hints"]),
            reference,
            trial,
            origin=f"{reference.__module__}.{name}",
            needs=tuple(text.get("needs", ())),
            returns=returns if isinstance(returns, Mapping) else {name: returns},
            cases=cases,
        )
        return trial

    return register


def exercise[F: Callable[..., Any]](
    chapter: int,
    inputs: Callable[[np.random.Generator, int], tuple[Any, ...]] | None = None,
    trial: Trial | None = None,
    hints: Sequence[str] = (),
    needs: Sequence[str] = (),
    points: int = 2,
) -> Callable[[F], F]:
    """Set the decorated function as an exercise. Its docstring is the specification.

    Give ``inputs``, which makes arguments from a generator and a size, if an answer must return
    what this solution does. Give a ``trial`` if there are many right results.
    """

    def register(solution: F) -> F:
        def same_result(answer: Any, rng: np.random.Generator, size: int) -> None:
            agree(answer, solution, *(inputs(rng, size) if inputs else ()))

        name, stub = solution.__name__, exercise_stub(solution)
        TASKS[name] = Task(
            name, chapter, points, stub, hints, solution, trial or same_result, needs=needs
        )
        return solution

    return register
