"""A stack's frames as places in the user's source, and how an expression at one is spelled at its caller."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.syntax.tree import Function, called, lines_of
from zeroscope.trace.catalog import Frame

_DEEPEST = 8
_DEFERRABLE = ("<lambda>", "<genexpr>")
_LOOK_UPS = ("parameters", "getattr", "unwrap_model")


def home_of(source: Source, node: ast.AST) -> tuple[str, ...]:
    around = [above.name for above in source.tree.above(node) if isinstance(above, Function | ast.ClassDef)]
    return source.name, *reversed(around)


class Spot(NamedTuple):
    source: Source
    frame: Frame
    statement: ast.stmt
    node: ast.expr | None
    """The running expression."""
    is_deferred: bool = False
    """It is in a lambda or a generator that ran after its statement had ended."""

    @property
    def scope(self) -> ast.AST:
        return self.source.tree.scope(self.statement)

    @property
    def home(self) -> tuple[str, ...]:
        """Its file, classes and functions, which stay the same when the file is edited."""
        return home_of(self.source, self.statement)

    @property
    def call(self) -> ast.Call:
        if not isinstance(self.node, ast.Call):
            raise Unfit
        return self.node

    @property
    def enclosing(self) -> list[ast.stmt]:
        """Its statement and those around it, innermost first, within its function."""
        above = [above for above in self.source.tree.above(self.statement) if isinstance(above, ast.stmt)]
        scope = self.scope
        return [self.statement, *(above[: above.index(scope)] if isinstance(scope, Function) else above)]

    @property
    def running(self) -> list[ast.AST]:
        """The statement, or the header of a compound one."""
        parts = ast.iter_child_nodes(self.statement)
        return [part for part in parts if not isinstance(part, ast.stmt | ast.ExceptHandler | ast.match_case)]


def spot_at(source: Source, node: ast.expr | ast.stmt) -> Spot:
    """A place that need not have run."""
    expression = node if isinstance(node, ast.expr) else None
    return Spot(source, Frame(source.name, node.lineno), source.tree.statement(node), expression)


def _spot_of(project: Project, frame: Frame) -> Spot | None:
    source = project.source(frame.file)
    if source is None or "".join(source.lines[frame.line - 1 : frame.line]).rstrip() != frame.text:
        return None
    if (node := source.tree.running(frame)) is not None:
        return Spot(source, frame, source.tree.statement(node), node)
    over = [node for node in source.tree.parents if isinstance(node, ast.stmt) and frame.line in lines_of(node)]
    column = len(frame.text[: frame.column].encode())
    begun = [node for node in over if (node.lineno, node.col_offset) <= (frame.line, column)] or over
    return Spot(source, frame, max(begun, key=lambda node: (node.lineno, node.col_offset)), None) if begun else None


def spots(context: Context, stack: int | Sequence[Frame]) -> list[Spot]:
    """The user's frames, innermost first. A comprehension and the statement that holds it count once."""
    found: list[Spot] = []
    for frame in reversed(stack if isinstance(stack, Sequence) else context.frames(stack)):
        if frame.user:
            if (spot := _spot_of(context.tracker(Project.of), frame)) is None:
                raise Unfit(f"the source of {frame.place} is not known")
            if not found or found[-1].statement is not spot.statement:
                found.append(spot._replace(is_deferred=frame.name in _DEFERRABLE))
            else:
                found[-1] = found[-1]._replace(is_deferred=frame.name in _DEFERRABLE)
    if not found:
        raise Unfit
    return found


def side_by_side(stack: Sequence[Spot], other: Sequence[Spot]) -> tuple[Source, ast.stmt, ast.stmt]:
    """The two statements of one block that two stacks pass through."""
    for ours in stack:
        for theirs in (spot for spot in other if spot.scope is ours.scope):
            for statement in ours.enclosing:
                for sibling in theirs.enclosing:
                    if sibling in ours.source.siblings(statement):
                        return ours.source, statement, sibling
    raise Unfit


def substituted(node: ast.expr, values: Mapping[str, ast.expr]) -> ast.expr:
    class Substitute(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return values.get(name.id, name)

    result: ast.expr = Substitute().visit(copy.deepcopy(node))
    return result


def is_path(node: ast.AST) -> bool:
    """Evaluating it again does nothing but look things up."""
    looks_up = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.UnaryOp, ast.unaryop, ast.expr_context)
    return all(
        isinstance(part, looks_up) or called(part).startswith("get_") or called(part) in _LOOK_UPS
        for part in ast.walk(node)
    )


def without(spot: Spot, node: ast.expr, variables: Collection[str]) -> ast.expr | None:
    """The expression with these variables replaced by what their one assignment gives them."""
    for _ in range(_DEEPEST):
        if not (left := names.read(node).intersection(variables)):
            return node
        values = {}
        for name in left:
            stores = [store for store in ast.walk(spot.scope) if isinstance(store, ast.Name) and store.id == name]
            stores = [store for store in stores if not isinstance(store.ctx, ast.Load)]
            stores = [store for store in stores if spot.source.tree.scope(store) is spot.scope]
            assignment = spot.source.tree.parents[stores[0]] if len(stores) == 1 else None
            if not isinstance(assignment, ast.Assign) or not is_path(assignment.value):
                return None
            values[name] = assignment.value
        node = substituted(node, values)
    return None


def arguments(callee: Spot, caller: Spot) -> dict[str, ast.expr]:
    function, call = callee.scope, caller.node
    if not isinstance(function, Function) or not isinstance(call, ast.Call):
        return {}
    given, is_method = list(call.args), isinstance(callee.source.tree.parents[function], ast.ClassDef)
    is_static = any(getattr(decorator, "id", "") == "staticmethod" for decorator in function.decorator_list)
    if called(call) == function.name:
        given[:0] = [call.func.value] if is_method and not is_static and isinstance(call.func, ast.Attribute) else []
    elif is_method and function.name == "__call__":
        given[:0] = [call.func]
    else:
        return {}
    plain = given[: next((at for at, argument in enumerate(given) if isinstance(argument, ast.Starred)), None)]
    parameters = (parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args))
    return dict(zip(parameters, plain, strict=False)) | {
        keyword.arg: keyword.value for keyword in call.keywords if keyword.arg
    }


def sees_globals_of(spot: Spot, source: Source, variables: set[str]) -> bool:
    shares = spot.source.name == source.name or (spot.source.is_cell and source.is_cell)
    return not variables or (shares and not variables & names.local(spot.scope))


def at_caller(node: ast.expr, callee: Spot, caller: Spot) -> ast.expr | None:
    """The same object as the caller can name it."""
    assigned = names.bound(*getattr(callee.scope, "body", ())) & names.local(callee.scope)
    if (plain := without(callee, node, assigned)) is None:
        return None
    given, own = arguments(callee, caller), names.read(plain) & names.local(callee.scope)
    if not all(name in given and is_path(given[name]) for name in own):
        return None
    visible = sees_globals_of(caller, callee.source, names.read(plain) - own)
    return substituted(plain, {name: given[name] for name in own}) if visible else None


def at_level(node: ast.expr, stack: Sequence[Spot], start: int, level: int) -> ast.expr | None:
    found: ast.expr | None = node
    for at in range(start, level):
        found = found and at_caller(found, stack[at], stack[at + 1])
    return found
