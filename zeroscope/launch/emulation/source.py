"""Reads the user's source for whether the program can do without a GPU.

A program with a path for the CPU must keep taking it, and one that stops without a GPU must be shown one. Both ask
`torch.cuda.is_available()`. So the conditions around each way of stopping are worked out with a GPU and without.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any

from executing import Source

_UNKNOWN: Any = object()
_YES_OR_NO = ("is_available", "is_bf16_supported", "is_tf32_supported", "current_accelerator")
_EXITS = ("exit", "quit", "_exit", "skip", "xfail")
_COUNTS_OF_RANKS = ("world_size", "nprocs", "devices", "num_processes", "nproc_per_node", "mesh_shape")
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.eq, ast.IsNot: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_DEEPEST = 12


class _Count(int):
    """A number of GPUs."""


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def ancestors(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each enclosing node, innermost first, with its child on the way. `executing` links nodes to their parents."""
    while (parent := getattr(node, "parent", None)) is not None:
        yield parent, node
        node = parent


def _scope(node: ast.AST) -> str:
    return next((parent.name for parent, _ in ancestors(node) if isinstance(parent, ast.FunctionDef)), "<module>")


def stops(statement: ast.AST) -> bool:
    """It ends the program."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _name(statement.value.func) in _EXITS or ast.unparse(statement.value.func).endswith("parser.error")
    return isinstance(statement, ast.Raise) or (isinstance(statement, ast.Return) and _scope(statement) == "main")


class _Machine:
    """What expressions come to on a machine with this many GPUs, as far as they depend on nothing else."""

    def __init__(self, gpus: int, nodes: list[ast.AST]) -> None:
        self._gpus = _Count(gpus)
        self._bindings: dict[str, list[ast.expr]] = {}
        self._known: dict[str, Any] = {"__name__": "__main__"}
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._bindings.setdefault(_name(target), []).append(node.value)
            elif isinstance(node, ast.Return) and node.value is not None:
                self._bindings.setdefault(f"{_scope(node)}()", []).append(node.value)

    def _look_up(self, name: str, depth: int) -> Any:
        if name not in self._known:
            self._known[name] = _UNKNOWN  # while it is being worked out
            live = [node for node in self._bindings.get(name, ()) if self.may_reach(node, depth)]
            values = [self.value(node, depth) for node in live]
            self._known[name] = values[0] if values and values.count(values[0]) == len(values) else _UNKNOWN
        return self._known[name]

    def _call(self, node: ast.Call, depth: int) -> Any:
        name, owner = _name(node.func), _name(getattr(node.func, "value", node))
        if name == "is_nccl_available" or (name in _YES_OR_NO and owner in ("cuda", "accelerator", "")):
            return bool(self._gpus)
        if name == "device_count":
            return self._gpus
        if name in ("device", "bool", "int", "str") and node.args:
            return self.value(node.args[0], depth)
        return self._look_up(f"{name}()", depth)

    def _compare(self, node: ast.Compare, depth: int) -> Any:
        sides = [self.value(side, depth) for side in (node.left, node.comparators[0])]
        if any(isinstance(side, _Count) for side in sides):
            sides = [2 if side is _UNKNOWN else side for side in sides]  # a number of ranks, say
        try:
            return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(node.ops[0])](*sides)
        except (KeyError, TypeError):
            return _UNKNOWN

    def value(self, node: ast.AST, depth: int = 0) -> Any:
        depth += 1
        match node:
            case _ if depth > _DEEPEST:
                return _UNKNOWN
            case ast.Constant():
                return node.value
            case ast.Attribute(attr="type"):
                return self.value(node.value, depth)
            case ast.Name() | ast.Attribute():
                return self._look_up(_name(node), depth)
            case ast.Call():
                return self._call(node, depth)
            case ast.Compare():
                return self._compare(node, depth)
            case ast.UnaryOp(op=ast.Not()):
                return _UNKNOWN if (truth := self.truth(node.operand, depth)) is None else not truth
            case ast.IfExp() if (truth := self.truth(node.test, depth)) is not None:
                return self.value(node.body if truth else node.orelse, depth)
            case ast.BoolOp():
                truths, deciding = [self.truth(one, depth) for one in node.values], isinstance(node.op, ast.Or)
                return deciding if deciding in truths else _UNKNOWN if None in truths else not deciding
        return _UNKNOWN

    def truth(self, node: ast.AST, depth: int = 0) -> bool | None:
        value = self.value(node, depth)
        return None if value is _UNKNOWN else bool(value)

    def may_reach(self, node: ast.AST, depth: int = 0) -> bool:
        for parent, child in ancestors(node):
            if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
                in_body = child in parent.body if isinstance(parent, ast.If) else child is parent.body
                if self.truth(parent.test, depth) is (not in_body):
                    return False
            elif isinstance(parent, ast.BoolOp):
                before = parent.values[: parent.values.index(child)]
                if any(self.truth(one, depth) is isinstance(parent.op, ast.Or) for one in before):
                    return False
            elif isinstance(parent, ast.FunctionDef) and child in parent.body:
                for earlier in parent.body[: parent.body.index(child)]:
                    returns = isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return)
                    if returns and self.truth(earlier.test, depth):  # type: ignore[attr-defined]
                        return False
        return True

    def fails_at(self, node: ast.AST) -> bool:
        """Whether the program may stop here."""
        numbers: list[ast.expr] = []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.Div | ast.FloorDiv):
            numbers = [node.right]
        elif isinstance(node, ast.Call):
            numbers = [keyword.value for keyword in node.keywords if keyword.arg in _COUNTS_OF_RANKS]
            numbers += node.args[1:2] if _name(node.func) == "init_device_mesh" else []
        numbers = [one for number in numbers for one in getattr(number, "elts", [number])]
        no_ranks = any(isinstance(count := self.value(one), _Count) and not count for one in numbers)
        refuted = isinstance(node, ast.Assert) and not self.truth(node.test)
        return (no_ranks or refuted or stops(node)) and self.may_reach(node)


def is_caught(node: ast.AST) -> bool:
    return any(
        isinstance(parent, ast.Try) and parent.handlers and child in parent.body for parent, child in ancestors(node)
    )


@cache
def _requiring_scopes(trees: frozenset[ast.AST]) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    without, with_many = _Machine(0, nodes), _Machine(1024, nodes)

    def only_without(node: ast.AST) -> bool:
        # `assert torch.cuda.device_count() == world_size` holds for some number of GPUs, if not for this one.
        certain = isinstance(node, ast.Assert) and without.truth(node.test) is False and _counts(node.test)
        return without.fails_at(node) and (certain or not with_many.fails_at(node) or _under_count(node))

    def _counts(test: ast.AST) -> bool:
        return any(isinstance(without.value(node), _Count) for node in ast.walk(test))

    def _under_count(node: Any) -> bool:
        guard = node.parent if stops(node) else None
        return isinstance(guard, ast.If) and without.truth(guard.test) is not None and _counts(guard.test)

    return {_scope(node) for node in nodes if only_without(node) and not is_caught(node)}


def requires_gpu(asker: FrameType, is_program: Callable[[str], bool]) -> bool:
    """Whether one of the program's running functions, or its `main`, stops on a machine with no GPU."""
    frames: list[FrameType] = []
    frame: FrameType | None = asker
    while frame is not None:
        frames += [frame] if is_program(frame.f_code.co_filename) else []
        frame = frame.f_back
    trees = frozenset(filter(None, (Source.for_frame(frame).tree for frame in frames)))
    return not _requiring_scopes(trees).isdisjoint(["main", *(frame.f_code.co_name for frame in frames)])
