"""Ends a loop that waits for a made-up value to change, which it never would."""

from __future__ import annotations

import ast
import sys
from functools import cache
from types import CodeType
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import CallerRole, caller_roles
from zeroscope.origins import is_ours
from zeroscope.simulate.dry.limits import CannotSimulate
from zeroscope.syntax.running import ancestors, running_statements
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Kind

_PATIENCE, _MOST_ROUNDS = 3, 5_000
_OTHER_NUMBERS = (0, 2**31 - 1, -1)


def _is_open_ended(node: ast.AST) -> bool:
    return isinstance(node, ast.While) or (isinstance(node, ast.For) and called(node.iter) in ("count", "cycle"))


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(statement, ast.Break | ast.Return) for statement in (*branch.body, *branch.orelse))


@cache
def _decides_the_end(statement: ast.stmt) -> bool | None:
    """Whether the statement's value decides if its loop goes on. None outside an open-ended loop."""
    around = [statement, *(parent for parent, _ in ancestors(statement))]
    scope = next(at for at, node in enumerate(around) if isinstance(node, ast.FunctionDef | ast.Module))
    loop = next((node for node in around[:scope] if isinstance(node, ast.For | ast.While)), None)
    if loop is None or not _is_open_ended(loop):
        return None
    exits = [node for node in ast.walk(loop) if (isinstance(node, ast.If) and _leaves(node)) or node is loop]
    if statement in exits:
        return True
    tests = [node.test for node in exits if isinstance(node, ast.If | ast.While)]
    tested = {name.id for test in tests for name in ast.walk(test) if isinstance(name, ast.Name)}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return any(isinstance(target, ast.Name) and target.id in tested for target in targets)


class Loops:
    """A loop that calls a model is left to run: it trains or generates, and its length decides the memory."""

    def __init__(self, context: Context) -> None:
        self._rounds: dict[tuple[CodeType, int, int], int] = {}
        """How often a running frame has asked at one place since the last call of a module."""
        context.recorder.listen(lambda _: self._rounds.clear(), [Kind.ENTER])

    def vary(self, value: Any) -> Any:
        """The answer to give in place of the made-up `value`."""
        frame: Any = sys._getframe(1)
        while is_ours(path := frame.f_code.co_filename) or caller_roles[path] is CallerRole.DISPATCH:
            frame = frame.f_back
        key = frame.f_code, frame.f_lasti, id(frame)
        rounds = self._rounds[key] = self._rounds.get(key, 0) + 1
        if rounds < _PATIENCE or not (statements := running_statements(frame)):
            return value
        if (decides := _decides_the_end(statements[0])) is None:
            return value
        if rounds > _MOST_ROUNDS:
            raise CannotSimulate("the value that would end this loop")
        if not decides or value is None:
            return value
        if type(value) is bool:
            return value ^ (rounds % _PATIENCE == 0)
        return type(value)(_OTHER_NUMBERS[(rounds - _PATIENCE) % len(_OTHER_NUMBERS)])
