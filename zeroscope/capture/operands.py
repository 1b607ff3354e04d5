"""Finds the values that a failed expression named, by looking names up. It runs none of the program's code."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from itertools import islice
from types import TracebackType
from typing import Any


def operands_of(traceback: TracebackType) -> Iterator[Any]:
    """Each `name`, `name.attribute` and `name[index]` inside the expression that a frame was running."""
    frame = traceback.tb_frame
    span = next(islice(frame.f_code.co_positions(), traceback.tb_lasti // 2, None), None)
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return
    scope = {**frame.f_globals, **frame.f_locals}
    for node in ast.walk(tree):
        # Only the end counts: a method's call on a line of its own is placed from the method's name.
        if (
            span
            and isinstance(node, (ast.expr, ast.AugAssign))
            and (node.end_lineno, node.end_col_offset) == span[1::2]
        ):
            yield from (_value(part, scope) for part in ast.walk(node))
            return


def _value(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute):
        return _member(_value(node.value, scope), node.attr)
    if isinstance(node, ast.Subscript):
        owner, index = _value(node.value, scope), _value(node.slice, scope)
        if type(owner) in (list, tuple) and isinstance(index, int):
            return owner[index] if -len(owner) <= index < len(owner) else None
        if isinstance(index, (int, str)):
            return dict.get(owner, index) if isinstance(owner, dict) else _member(owner, str(index))
    return None


def _member(owner: Any, name: str) -> Any:
    members = getattr(owner, "__dict__", {})
    tables = (members, members.get("_parameters"), members.get("_modules"), members.get("_buffers"))
    return next((dict.get(table, name) for table in tables if isinstance(table, dict) and name in table), None)
