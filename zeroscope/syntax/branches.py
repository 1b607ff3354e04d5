"""The statements that decide whether a line runs, and the variables that they test."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from zeroscope.syntax.tree import Function, Tree, called, lines_of

Loop = ast.For | ast.AsyncFor | ast.While
Jump = ast.Break | ast.Continue | ast.Return
Control = Loop | ast.If | ast.Match | ast.ExceptHandler
_Scope = Function | ast.ClassDef
_PURE = ("len", "range", "enumerate", "zip", "min", "max")


class Guard(NamedTuple):
    node: Control
    arm: int = 0
    """Which of the statement's blocks holds the line. An `else` is 1."""
    jump: Jump | None = None
    """For a statement that does not hold the line: the jump in it that would pass the line over."""


def _blocks(node: ast.stmt) -> Iterator[tuple[Guard | None, list[ast.stmt]]]:
    if isinstance(node, ast.If):
        yield from ((Guard(node, arm), block) for arm, block in enumerate((node.body, node.orelse)))
    elif isinstance(node, ast.Match):
        yield from ((Guard(node, arm), case.body) for arm, case in enumerate(node.cases))
    else:
        yield Guard(node) if isinstance(node, Loop) else None, getattr(node, "body", [])
        yield from ((Guard(handler), handler.body) for handler in getattr(node, "handlers", ()))
        yield from ((None, getattr(node, name, [])) for name in ("orelse", "finalbody"))


def _around(tree: Tree, line: int) -> tuple[ast.AST, list[Guard]]:
    scope: ast.AST = tree.root
    statements, found = tree.root.body, list[Guard]()
    while holder := next((node for node in statements if line in lines_of(node)), None):
        inside = (pair for pair in _blocks(holder) if any(line in lines_of(node) for node in pair[1]))
        guard, statements = next(inside, (Guard(holder) if isinstance(holder, Loop) else None, []))
        if isinstance(holder, _Scope) and statements:
            scope, found = holder, []
        elif guard is not None:
            found.append(guard)
    return scope, found


def enclosing(tree: Tree, line: int) -> list[Guard]:
    """The loops, branches and handlers around a line, outermost first, from its function's body on."""
    return _around(tree, line)[1]


def nodes_in_scope(tree: Tree, line: int) -> Iterator[ast.AST]:
    """All of the function, class body or module that holds a line, without the functions and classes in it."""
    pending = list(ast.iter_child_nodes(_around(tree, line)[0]))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _Scope):
            pending += ast.iter_child_nodes(node)


def guards(tree: Tree, line: int) -> list[Guard]:
    """Those around a line, and those that can jump past it."""
    around = enclosing(tree, line)
    loops = [guard.node for guard in around if isinstance(guard.node, Loop)]
    jumping: list[Guard] = []
    for jump in nodes_in_scope(tree, line):
        if not isinstance(jump, Jump):
            continue
        above = enclosing(tree, jump.lineno)
        left = [guard.node for guard in above if isinstance(guard.node, Loop)]
        if isinstance(jump, ast.Return):
            passes = jump.lineno < line or any(loop in loops for loop in left)
        else:
            passes = (
                bool(left) and left[-1] in loops and (isinstance(jump, ast.Break) or start_of(tree, above[-1]) < line)
            )
        if passes:
            holders = {guard.node for guard in around}
            jumping += [
                guard._replace(jump=jump)
                for guard in above
                if guard.node not in holders and not isinstance(guard.node, Loop)
            ]
    return around + sorted(jumping, key=lambda guard: guard.node.lineno)


def start_of(tree: Tree, guard: Guard) -> int:
    """The first line at which the choice can be made. For a handler that is the `try`."""
    return tree.statement(guard.node).lineno


def head_of(node: Control) -> ast.expr | None:
    """The expression that makes the choice."""
    if isinstance(node, ast.If | ast.While):
        return node.test
    if isinstance(node, ast.ExceptHandler):
        return None
    return node.subject if isinstance(node, ast.Match) else node.iter


def root_of(node: ast.AST) -> str:
    """The variable in `name`, `name.attribute` or `name["key"]`. Empty for any other expression."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def variables_in(head: ast.AST | None) -> list[ast.expr]:
    """The largest parts of an expression that have a `root_of`. A function that is called is not among them."""
    if head is None:
        return []
    if isinstance(head, ast.expr) and root_of(head):
        return [head]
    parts = list(ast.iter_child_nodes(head))
    if isinstance(head, ast.Call):
        parts[:1] = [head.func.value] if isinstance(head.func, ast.Attribute) else []
    return [variable for part in parts for variable in variables_in(part)]


def follows_from_variables(head: ast.expr) -> bool:
    """It calls nothing that could give another answer for the same variables."""
    calls = (node for node in ast.walk(head) if isinstance(node, ast.Call))
    return all(isinstance(call.func, ast.Name) and called(call) in _PURE for call in calls)


def assignments(tree: Tree, line: int, variable: ast.expr) -> list[int]:
    """The lines of the scope around `line` that assign to a variable, or to what it is a part of."""
    text = f"{ast.unparse(variable)}."
    stored = (node for node in nodes_in_scope(tree, line) if isinstance(getattr(node, "ctx", None), ast.Store))
    return sorted(
        node.lineno
        for node in stored
        if isinstance(node, ast.expr) and text.startswith((f"{ast.unparse(node)}.", f"{ast.unparse(node)}["))
    )
