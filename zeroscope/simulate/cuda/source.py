"""Reads the user's source for whether the program can do without a GPU.

A program with a path for the CPU must keep taking it, and one that stops without a GPU must be shown one. Both ask
`torch.cuda.is_available()`. So the conditions around each way of stopping are worked out with a GPU and without, from
the source and the values in the running frames. Only a stop that is certain counts.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from zeroscope.simulate.cuda.statements import (
    falls_back,
    gives_up,
    running_stack,
    scope_of,
    statements_before,
    stops,
)
from zeroscope.syntax.running import ancestors
from zeroscope.syntax.tree import name_of

_UNKNOWN: Any = object()
_YES_OR_NO = ("is_available", "is_built", "is_bf16_supported", "is_tf32_supported", "current_accelerator")
_COUNTS_OF_RANKS = ("world_size", "nprocs", "devices", "num_processes", "nproc_per_node", "mesh_shape")
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.eq, ast.IsNot: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.In: lambda part, whole: part in whole, ast.NotIn: lambda part, whole: part not in whole,
}  # fmt: skip
_DEEPEST = 12
_answers: dict[tuple[tuple[str, CodeType, int], ...], bool] = {}
"""By the calls that led to the question, as a program may ask at every step."""


class _Count(int):
    """A number of GPUs."""


def _root(node: Any) -> Any:
    return [node, *(parent for parent, _ in ancestors(node))][-1]


def _all(truths: Iterable[bool | None]) -> bool | None:
    """None stands for unknown."""
    seen = set(truths)
    return False if False in seen else None if None in seen else True


def _is(truth: bool | None, wanted: bool) -> bool | None:
    return None if truth is None else truth is wanted


def _is_another_path(last: ast.stmt) -> bool:
    """A branch that ends in this skips what follows it, and is no failure."""
    return (isinstance(last, ast.Return | ast.Continue | ast.Break) or stops(last)) and not gives_up(last)


@cache
def _bindings(trees: frozenset[ast.AST]) -> dict[str, list[ast.expr]]:
    """What is assigned to each name or attribute, and what each `function()` returns."""
    found: dict[str, list[ast.expr]] = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not isinstance(next(ancestors(node))[0], ast.ClassDef):
                    found.setdefault(_key(target), []).append(node.value)
                elif not isinstance(node.value, ast.Constant):  # a default, which the instance may not have kept
                    found.setdefault(f".{name_of(target)}", []).append(node.value)
        elif isinstance(node, ast.Return) and node.value is not None:
            found.setdefault(f"{scope_of(node)}()", []).append(node.value)
    return found


def _key(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return f"[{ast.unparse(node.slice)}]"
    return f".{node.attr}" if isinstance(node, ast.Attribute) else name_of(node)


class _Running:
    """Where the program is, and what its variables hold."""

    def __init__(self, stack: list[tuple[FrameType, Any]]) -> None:
        self._stack = stack
        self.trees = frozenset(_root(node) for _, node in stack)
        self.reached = {
            enclosing for _, node in stack for enclosing in (node, *(parent for parent, _ in ancestors(node)))
        }
        self.scopes = {"main", *(frame.f_code.co_name for frame, _ in stack)}

    def callers(self, node: ast.AST) -> list[Any]:
        nodes = [running for _, running in self._stack]
        places = [(_root(running), scope_of(running)) for running in nodes]
        place = _root(node), scope_of(node)
        return nodes[places.index(place) + 1 :] if place in places else []

    def _object(self, node: ast.AST) -> Any:
        """None of the program's code runs for this."""
        match node:
            case ast.Name():
                frames = [frame for frame, running in self._stack if _root(running) is _root(node)]
                own = [frame.f_locals for frame in frames if frame.f_code.co_name == scope_of(node)]
                return (own[0] if own and node.id in own[0] else frames[0].f_globals).get(node.id, _UNKNOWN)
            case ast.Attribute():
                owner = self._object(node.value)
                return inspect.getattr_static(owner, node.attr, _UNKNOWN)
            case ast.Subscript(slice=ast.Constant(value=key)) if isinstance(owner := self._object(node.value), dict):
                return dict.get(owner, key, _UNKNOWN)
        return _UNKNOWN

    def value(self, node: ast.AST) -> Any:
        found = self._object(node)
        if type(found).__name__ == "device":
            return getattr(found, "type", _UNKNOWN)
        return found if found is None or type(found) in (bool, int, float, str) else _UNKNOWN


