"""Works out a test of the user's from the recorded values of its variables, where it is plain arithmetic."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from zeroscope.syntax.branches import root_of
from zeroscope.syntax.tree import called

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "item": float, "float": float, "abs": abs, "isnan": math.isnan, "isinf": math.isinf, "isfinite": math.isfinite,
}  # fmt: skip
_PRECISION = 1e-4
"""A float is recorded with six digits."""


def _number(node: ast.expr, values: Mapping[str, str]) -> Any:
    """It raises `LookupError` for what is not known."""
    if root_of(node):
        text = values[ast.unparse(node)]
        return text == "True" if text in ("True", "False") else float(text)
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_number(node.operand, values))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_number(node.left, values), _number(node.right, values))
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        left, right = _number(node.left, values), _number(node.comparators[0], values)
        if (left % 1 == 0 and right % 1 == 0) or not math.isclose(left, right, rel_tol=_PRECISION):
            return _OPERATORS[type(node.ops[0])](left, right)
    if isinstance(node, ast.Call) and node.args:
        return _FUNCTIONS[called(node)](_number(node.args[0], values))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _FUNCTIONS[called(node)](_number(node.func.value, values))
    raise LookupError


def outcome(test: ast.expr, values: Mapping[str, str]) -> bool | None:
    """None where the values do not settle it."""
    if isinstance(test, ast.BoolOp):
        parts, deciding = [outcome(part, values) for part in test.values], isinstance(test.op, ast.Or)
        return deciding if deciding in parts else None if None in parts else not deciding
    try:
        return bool(_number(test, values))
    except (LookupError, ValueError, ArithmeticError, RecursionError):
        return None
