"""The variables that code reads and binds, and where a value goes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from zeroscope.syntax.tree import Comprehension, Function, Tree, called

_NUMBERS = ("item", "tolist", "detach", "numpy", "float", "int", "argmin", "argmax")
"""Calls whose result carries no gradient. `float` counts only as the builtin."""


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def read(*nodes: ast.AST) -> set[str]:
    """The free variables: not those that a comprehension or a lambda binds for itself."""
    own = bound(*(inner.target for inner in walk(nodes) if isinstance(inner, ast.comprehension)))
    own |= {inner.arg for inner in walk(nodes) if isinstance(inner, ast.arg)}
    updated = (inner.target for inner in walk(nodes) if isinstance(inner, ast.AugAssign))
    loads = {inner.id for inner in walk(nodes) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load)}
    return (loads | bound(*updated)) - own


def bound(*nodes: ast.AST) -> set[str]:
    names = {inner.id for inner in walk(nodes) if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Load)}
    names |= {inner.name for inner in walk(nodes) if isinstance(inner, Function | ast.ClassDef)}
    return names | {
        (inner.asname or inner.name).partition(".")[0] for inner in walk(nodes) if isinstance(inner, ast.alias)
    }


def local(scope: ast.AST) -> set[str]:
    """The variables of a function. A module has none."""
    if not isinstance(scope, Function):
        return set()
    shared = {name for node in ast.walk(scope) if isinstance(node, ast.Global) for name in node.names}
    return ({node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)} | bound(*scope.body)) - shared


def root(node: ast.AST) -> str:
    """`a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def argument(call: ast.Call, name: str, position: int = -1) -> ast.expr | None:
    named = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    return named or (call.args[position] if 0 <= position < len(call.args) else None)


def calls(nodes: Iterable[ast.AST], *names: str) -> list[ast.Call]:
    return [inner for inner in walk(nodes) if isinstance(inner, ast.Call) and called(inner) in names]


def loops_around(tree: Tree, node: ast.AST) -> Iterator[ast.For | ast.comprehension]:
    """Innermost first, within the node's function."""
    for above in tree.above(node):
        if isinstance(above, Function):
            return
        if isinstance(above, ast.For) and node not in ast.walk(above.iter):
            yield above
        elif isinstance(above, Comprehension):
            yield from (clause for clause in reversed(above.generators) if node not in ast.walk(clause.iter))


def _carries_gradient(tree: Tree, node: ast.AST) -> bool:
    """From this node to its statement."""
    for above in tree.above(node):
        if isinstance(above, ast.stmt):
            break
        to_number = isinstance(above, ast.Call) and called(above) in _NUMBERS
        if to_number and (called(above) != "float" or isinstance(getattr(above, "func", None), ast.Name)):
            return False
        if isinstance(above, ast.JoinedStr | ast.Compare):
            return False
    return True


def follow_gradient(tree: Tree, start: ast.AST) -> tuple[bool, bool]:
    """Whether the value of an expression reaches a `backward` in its function, and whether it is returned."""
    scope, pending, seen, returned = tree.scope(start), [start], set[str](), False
    while pending:
        node = pending.pop()
        if not _carries_gradient(tree, node):
            continue
        statement = tree.statement(node)
        if any(called(above) == "backward" for above in tree.above(node)):
            return True, returned
        returned = returned or isinstance(statement, ast.Return)
        names = bound(statement) if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) else set()
        names |= {root(call) for call in calls([statement], "append", "extend") if isinstance(statement, ast.Expr)}
        for name in names - seen:
            pending += (read for read in tree.reads.get(name, ()) if tree.scope(read) is scope)
        seen |= names
    return False, returned