class _Machine:
    """What expressions come to on a machine with this many GPUs."""

    def __init__(self, gpus: int, running: _Running) -> None:
        self._gpus, self._running = _Count(gpus), running
        self._bindings = _bindings(running.trees)
        self._known: dict[ast.AST, Any] = {}

    def _in_other_modules(self, node: ast.AST) -> list[ast.expr]:
        """`settings.GPUS`, while `settings` is being imported."""
        named = self._bindings.get(node.attr, []) if isinstance(node, ast.Attribute) else []
        known = self._running.value(node) is not _UNKNOWN
        return [
            assignment
            for assignment in named
            if not known and scope_of(assignment) == "<module>" and _root(assignment) is not _root(node)
        ]

    def _look_up(self, node: ast.AST, key: str, depth: int) -> Any:
        if node not in self._known:
            self._known[node] = _UNKNOWN  # while it is being worked out
            bound = self._bindings.get(key) or self._in_other_modules(node)
            reached = {value: self.reaches(value, depth) for value in bound}
            values = [self.value(source, depth) for source, truth in reached.items() if truth is not False]
            if True not in reached.values():
                values.append(self._running.value(node))
            self._known[node] = values[0] if values.count(values[0]) == len(values) else _UNKNOWN
        return self._known[node]

    def _call(self, node: ast.Call, depth: int) -> Any:
        name, owner = name_of(node.func), name_of(getattr(node.func, "value", node))
        if name == "is_nccl_available" or (name in _YES_OR_NO and owner in ("cuda", "cudnn", "accelerator", "")):
            return bool(self._gpus)
        if name == "device_count":
            return self._gpus
        if name in ("device", "bool", "int", "str") and node.args:
            return self.value(node.args[0], depth)
        if name == "startswith" and isinstance(node.func, ast.Attribute) and len(node.args) == 1:
            text, start = self.value(node.func.value, depth), self.value(node.args[0], depth)
            return text.startswith(start) if isinstance(text, str) and isinstance(start, str) else _UNKNOWN
        return self._look_up(node, f"{name}()", depth)

    def _compare(self, node: ast.Compare, depth: int) -> Any:
        sides = [self.value(side, depth) for side in (node.left, node.comparators[0])]
        if any(isinstance(side, _Count) for side in sides):
            sides = [2 if side is _UNKNOWN else side for side in sides]  # a number of ranks, say
        elif sides[1] == 0 and name_of(getattr(node.left, "func", node.left)).lower().endswith("rank"):
            sides[0] = 0  # what stops the first rank stops the run, and all ranks must get one answer
        try:
            return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(node.ops[0])](*sides)
        except TypeError:
            return _UNKNOWN

    def value(self, node: ast.AST, depth: int = 0) -> Any:
        depth += 1
        match node:
            case _ if depth > _DEEPEST:
                return _UNKNOWN
            case ast.Constant():
                return node.value
            case ast.Name(id="__name__"):
                return "__main__"
            case ast.Attribute(attr="type"):
                return self.value(node.value, depth)
            case ast.Attribute(attr="cuda", value=ast.Attribute(attr="version")):
                return "12" if self._gpus else None
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._look_up(node, _key(node), depth)
            case ast.Tuple() | ast.List():
                members = [self.value(element, depth) for element in node.elts]
                return _UNKNOWN if _UNKNOWN in members else members
            case ast.Call():
                return self._call(node, depth)
            case ast.Compare():
                return self._compare(node, depth)
            case ast.UnaryOp(op=ast.Not()):
                return _UNKNOWN if (truth := self.truth(node.operand, depth)) is None else not truth
            case ast.IfExp() if (truth := self.truth(node.test, depth)) is not None:
                return self.value(node.body if truth else node.orelse, depth)
            case ast.BoolOp():
                # The operands before the one that is being evaluated have not decided.
                first = next(
                    (index for index, operand in enumerate(node.values) if operand in self._running.reached), 0
                )
                truths, deciding = (
                    [self.truth(operand, depth) for operand in node.values[first:]],
                    isinstance(node.op, ast.Or),
                )
                return deciding if deciding in truths else _UNKNOWN if None in truths else not deciding
        return _UNKNOWN

    def truth(self, node: ast.AST, depth: int = 0) -> bool | None:
        value = self.value(node, depth)
        return None if value is _UNKNOWN else bool(value)

    def _conditions(self, node: ast.AST, depth: int) -> Iterator[bool | None]:
        """Whether each condition on the way to the node holds, from where the program is now."""
        reached = self._running.reached
        for parent, child in ancestors(node):
            if child in reached or isinstance(child, ast.FunctionDef):
                return
            before = statements_before(child) if isinstance(child, ast.stmt) else []
            passed = next((index for index, earlier in enumerate(before) if earlier in reached), None)
            for earlier in before[passed:]:
                if isinstance(earlier, ast.If) and _is_another_path(earlier.body[-1]):
                    yield _is(self.truth(earlier.test, depth), False)
            if passed is not None:
                return
            if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
                in_body = child in parent.body if isinstance(parent, ast.If) else child is parent.body
                yield _is(self.truth(parent.test, depth), in_body)
            elif isinstance(parent, ast.BoolOp):
                for operand in parent.values[: parent.values.index(child)]:
                    yield _is(self.truth(operand, depth), isinstance(parent.op, ast.And))
            elif isinstance(parent, ast.ExceptHandler | ast.match_case):
                yield None

    def reaches(self, node: ast.AST, depth: int = 0) -> bool | None:
        return _all(self._conditions(node, depth))

    def fails_at(self, node: ast.AST) -> bool:
        """Whether the program is certain to stop here."""
        numbers: list[ast.expr] = []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.Div | ast.FloorDiv):
            numbers = [] if isinstance(node.left, ast.Constant) and isinstance(node.left.value, str) else [node.right]
        elif isinstance(node, ast.Call):
            numbers = [keyword.value for keyword in node.keywords if keyword.arg in _COUNTS_OF_RANKS]
            numbers += node.args[1:2] if name_of(node.func) == "init_device_mesh" else []
        numbers = [element for number in numbers for element in getattr(number, "elts", [number])]
        no_ranks = any(isinstance(count := self.value(constant), _Count) and not count for constant in numbers)
        refuted = isinstance(node, ast.Assert) and self.truth(node.test) is False
        return (no_ranks or refuted or gives_up(node)) and self.reaches(node) is True


