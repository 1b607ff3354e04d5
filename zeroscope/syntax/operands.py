"""Finds the values that a failed expression named, by looking names up. It runs none of the program's code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from zeroscope.syntax.running import running_node


def operands_of(traceback: TracebackType, constants: bool = True) -> Iterator[Any]:
    """Each `name`, `name.attribute` and `name[index]` inside the expression that a frame was running."""
    frame, node = traceback.tb_frame, running_node(traceback)
    scope = {**frame.f_globals, **frame.f_locals}
    parts = ast.walk(node) if node is not None else ()
    return (value_of(part, scope) for part in parts if constants or not isinstance(part, ast.Constant))


def values_in(frame: FrameType) -> Iterator[tuple[Any, str]]:
    """The same for a live frame, each with the attribute that the expression takes of it."""
    node, scope = running_node(frame), {**frame.f_globals, **frame.f_locals}
    if node is not None:
        for part in ast.walk(node):
            yield value_of(part, scope), getattr(getattr(part, "parent", None), "attr", "")


def value_of(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute):
        return _member(value_of(node.value, scope), node.attr)
    if isinstance(node, ast.Subscript):
        owner, index = value_of(node.value, scope), value_of(node.slice, scope)
        if type(owner) in (list, tuple) and isinstance(index, int):
            return owner[index] if -len(owner) <= index < len(owner) else None
        if isinstance(index, (int, str)):
            return dict.get(owner, index) if isinstance(owner, dict) else _member(owner, str(index))
    return None


def _member(owner: Any, name: str) -> Any:
    members = getattr(owner, "__dict__", {})
    tables = (members, members.get("_parameters"), members.get("_modules"), members.get("_buffers"))
    return next((dict.get(table, name) for table in tables if isinstance(table, dict) and name in table), None)
