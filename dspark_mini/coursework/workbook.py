"""One notebook's answers: checking them aloud, and deciding whose code the cells below run."""

import inspect
import sys
from functools import wraps
from typing import Any

from dspark_mini.coursework import TASKS, Task, Verdict
from dspark_mini.coursework.compare import describe_error
from dspark_mini.coursework.source import same_text
from dspark_mini.errors import DSparkError

BOOK, YOURS, WRONG, LIBRARY = "the book's", "your", "your wrong", "the library's"


class Workbook:
    """The checks of one notebook.

    Attributes:
        answers: What was last handed to :meth:`use` for each assignment, as it was written.
        authors: Whose code is running for each assignment.
    """

    def __init__(self) -> None:
        self.answers: dict[str, Any] = {}
        self.authors: dict[str, str] = {}
        self._running: dict[str, Any] = {}
        self._scope: dict[str, Any] = {}  # the globals of the library's stand-ins

    def grade(self, name: str, answer: Any) -> Verdict:
        """Try an answer on generated inputs, and say how it did. This never stops the notebook."""
        verdict = _task(name).grade(answer)
        if verdict.status == "unanswered":
            print(f"{name}: not attempted yet.")
        elif verdict:
            print(f"{name}: correct.")
        else:
            print(f"{name}: not yet. {verdict.message}")
        return verdict

    def use(self, name: str, answer: Any) -> Any:
        """Grade an assignment, and return the code that the cells below should run.

        That is the answer, even a wrong one, since seeing what it does is the lesson. The library
        stands in for one that is missing or cannot run, and calls the reader's earlier answers.
        """
        if name in self._running and answer is self._running[name]:  # the check was run twice
            answer = self.answers[name]
        task, verdict = _task(name), self.grade(name, answer)
        if verdict.status in ("unanswered", "broken"):
            author, code = LIBRARY, self._stand_in(task)
        elif verdict and same_text(answer, task.reference):
            author, code = BOOK, answer
        else:
            author, code = YOURS if verdict else WRONG, self._guarded(task, answer)
        self.answers[name], self.authors[name] = answer, author
        self._running[name] = self._scope[name] = code
        print(f"The cells below run {author} code.")
        return code

    def expect(self, holds: Any, claim: str) -> None:
        """Test a claim of the text. If the reader's code is running, a failure is only reported."""
        if holds:
            return
        message = f"This should hold, and does not: {claim}"
        if not {YOURS, WRONG} & set(self.authors.values()):
            raise AssertionError(message)
        print(f"{message} {self.whose_code()}")

    def whose_code(self) -> str:
        """A sentence that names the author of each assignment. Empty if none has been touched."""
        if set(self.authors.values()) <= {BOOK}:
            return ""
        names: dict[str, list[str]] = {}
        for name, author in self.authors.items():
            names.setdefault(author, []).append(name)
        parts = [f"{author} {', '.join(names[author])}" for author in names]
        return f"This notebook is running {'; '.join(parts)}."

    def _stand_in(self, task: Task) -> Any:
        """The library's definition, made afresh so that it calls what this notebook is running."""
        self._scope.update(vars(sys.modules[task.reference.__module__]) | self._running)
        exec(inspect.getsource(task.reference), self._scope)
        return self._scope[task.name]

    def _guarded(self, task: Task, answer: Any) -> Any:
        """An answer that hands over to the library if it raises, as on a GPU that it forgot."""
        library = self._stand_in(task)

        def guard(name: str, function: Any) -> Any:
            spare = getattr(library, name) if inspect.isclass(library) else library
            failed = False

            @wraps(function)
            def guarded(*arguments: Any, **named: Any) -> Any:
                nonlocal failed
                if not failed:
                    try:
                        return function(*arguments, **named)
                    except Exception as error:
                        failed, self.authors[task.name] = True, LIBRARY
                        print(f"{task.name}: {describe_error(error)}")
                        print(f"From here on, the cells run {LIBRARY} code.")
                return spare(*arguments, **named)

            return guarded

        return task.adapted(answer, guard)


def _task(name: str) -> Task:
    if name not in TASKS:
        raise DSparkError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.")
    return TASKS[name]
