"""An answer as text: its stub, the functions that it is made of, and whether it was edited."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any


def functions(code: Any) -> list[Callable[..., Any]]:
    """A function without its decorators, or the methods that a class defines."""
    members = vars(code).values() if inspect.isclass(code) else [code]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


def same_text(answer: Any, reference: Any) -> bool:
    """Whether an answer is an unedited copy of the reference."""
    try:
        one, other = ([*map(inspect.getsource, functions(code))] for code in (answer, reference))
    except OSError:  # it was not made from a file or a cell
        return False
    return [text.strip() for text in one] == [text.strip() for text in other]


def blanked(code: Any, specifications: Mapping[str, str]) -> str:
    """The source of ``code``, with a specification in place of the body of each named function."""
    source = inspect.getsource(code)
    lines = source.splitlines()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        if node.name in specifications:
            first = node.body[0]
            kept = first.end_lineno if ast.get_docstring(node) else first.lineno - 1
            body = textwrap.indent(specifications[node.name].strip(), "# ")
            body += "\nraise NotImplementedError  # your code here"
            lines[kept : node.end_lineno] = [textwrap.indent(body, " " * first.col_offset)]
    return "\n".join(lines)


def exercise_stub(solution: Callable[..., Any]) -> str:
    """A function with the name, arguments and docstring of ``solution``, and no body."""
    text = inspect.getdoc(solution) or ""
    docstring = f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'
    body = textwrap.indent(f"{docstring}\nreturn None  # your code here", "    ")
    return f"def {solution.__name__}({', '.join(inspect.signature(solution).parameters)}):\n{body}"
