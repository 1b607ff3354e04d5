"""Whether all ranks reach a place equally often, which a collective needs, on any run that the source allows."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.branches import outermost_guard
from zeroscope.fixing.edits.callers import mentions_of
from zeroscope.fixing.edits.effects import COLLECTIVES
from zeroscope.fixing.edits.models import ModelCalls
from zeroscope.fixing.edits.spots import Spot, spot_at
from zeroscope.fixing.edits.variation import varies
from zeroscope.syntax.rank_names import names_rank
from zeroscope.syntax.tree import Comprehension, Function


def _length_of(spot: Spot, loop: ast.AST) -> list[ast.expr]:
    """The expressions that decide how often a loop's body runs."""
    tree = spot.source.tree
    if isinstance(loop, Comprehension):
        return [part for clause in loop.generators for part in (clause.iter, *clause.ifs)]
    if not isinstance(loop, ast.For | ast.While):
        return []
    exits = (tree.parents[jump] for jump in ast.walk(loop) if isinstance(jump, ast.Break | ast.Return))
    header = loop.iter if isinstance(loop, ast.For) else loop.test
    return [header, *(branch.test for branch in exits if isinstance(branch, ast.If))]


def _around(spot: Spot) -> Iterator[ast.AST]:
    """Innermost first, within the spot's function. A loop is not around what it iterates over."""
    inner: ast.AST = spot.node or spot.statement
    for above in spot.source.tree.above(inner):
        if isinstance(above, Function):
            return
        if getattr(above, "iter", None) is not inner:
            yield above
        inner = above


def uneven_loops(context: Context, spot: Spot) -> list[ast.AST]:
    """Innermost first. A loop with a collective of its own is as long on every rank, or it would hang already."""
    source, runs = spot.source, context.tracker(ModelCalls)
    return [
        loop
        for loop in _around(spot)
        if any(varies(source, part) for part in _length_of(spot, loop))
        and not (names.calls([loop], *COLLECTIVES) or runs.among(source, [loop]))
    ]


def _is_conditional(spot: Spot, above: ast.AST) -> bool:
    inner = spot.node or spot.statement
    tests = [above.test] if isinstance(above, ast.IfExp) else above.values[:-1] if isinstance(above, ast.BoolOp) else []
    return any(inner not in ast.walk(test) and varies(spot.source, test) for test in tests)


def _why_uneven_here(context: Context, spot: Spot) -> str:
    if outermost_guard([spot], False) or any(_is_conditional(spot, above) for above in _around(spot)):
        return "is under a branch that only some ranks may take"
    if any(isinstance(above, ast.ExceptHandler) for above in _around(spot)):
        return "handles an exception that only some ranks may get"
    if any(map(names_rank, getattr(spot.scope, "decorator_list", ()))):
        return "is in a function that a decorator keeps to some ranks"
    return "is in a loop whose length may differ from rank to rank" if uneven_loops(context, spot) else ""


def callers_of(spot: Spot) -> list[Spot]:
    """In any of the user's files, whether or not they ran. A model's forward is a collective already."""
    function = spot.scope
    if not isinstance(function, Function) or function.name == "forward":
        return []
    return [spot_at(source, mention) for source, mention in mentions_of(spot.source, function)]


def why_uneven(context: Context, spots: list[Spot]) -> str:
    """Which of these places, or of their callers, ranks may reach unequally often, and why. Empty if none."""
    pending, seen = list(spots), set[ast.AST]()
    while pending:
        spot = pending.pop(0)
        if why := _why_uneven_here(context, spot):
            return f"line {spot.frame.line} of {spot.source.name} {why}"
        if spot.scope not in seen:
            seen.add(spot.scope)
            pending += callers_of(spot)
    return ""
