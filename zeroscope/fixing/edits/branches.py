"""The branches that only some ranks may take, here or on a larger run. No collective may go inside one."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.fixing.edits.spots import Spot
from zeroscope.fixing.edits.variation import is_rank_only, varies
from zeroscope.syntax.rank_names import names_rank
from zeroscope.syntax.tree import called


class RankBranch(NamedTuple):
    level: int
    """Its place in the stack."""
    branch: ast.If
    region: list[ast.stmt]
    """The branch; or from a branch that leaves early to the statement that it keeps some ranks from."""


def early_exits(source: Source, statement: ast.stmt) -> list[ast.If]:
    """The branches before a statement, in its block, that return or continue. In the order of the source."""
    block = source.siblings(statement)
    branches = (earlier for earlier in block[: block.index(statement)] if isinstance(earlier, ast.If))
    return [branch for branch in branches if isinstance(branch.body[-1], ast.Return | ast.Continue)]


def branches_of(spot: Spot, level: int) -> Iterator[RankBranch]:
    """Innermost first."""
    source = spot.source
    for statement in spot.enclosing:
        if isinstance(statement, ast.If) and statement is not spot.statement:
            head: ast.stmt = statement
            while source.is_elif(head):
                head = source.tree.statement(source.tree.parents[head])
            if "__name__" not in names.read(statement.test):
                yield RankBranch(level, statement, [head])
        for earlier in reversed(early_exits(source, statement)):
            yield RankBranch(level, earlier, source.run(earlier, statement))


def outermost_guard(stack: Sequence[Spot], on_some_ranks: bool) -> RankBranch | None:
    """`on_some_ranks`: the run showed that there is one, whatever the tests look like."""
    guards = [guard for level, spot in enumerate(stack) for guard in branches_of(spot, level)]
    by_rank = [guard for guard in guards if _is_guard(stack[guard.level].source, guard)]
    if by_rank or not on_some_ranks:
        return by_rank[-1] if by_rank else None
    if not guards:
        raise Unfit("only some ranks come here, and the branch that decides it is not in your code")
    return guards[0]


def _is_guard(source: Source, guard: RankBranch) -> bool:
    """A training loop that skips a step on its data is the loop's own affair: its collectives are skipped too."""
    trains = bool(names.calls(guard.region, "backward", "step"))
    return varies(source, guard.branch.test) and (not trains or names_rank(guard.branch.test))


def _and_operands(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def split_test(source: Source, branch: ast.If) -> tuple[str, str]:
    """`step % 10 == 0` and `rank == 0`, of a test that is both. The first is empty if there is no such part."""
    parts = _and_operands(branch.test)
    own = [part for part in parts if varies(source, part)]
    # A later part is evaluated only by the ranks that pass the earlier ones, so it may work only there.
    if own:
        own += [part for part in parts[parts.index(own[0]) :] if not _is_plain(part) and part not in own]
    common = [part for part in parts if part not in own] if own and not branch.orelse else []

    def joined(chosen: list[ast.expr]) -> str:
        if len(chosen) == 1 and chosen[0].lineno == chosen[0].end_lineno:
            return source.text_of(chosen[0])
        return ast.unparse(ast.BoolOp(ast.And(), chosen)) if chosen else ""

    return joined(common), joined([part for part in parts if part not in common])


def _is_plain(test: ast.expr) -> bool:
    return not any(isinstance(part, ast.Call | ast.Subscript) for part in ast.walk(test))


def chosen_rank(spot: Spot, branch: ast.If) -> ast.expr | None:
    """`N`, if the spot is in the body of `if rank == N`."""
    if not any(statement in branch.body for statement in spot.enclosing):
        return None
    for part in _and_operands(branch.test):
        if isinstance(part, ast.Compare) and len(part.ops) == 1 and isinstance(part.ops[0], ast.Eq):
            sides = sorted([part.left, part.comparators[0]], key=lambda side: called(side) != "get_rank")
            if is_rank_only(spot.source, sides[0]):
                return sides[1]
    return None
