"""Parsed source, and the way from a position in it to the expression that ran there."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from zeroscope.trace.catalog import Frame

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
"""The names of their frames."""
_RUNNING = (ast.Call, ast.Attribute, ast.Subscript, ast.BinOp)
_FILE = "<parsed by zeroscope>"
_QUIET = ("ignore", None, Warning, re.compile(_FILE), 0)


class Tree:
    def __init__(self, root: ast.Module) -> None:
        self.root = root
        self.parents: dict[ast.AST, ast.AST] = {}
        self.functions: dict[str, list[Function]] = {}
        self.reads: dict[str, list[ast.Name | ast.Attribute]] = {}
        """By the variable's name, or by a dot and the attribute's."""
        self._assignments: dict[str, list[ast.expr]] = {}
        self._ends: dict[tuple[int | None, int | None], list[ast.expr]] = {}
        for node in ast.walk(root):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self.reads.setdefault(node.id if isinstance(node, ast.Name) else f".{node.attr}", []).append(node)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
                for name in (target.id for target in targets(node) if isinstance(target, ast.Name)):
                    self._assignments.setdefault(name, []).append(node.value)
            elif isinstance(node, _RUNNING):
                self._ends.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
            elif isinstance(node, Function):
                self.functions.setdefault(node.name, []).append(node)

    def ending_at(self, line: int | None, end: int | None, start: int | None = None) -> ast.expr | None:
        """Columns are in bytes. Python moves the start of a method call that spans lines, but never its end."""
        found = self._ends.get((line, end), [])
        return next((node for node in found if node.col_offset == start), found[-1] if found else None)

    def running(self, frame: Frame) -> ast.expr | None:
        """A frame has its first line only, so an expression that goes on is known by its start."""
        start, end = (len(frame.text[:column].encode(errors="replace")) for column in (frame.column, frame.end_column))
        found = self.ending_at(frame.line, end, start)
        if frame.end_column == len(frame.text) and (found is None or found.col_offset != start):
            nodes = (node for ending in self._ends.values() for node in ending if node.end_lineno != frame.line)
            return next((node for node in nodes if (node.lineno, node.col_offset) == (frame.line, start)), found)
        return found

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        while (parent := self.parents.get(node)) is not None:
            yield (node := parent)

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(enclosing for enclosing in (node, *self.above(node)) if isinstance(enclosing, ast.stmt))

    def scope(self, node: ast.AST) -> ast.AST:
        return next((enclosing for enclosing in self.above(node) if isinstance(enclosing, Function)), self.root)

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """The statements that follow this one in its block."""
        for _, field in ast.iter_fields(self.parents[statement]):
            if isinstance(statement, ast.stmt) and isinstance(field, list) and statement in field:
                return field[field.index(statement) + 1 :]
        return []

    def assigned(self, name: ast.Name) -> list[ast.expr]:
        """Every value that the name's function, or else the module, gives to it."""
        for scope in (self.scope(name), self.root):
            if found := [value for value in self._assignments.get(name.id, ()) if self.scope(value) is scope]:
                return found
        return []


def targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def name_of(node: ast.AST) -> str:
    """A variable's name or an attribute's. Empty for any other node."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def called(node: ast.AST | None) -> str:
    """The name of the function or method that a call names."""
    return name_of(node.func) if isinstance(node, ast.Call) else ""


def lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _parse_quietly(source: str) -> ast.Module:
    """Not by `catch_warnings`, after which the program would show anew each warning that it has shown once."""
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return ast.parse(source, _FILE)
    finally:
        filters.remove(_QUIET)


@lru_cache(maxsize=256)
def parse(source: str, first_line: int = 1) -> Tree | None:
    """`source` may be an indented part of a file."""
    indented = source[:1] in (" ", "\t")
    try:
        root = _parse_quietly("if 1:\n" * indented + source)
        return Tree(ast.increment_lineno(root, shift) if (shift := first_line - 1 - indented) else root)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def stored(frame: Frame, sources: dict[str, str]) -> tuple[Tree, ast.expr] | None:
    """The running expression of a frame in a trace: from its file, or else from its line alone."""
    for source, first in ((sources.get(frame.file, ""), 1), (frame.text, frame.line), (f"{frame.text} 0", frame.line)):
        if source and (tree := parse(source, first)) is not None and (node := tree.running(frame)) is not None:
            return tree, node
    return None


def operator_of(node: ast.AST | None) -> str:
    """`view` for a call of it, `MatMult` for `@`, and nothing for any other expression."""
    return type(node.op).__name__ if isinstance(node, ast.BinOp) else called(node)
