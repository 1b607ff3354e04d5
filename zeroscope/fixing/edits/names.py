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
    own = bound(*(one.target for one in walk(nodes) if isinstance(one, ast.comprehension)))
    own |= {one.arg for one in walk(nodes) if isinstance(one, ast.arg)}
    updated = (one.target for one in walk(nodes) if isinstance(one, ast.AugAssign))
    loads = {one.id for one in walk(nodes) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)}
    return (loads | bound(*updated)) - own


def bound(*nodes: ast.AST) -> set[str]:
    names = {one.id for one in walk(nodes) if isinstance(one, ast.Name) and not isinstance(one.ctx, ast.Load)}
    names |= {one.name for one in walk(nodes) if isinstance(one, Function | ast.ClassDef)}
    return names | {(one.asname or one.name).partition(".")[0] for one in walk(nodes) if isinstance(one, ast.alias)}


def local(scope: ast.AST) -> set[str]:
    """The variables of a function. A module has none."""
    if not isinstance(scope, Function):
        return set()
    shared = {name for one in ast.walk(scope) if isinstance(one, ast.Global) for name in one.names}
    return ({one.arg for one in ast.walk(scope.args) if isinstance(one, ast.arg)} | bound(*scope.body)) - shared


def root(node: ast.AST) -> str:
    """`a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def argument(call: ast.Call, name: str, position: int = -1) -> ast.expr | None:
    named = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    return named or (call.args[position] if 0 <= position < len(call.args) else None)


def calls(nodes: Iterable[ast.AST], *names: str) -> list[ast.Call]:
    return [one for one in walk(nodes) if isinstance(one, ast.Call) and called(one) in names]


def loops_around(tree: Tree, node: ast.AST) -> Iterator[ast.For | ast.comprehension]:
    """Innermost first, within the node's function."""
    for above in tree.above(node):
        if isinstance(above, Function):
            return
        if isinstance(above, ast.For) and node not in ast.walk(above.iter):
            yield above
        elif isinstance(above, Comprehension):
            yield from (one for one in reversed(above.generators) if node not in ast.walk(one.iter))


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
            pending += (one for one in tree.reads.get(name, ()) if tree.scope(one) is scope)
        seen |= names
    return False, returned