def _raised_at(node: ast.AST) -> list[str]:
    """The names of the class of the exception that stops the program here, and of its bases."""
    if isinstance(node, ast.Return):
        return []
    if isinstance(node, ast.Raise):
        name = name_of(getattr(node.exc, "func", node.exc) or node)
    else:
        names: dict[type, str] = {ast.Assert: "AssertionError", ast.Expr: "SystemExit", ast.BinOp: "ZeroDivisionError"}
        name = names.get(type(node), "Exception")
    return [name, *(base.__name__ for base in getattr(builtins, name, Exception).__mro__)]


def _stops_without_gpu(running: _Running) -> bool:
    without, with_many = _Machine(0, running), _Machine(1024, running)

    def depends_on_count(node: Any) -> bool:
        """`assert torch.cuda.device_count() == world_size` holds for some number of GPUs, if not for 1024."""
        guard = node if isinstance(node, ast.Assert) else node.parent if stops(node) else None
        parts = ast.walk(guard.test) if isinstance(guard, ast.Assert | ast.If) else ()
        return any(isinstance(without.value(part), _Count) for part in parts)

    return any(
        scope_of(node) in running.scopes
        and without.fails_at(node)
        and (not with_many.fails_at(node) or depends_on_count(node))
        and not falls_back([node, *running.callers(node)], _raised_at(node))
        for tree in running.trees
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt | ast.BinOp | ast.Call)
    )


def requires_gpu(asker: FrameType) -> bool:
    """Whether one of the program's running functions, or its `main`, stops on a machine with no GPU."""
    stack = running_stack(asker)
    calls = tuple((frame.f_code.co_filename, frame.f_code, frame.f_lasti) for frame, _ in stack)
    if calls not in _answers:
        _answers[calls] = _stops_without_gpu(_Running(stack))
    return _answers[calls]
