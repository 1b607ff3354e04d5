"""The lines of a file that compute with what one expression gave."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from zeroscope.syntax.tree import Function, Tree, called, lines_of, targets

_MOST_LINES = 200
_NUMERIC = ("len", "sum", "max", "min", "int", "abs", "tuple", "list", "any", "all", "prod", "numel", "item")


def _part_with(tree: Tree, node: ast.AST) -> ast.stmt | ast.expr:
    """Its statement, or its part of the head of a compound one."""
    statement = tree.statement(node)
    if not hasattr(statement, "body"):
        return statement
    return [enclosing for enclosing in (node, *tree.above(node)) if isinstance(enclosing, ast.expr)][-1]


def _reads(tree: Tree, target: ast.AST, since: int) -> Iterator[ast.expr]:
    """Of a variable, in its function from that line on; of an attribute or a global, in any function."""
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _reads(tree, part, since)
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _reads(tree, target.value, since)
    elif isinstance(target, ast.Attribute):
        yield from tree.reads.get(f".{target.attr}", ())
    elif isinstance(target, ast.Name):
        scope = tree.scope(target)
        for read in tree.reads.get(target.id, ()):
            inner = tree.scope(read)
            if read.lineno >= since if inner is scope else scope in tree.above(read) and not _has_own(inner, target.id):
                yield read


def _has_own(function: ast.AST, name: str) -> bool:
    return any(
        getattr(part, "arg", None) == name if isinstance(part, ast.arg) else isinstance(part.ctx, ast.Store)
        for part in ast.walk(function)
        if isinstance(part, ast.arg) or (isinstance(part, ast.Name) and part.id == name)
    )


def _is_arithmetic(tree: Tree, node: ast.AST) -> bool:
    """Up to its statement the value is only computed with, and goes into no object or collection."""
    return all(
        called(enclosing) in _NUMERIC or enclosing.func is node
        if isinstance(enclosing, ast.Call)
        else not isinstance(enclosing, ast.Dict | ast.List)
        for enclosing in tree.above(node)
    )


def reach(tree: Tree, start: ast.expr) -> frozenset[int]:
    """Through assignments and returns. An `assert` or a `raise` counts only if the value itself decides it."""
    lines: set[int] = set()
    waiting, seen = [(start, True)], set[ast.AST]()
    while waiting and len(lines) < _MOST_LINES:
        node, itself = waiting.pop(0)
        part, statement = _part_with(tree, node), tree.statement(node)
        itself = itself and _is_arithmetic(tree, node)
        is_check = isinstance(statement, ast.Assert) and statement.test in (node, *tree.above(node))
        if part in seen or (isinstance(statement, ast.Assert | ast.Raise) and not (itself and is_check)):
            continue
        seen.add(part)
        lines.update(lines_of(part))
        if isinstance(statement, ast.If) and itself:
            raises = [inner for inner in (*statement.body, *statement.orelse) if isinstance(inner, ast.Raise)]
            lines.update(line for raising in raises for line in lines_of(raising))
        waiting += ((read, itself) for read in _passed_on(tree, statement))
    return frozenset(lines)


def _passed_on(tree: Tree, statement: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        for target in targets(statement):
            yield from _reads(tree, target, lines_of(statement).stop)
    elif isinstance(statement, ast.For):
        yield from _reads(tree, statement.target, statement.lineno)
    elif isinstance(statement, ast.Return) and isinstance(scope := tree.scope(statement), Function):
        yield from (*tree.reads.get(scope.name, ()), *tree.reads.get(f".{scope.name}", ()))
