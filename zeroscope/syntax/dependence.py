"""Whether a value that one statement computes can reach another, by the syntax tree of the function that has both."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from types import CodeType, FrameType

from zeroscope.syntax.tree import Function, lines_of, parse

CallPath = tuple[tuple[CodeType, int], ...]
"""The code and the line of each frame of a stack, outermost first."""


def path_of(frame: FrameType | None) -> CallPath:
    places = []
    while frame is not None:
        places.append((frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return tuple(places[::-1])


def may_flow(source: CallPath, sink: CallPath) -> bool:
    """Judged in the function where the two stacks part. True where its source does not tell."""
    for (code, line), (other_code, other_line) in zip(source, sink, strict=False):
        if code is not other_code:
            break
        if line != other_line:
            return _flows(code, line, other_line)
    return True


def assertion_at(path: CallPath) -> range:
    """The lines of the `assert` statement that the innermost frame is in, if it is in one."""
    code, line = path[-1]
    found = (node for node in ast.walk(_tree(code)) if isinstance(node, ast.Assert) and _spans(node, line))
    return next(map(lines_of, found), range(0))


def _tree(code: CodeType) -> ast.Module:
    tree = parse("".join(linecache.getlines(code.co_filename)))
    return tree.root if tree is not None else ast.Module([], [])


@lru_cache(maxsize=1024)
def _flows(code: CodeType, line: int, other_line: int) -> bool:
    tree = _tree(code)
    scopes = [node for node in ast.walk(tree) if isinstance(node, Function) and _spans(node, line, other_line)]
    statements = [node for node in ast.walk(scopes[-1] if scopes else tree) if isinstance(node, ast.stmt)]
    first, last = ([node for node in statements if _spans(node, wanted)][-1:] for wanted in (line, other_line))
    if not first or not last or first == last:
        return True
    reached = _set_by(first[0])
    while (
        more := {name for statement in statements if _read_by(statement) & reached for name in _set_by(statement)}
        - reached
    ):
        reached |= more
    return bool(_read_by(last[0]) & reached)


def _spans(node: ast.stmt, *lines: int) -> bool:
    return all(line in lines_of(node) for line in lines)


def _own_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Those of a simple statement, or of the head of a compound one."""
    parts = [part for part in ast.iter_child_nodes(statement) if isinstance(part, (ast.expr, ast.withitem))]
    return [node for part in parts for node in ast.walk(part)]


def _read_by(statement: ast.stmt) -> set[str]:
    return {node.id for node in _own_nodes(statement) if isinstance(node, ast.Name)}


def _set_by(statement: ast.stmt) -> set[str]:
    """The variables that it assigns to or into, and the one whose method it calls for the effect."""
    nodes = _own_nodes(statement)
    inner = {id(name) for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    targets = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store) and id(node) not in inner]
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        targets.append(call.func)
    return set(filter(None, map(_variable, targets)))


def _variable(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
