"""What a statement in the user's source does to the program: it ends it, or it catches a failure and goes on."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from zeroscope.origins import is_users
from zeroscope.syntax.running import ancestors, running_node, running_statements
from zeroscope.syntax.tree import name_of

_EXITS = ("exit", "quit", "_exit", "skip", "xfail")
_LAST_WORDS = ("print", "log", "warn", "info", "error", "critical", "write", "destroy", "cleanup", "barrier")
_LONGEST_TRIAL = 6
"""Statements in a `try` that tests for a GPU. A longer one, whose handler only prints, guards the training itself."""


def scope_of(node: ast.AST) -> str:
    return next((parent.name for parent, _ in ancestors(node) if isinstance(parent, ast.FunctionDef)), "<module>")


def statements_before(node: Any) -> list[ast.stmt]:
    """Those in its own block."""
    blocks = [getattr(node.parent, name, None) for name in ("body", "orelse", "finalbody")]
    return next((block[: block.index(node)] for block in blocks if isinstance(block, list) and node in block), [])


def running_stack(frame: FrameType | None) -> list[tuple[FrameType, Any]]:
    """The program's frames, innermost first, each with the expression or statement that it is at."""
    stack = []
    while frame is not None:
        in_program = is_users(frame.f_code.co_filename)
        if in_program and (node := running_node(frame) or next(iter(running_statements(frame)), None)):
            stack.append((frame, node))
        frame = frame.f_back
    return stack


def stops(statement: ast.AST) -> bool:
    """It ends the program."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return name_of(statement.value.func) in _EXITS or ast.unparse(statement.value.func).endswith("parser.error")
    return isinstance(statement, ast.Raise) or (isinstance(statement, ast.Return) and scope_of(statement) == "main")


def _works(node: ast.AST | None) -> bool:
    """It is a call of something other than a message or a clean-up."""
    return isinstance(node, ast.Call) and not any(word in ast.unparse(node.func).lower() for word in _LAST_WORDS)


def gives_up(statement: Any) -> bool:
    """It ends the program, and not after a path of its own, as `train_on_cpu(); return` does."""
    if not stops(statement) or isinstance(statement, ast.Raise):
        return stops(statement)
    status = statement.value if isinstance(statement, ast.Return) else next(iter(statement.value.args), None)
    if isinstance(status, ast.JoinedStr) or (isinstance(status, ast.Constant) and status.value):
        return True
    return not any(
        map(_works, [status, *(getattr(earlier, "value", None) for earlier in statements_before(statement))])
    )


def _tries_around(node: ast.AST) -> Iterator[ast.Try]:
    return (parent for parent, child in ancestors(node) if isinstance(parent, ast.Try) and child in parent.body)


def is_caught(node: ast.AST) -> bool:
    return any(block.handlers for block in _tries_around(node))


def _takes(handler: ast.ExceptHandler, classes: Collection[str]) -> bool:
    return handler.type is None or any(
        name_of(kind) in classes for kind in getattr(handler.type, "elts", [handler.type])
    )


def _is_trial(block: ast.Try) -> bool:
    inside = [node for statement in block.body for node in ast.walk(statement) if isinstance(node, ast.stmt)]
    return len(inside) <= _LONGEST_TRIAL and not any(isinstance(node, ast.For | ast.While) for node in inside)


def falls_back(nodes: list[Any], classes: Collection[str] | None = None) -> bool:
    """Whether the program goes on without a GPU after an exception at the first node, which the others called.

    `classes` names the exception's class and its bases. Without it, the answer is for an exception of any class.
    """
    for node in nodes:
        for block in _tries_around(node):
            for handler in [candidate for candidate in block.handlers if classes is None or _takes(candidate, classes)]:
                last, texts = (
                    handler.body[-1],
                    [part.value for part in ast.walk(handler) if isinstance(part, ast.Constant)],
                )
                is_for_cpu = "cpu" in texts or "gloo" in texts or (node is nodes[0] and _is_trial(block))
                if is_for_cpu and not gives_up(last):
                    return True
                if classes is not None:
                    if not isinstance(last, ast.Raise):
                        return False
                    break
    return False
