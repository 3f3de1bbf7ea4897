"""Try one answer in a process of its own, so that it cannot spoil the student's other answers.

This contains mistakes. It is no sandbox: the answer can do whatever the marker can.
"""

import __future__

import ast
import linecache
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

MEMORY = 8 * 2**30  #: Bytes. Linux enforces this.
WAITING = 10  #: An answer that only waits is stopped after this many times its processor time.
PASSED = "passed"


class NoMarks(Exception):
    """Its text is a status, a line break, and the details."""


def mark(name, seed, seconds):
    """Raise :class:`NoMarks` unless the program in ``NAME.py`` passes the task of that name."""
    path = Path(f"{name}.py")
    if not path.exists():
        raise NoMarks("unanswered\n")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["dspark_mini.coursework"])  # import torch only once
    reader, writer = processes.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader:
        arguments = (name, path.read_text(encoding="utf-8"), seed, seconds, folder, writer)
        process = processes.Process(target=_report, args=arguments)
        process.start()
        writer.close()
        try:
            result = reader.recv_bytes().decode() if reader.poll(WAITING * seconds) else None
        except EOFError:
            process.join(seconds)
            result = None if process.exitcode == -signal.SIGXCPU else "broken\nIt ended Python."
        finally:
            with suppress(OSError):  # the group holds whatever the answer started
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if result != PASSED:
        raise NoMarks(result or f"out of time\nThe limit is {seconds} s of processor time.")


def _report(name, program, seed, seconds, folder, writer):
    os.setsid()
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_DATA: MEMORY, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # the system's own limit is lower
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    writer.send_bytes(verdict(name, program, seed)[:4000].encode(errors="replace"))


def verdict(name, program, seed):
    """:data:`PASSED`, or the text of a :class:`NoMarks`."""
    from dspark_mini.coursework import TASKS
    from dspark_mini.coursework.source import functions

    task, filename = TASKS[name], f"<your {name}>"
    grade, errors = task.grade, []
    scope = {n: t.reference for n, t in TASKS.items() if t.chapter == task.chapter and n != name}
    scope["__name__"] = "__main__"
    linecache.cache[filename] = (len(program), None, program.splitlines(True), filename)
    try:
        statements = ast.parse(program, filename).body
    except (SyntaxError, ValueError) as error:
        return f"broken\n{error}"
    for statement in statements:
        try:
            module, lazy_annotations = ast.Module([statement], []), __future__.annotations
            exec(compile(module, filename, "exec", lazy_annotations.compiler_flag), scope)
        except Exception as error:  # the student's own trials may use the chapter's variables
            errors.append(f"{type(error).__name__}: {error}")
    if name not in scope:
        return "\n".join(["broken", f"The cell does not define {name}.", *errors])

    reference, ran = {function.__code__ for function in functions(task.reference)}, set()

    def watch(frame, event, argument):
        if frame.f_code.co_filename == filename:
            ran.add("own")
        elif frame.f_code in reference:
            while frame := frame.f_back:
                if frame.f_code.co_filename == filename:
                    ran.add("borrowed")

    sys.settrace(watch)
    result = grade(scope[name], seed, 4 * task.cases)
    sys.settrace(None)
    if result and ran != {"own"}:
        return f"borrowed\nThe library's {name} did the work."
    return PASSED if result else f"{result.status}\n{result.message}"
