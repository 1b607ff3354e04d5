"""Which of the user's expressions may have another value on another rank."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.callers import arguments_for, definitions_of
from zeroscope.fixing.edits.source import Source
from zeroscope.syntax.rank_names import RANK, names_rank, word_of
from zeroscope.syntax.tree import called, targets

_OWN_VALUES = ("item", "isnan", "isinf", "isfinite", "allclose", "random", "rand", "time", "monotonic", "perf_counter")
"""Calls that give each rank a value of its own."""
_DEVICE_KEYWORDS = ("device", "device_id", "device_ids", "map_location")
"""A device is often chosen by the rank, and changes no value."""
_ABOUT_THE_GROUP = ("is_initialized", "is_available")
_DEEPEST = 5


def _values(source: Source, node: ast.AST) -> list[tuple[Source, ast.expr]]:
    """What a variable, a parameter, an attribute or a function's result is given."""
    tree = source.tree
    if isinstance(node, ast.Name):
        return [*((source, value) for value in tree.assigned(node)), *arguments_for(source, node)]
    if isinstance(node, ast.Attribute):
        assignments = (found for found in tree.parents if isinstance(found, ast.Assign))
        return [(source, found.value) for found in assignments if node.attr in map(word_of, targets(found))]
    if isinstance(node, ast.Call):
        parts = ((home, part) for home, function in definitions_of(source, node) for part in ast.walk(function))
        return [(home, part.value) for home, part in parts if isinstance(part, ast.Return) and part.value]
    return []


def _inputs(source: Source, node: ast.AST) -> Iterator[tuple[Source, ast.AST]]:
    """The parts of an expression, the values that it is given, and the tests under which it is given them."""
    if isinstance(node, ast.keyword) and node.arg in _DEVICE_KEYWORDS:
        return
    if isinstance(node, ast.Call) and called(node) in ("to", "cuda"):
        yield source, node.func
        return
    yield from ((source, child) for child in ast.iter_child_nodes(node))
    # Of an object such as `args` or `self`, only the attribute that is read counts.
    if not (isinstance(node, ast.Name) and isinstance(source.tree.parents.get(node), ast.Attribute)):
        for home, value in _values(source, node):
            yield home, value
            if not isinstance(home.tree.parents[value], ast.Call | ast.keyword):
                yield from ((home, above.test) for above in home.tree.above(value) if isinstance(above, ast.If))


def _made_from(source: Source, expression: ast.AST) -> Iterator[ast.AST]:
    pending, seen = [(source, expression)], {expression}
    while pending:
        home, node = pending.pop()
        yield node
        new = [pair for pair in _inputs(home, node) if pair[1] not in seen]
        seen.update(part for _, part in new)
        pending += new


def varies(source: Source, expression: ast.AST) -> bool:
    """Ranks may disagree on it: it comes from the rank, a tensor's value, the loss, the clock or chance."""
    backwards = names.calls([source.tree.root], "backward")
    losses = {names.root(call.args[0] if call.args else call) for call in backwards}
    return any(
        RANK.fullmatch(word_of(node)) or called(node) in _OWN_VALUES or getattr(node, "id", None) in losses
        for node in _made_from(source, expression)
    )


def is_rank_only(source: Source, node: ast.AST, depth: int = _DEEPEST) -> bool:
    """It is the rank, or a test that only picks ranks. `rank == 0 and step % 5 == 0` also picks steps."""

    def check(part: ast.AST, home: Source = source) -> bool:
        return depth > 0 and is_rank_only(home, part, depth - 1)

    if isinstance(node, ast.UnaryOp):
        return check(node.operand)
    if isinstance(node, ast.BoolOp):
        parts = [part for part in node.values if not names.calls([part], *_ABOUT_THE_GROUP) or names_rank(part)]
        return bool(parts) and all(map(check, parts))
    if isinstance(node, ast.Compare):
        return any(map(check, (node.left, *node.comparators)))
    if isinstance(node, ast.IfExp):
        return check(node.test) or (check(node.body) and isinstance(node.orelse, ast.Constant))
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and names_rank(node.slice)
    if isinstance(node, ast.Constant):
        return names_rank(node)
    if isinstance(node, ast.Call) and called(node) in ("int", "bool", "get", "getenv") and node.args:
        return check(node.args[0])
    given = _values(source, node)
    values = [(home, value) for home, value in given if not isinstance(value, ast.Constant)]
    word = called(node) or word_of(node)
    # Transformers has two of this name: that of the arguments picks a rank, and that of the control picks steps.
    if RANK.fullmatch(word) and (word != "should_save" or ast.unparse(node).endswith("args.should_save")):
        tests = [(home, value) for home, value in values if isinstance(value, ast.BoolOp | ast.Compare)]
        return (bool(values) or not given) and all(check(value, home) for home, value in tests)
    return bool(values) and all(check(value, home) for home, value in values)


def parts_of(test: ast.expr, holds: bool = True) -> list[ast.expr]:
    """The tests that are each settled once a test is known to hold, or to fail."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return parts_of(test.operand, not holds)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        return [part for value in test.values for part in parts_of(value, holds)]
    return [test]


def picks_ranks(source: Source, test: ast.expr) -> bool:
    """Some part of the test only picks ranks."""
    return any(is_rank_only(source, part) for holds in (True, False) for part in parts_of(test, holds))
