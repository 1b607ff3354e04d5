"""Tests that tell a size of zero from every other, and expressions that give a weight's true size."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from zeroscope.syntax.tree import Tree, called

TRUE_SIZES = ("ds_numel", "ds_shape")
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, many: item in many,
    ast.NotIn: lambda item, many: item not in many,
}


def constant(tree: Tree, node: ast.expr, depth: int = 3) -> Any:
    """A number, or a tuple or set of constants, however it is spelt. None for anything else."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int | float) else None
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        members = tuple(constant(tree, member, depth) for member in node.elts)
        return None if None in members else members
    if isinstance(node, ast.Call) and called(node) in ("Size", "tuple", "list") and len(node.args) == 1:
        return constant(tree, node.args[0], depth)
    if isinstance(node, ast.Name) and depth and len(values := tree.assigned(node)) == 1:
        return constant(tree, values[0], depth - 1)
    return None


def answer_when_empty(tree: Tree, test: ast.Compare, size: ast.AST) -> bool | None:
    """What a comparison gives for a placeholder's `size`, if it gives the opposite for every weight."""
    compare = _COMPARISONS.get(type(test.ops[0]))
    other = constant(tree, test.comparators[0] if size is test.left else test.left)
    if compare is None or other is None or len(test.ops) > 1:
        return None
    for empty, *whole in ((0, 1, 2, 10**15), ((0,), (1,), (2, 3))):
        try:
            answers = [compare(seen, other) if size is test.left else compare(other, seen) for seen in (empty, *whole)]
        except TypeError:
            continue
        if answers[0] not in answers[1:]:
            return bool(answers[0])
    return None


def branch_when_empty(tree: Tree, test: ast.expr, name: str) -> bool | None:
    """Which way a test goes while the variable holds a placeholder's size. Its other conditions are taken to agree."""
    if isinstance(test, ast.Name):
        return False if test.id == name else None
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = branch_when_empty(tree, test.operand, name)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        known = [branch for part in test.values if (branch := branch_when_empty(tree, part, name)) is not None]
        return (all if isinstance(test.op, ast.And) else any)(known) if known else None
    if isinstance(test, ast.Compare):
        for side in (test.left, test.comparators[0]):
            if any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(side)):
                return answer_when_empty(tree, test, side)
    return None


def is_true_size(tree: Tree, node: ast.AST, depth: int = 2) -> bool:
    """It is computed from `ds_numel` or `ds_shape`."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and part.attr in TRUE_SIZES:
            return True
        if isinstance(part, ast.Call) and called(part) == "getattr" and len(part.args) > 1:
            if getattr(part.args[1], "value", None) in TRUE_SIZES:
                return True
        elif isinstance(part, ast.Name) and depth:
            sources = [*tree.assigned(part), *tree.functions.get(part.id, ())]
            if any(is_true_size(tree, source, depth - 1) for source in sources):
                return True
    return False
