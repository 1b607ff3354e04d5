"""The branches that only some ranks may take, here or on a larger run. No collective may go inside one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.fixing.edits.spots import Spot
from zeroscope.syntax.tree import Function, Tree, called, targets

_RANK = re.compile(
    r"(?:(?:get|is|my|local|global|world|node|d?dp|slurm)_)*rank_?(?:0|zero|id)?|rank_zero_only|on_main_process"
    r"|(?:local_)?process_index|is_\w*(?:main|master|zero|chief)(?:_process)?|(?:main|master)_process"
    r"|should_save",
    re.IGNORECASE,
)
_OWN_VALUES = ("item", "isnan", "isinf", "isfinite", "allclose", "random", "rand", "time", "monotonic", "perf_counter")
"""Calls that give each rank a value of its own."""


class Guard(NamedTuple):
    level: int
    """Its place in the stack."""
    branch: ast.If
    region: list[ast.stmt]
    """The branch; or from a branch that leaves early to the statement that it keeps some ranks from."""


def _word(node: ast.AST) -> str:
    word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return word if isinstance(word, str) and len(word) < 60 else ""


def is_rank(node: ast.AST) -> bool:
    return any(_RANK.fullmatch(_word(one)) for one in ast.walk(node))


def _origins(tree: Tree, node: ast.AST) -> Iterator[ast.AST]:
    """What a variable, an attribute or a function's result is made from, and the tests that it is made under."""
    values: list[ast.expr] = []
    if isinstance(node, ast.Name) and not isinstance(tree.parents.get(node), ast.Attribute):
        values = tree.assigned(node)
    elif isinstance(node, ast.Attribute):
        assignments = (one for one in tree.parents if isinstance(one, ast.Assign))
        values = [one.value for one in assignments if any(_word(to) == node.attr for to in targets(one))]
    elif isinstance(node, ast.Call):
        inside = names.walk(tree.functions.get(called(node), ()))
        values = [one.value for one in inside if isinstance(one, ast.Return) and one.value]
    for value in values:
        yield value
        yield from (one.test for one in tree.above(value) if isinstance(one, ast.If))


def varies(tree: Tree, test: ast.AST) -> bool:
    """Ranks may disagree on it: it comes from the rank, a tensor's value, the loss, the clock or chance."""
    backwards = names.calls([tree.root], "backward")
    losses = {names.root(call.args[0] if call.args else call) for call in backwards}
    pending, seen = [test], set[ast.AST]()
    while pending:
        for node in set(ast.walk(pending.pop())) - seen:
            seen.add(node)
            if _RANK.fullmatch(_word(node)) or called(node) in _OWN_VALUES or getattr(node, "id", None) in losses:
                return True
            pending += _origins(tree, node)
    return False


def branches_of(spot: Spot, level: int) -> Iterator[Guard]:
    """Innermost first."""
    source = spot.source
    for statement in spot.enclosing:
        if isinstance(statement, ast.If) and statement is not spot.statement:
            head: ast.stmt = statement
            while source.is_elif(head):
                head = source.tree.statement(source.tree.parents[head])
            if "__name__" not in names.read(statement.test):
                yield Guard(level, statement, [head])
        block = source.siblings(statement)
        for earlier in reversed(block[: block.index(statement)]):
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return | ast.Continue):
                yield Guard(level, earlier, source.run(earlier, statement))


def outermost_guard(stack: Sequence[Spot], on_some_ranks: bool) -> Guard | None:
    """`on_some_ranks`: the run showed that there is one, whatever the tests look like."""
    guards = [guard for level, spot in enumerate(stack) for guard in branches_of(spot, level)]
    by_rank = [one for one in guards if _is_guard(stack[one.level].source.tree, one)]
    if by_rank or not on_some_ranks:
        return by_rank[-1] if by_rank else None
    if not guards:
        raise Unfit("only some ranks come here, and the branch that decides it is not in your code")
    return guards[0]


def _is_guard(tree: Tree, guard: Guard) -> bool:
    """A training loop that skips a step on its data is the loop's own affair: its collectives are skipped too."""
    trains = bool(names.calls(guard.region, "backward", "step"))
    return varies(tree, guard.branch.test) and (not trains or is_rank(guard.branch.test))


def is_by_rank(tree: Tree, test: ast.AST, depth: int = 3) -> bool:
    """It comes from the rank's number, and so is the same each time."""
    origins = (origin for node in ast.walk(test) for origin in _origins(tree, node))
    return is_rank(test) or (depth > 0 and any(is_by_rank(tree, origin, depth - 1) for origin in origins))


def has_guarded_caller(spot: Spot) -> bool:
    """Some call of the spot's function, in its file, is under such a branch, whether or not it ran."""
    function, tree = spot.scope, spot.source.tree
    if not isinstance(function, Function) or function.name in ("forward", "__init__"):
        return False
    if any(_RANK.fullmatch(_word(part)) for part in names.walk(function.decorator_list)):
        return True
    is_method = isinstance(tree.parents[function], ast.ClassDef)
    modules = names.bound(*(one for one in tree.parents if isinstance(one, ast.Import)))
    calls = [one for one in names.calls([tree.root], function.name) if names.root(one) not in modules]
    calls = [one for one in calls if isinstance(one.func, ast.Attribute) == is_method]
    callers = (spot._replace(statement=tree.statement(call)) for call in calls)
    return any(outermost_guard([caller], False) for caller in callers)


def split_test(source: Source, branch: ast.If) -> tuple[str, str]:
    """`step % 10 == 0` and `rank == 0`, of a test that is both. The first is empty if there is no such part."""
    test = branch.test
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    own = [one for one in parts if varies(source.tree, one)]
    # A later part is evaluated only by the ranks that pass the earlier ones, so it may work only there.
    own += [one for one in parts[parts.index(own[0]) :] if own and not _is_plain(one) and one not in own] if own else []
    common = [one for one in parts if one not in own] if own and not branch.orelse else []

    def joined(chosen: list[ast.expr]) -> str:
        if len(chosen) == 1 and chosen[0].lineno == chosen[0].end_lineno:
            return source.text_of(chosen[0])
        return ast.unparse(ast.BoolOp(ast.And(), chosen)) if chosen else ""

    return joined(common), joined([one for one in parts if one not in common])


def _is_plain(test: ast.expr) -> bool:
    return not any(isinstance(one, ast.Call | ast.Subscript) for one in ast.walk(test))


def chosen_rank(spot: Spot, branch: ast.If) -> ast.expr | None:
    """`N`, if the spot is in the body of `if rank == N`."""
    test = branch.test
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    for part in parts if any(one in branch.body for one in spot.enclosing) else ():
        if isinstance(part, ast.Compare) and len(part.ops) == 1 and isinstance(part.ops[0], ast.Eq):
            sides = sorted([part.left, part.comparators[0]], key=lambda one: called(one) != "get_rank")
            if is_rank(sides[0]):
                return sides[1]
    return None
