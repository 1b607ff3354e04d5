"""Finds the values that a failed expression named, by looking names up. It runs none of the program's code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from executing import Source


def operands_of(traceback: TracebackType) -> Iterator[Any]:
    """Each `name`, `name.attribute` and `name[index]` inside the expression that a frame was running."""
    frame, node = traceback.tb_frame, Source.executing(traceback).node
    scope = {**frame.f_globals, **frame.f_locals}
    return (_value(part, scope) for part in (ast.walk(node) if node is not None else ()))


def values_in(frame: FrameType) -> Iterator[tuple[Any, str]]:
    """The same for a live frame, each with the attribute that the expression takes of it."""
    node, scope = Source.executing(frame).node, {**frame.f_globals, **frame.f_locals}
    for part in ast.walk(node) if node is not None else ():
        yield _value(part, scope), getattr(getattr(part, "parent", None), "attr", "")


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
