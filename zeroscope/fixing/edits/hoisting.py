"""Takes code out of a branch that only some ranks enter, and leaves under its test what prints or saves."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from zeroscope.analysis.context import Context
from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.branches import RankBranch, split_test
from zeroscope.fixing.edits.effects import is_output, may_be_output, opens_output
from zeroscope.fixing.edits.models import ModelCalls
from zeroscope.fixing.edits.source import Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, sees_globals_of
from zeroscope.syntax.tree import Comprehension, called

_MAY_DISAGREE = "every rank must gather, ranks may disagree on `{}`, and how they should agree is your choice"
_Container = ast.With | ast.For | ast.While | ast.If
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, Comprehension)


def _is_empty_start(statement: ast.stmt) -> bool:
    """It costs nothing, so it needs no branch of its own."""
    value = statement.value if isinstance(statement, ast.Assign) else None
    return value is not None and (ast.unparse(value) in ("[]", "{}", "0", "0.0") or called(value) == "state_dict")


def as_branch(spot: Spot, guard: RankBranch) -> Splice:
    """`if rank != 0: return` and what follows it, as `if rank == 0:` around what follows."""
    source, branch = spot.source, guard.branch
    leave, around = branch.body[0], source.tree.parents[branch]
    test, rest = branch.test, source.tree.block(branch)
    returns = isinstance(leave, ast.Return) and around is spot.scope
    if branch.orelse or not (returns or (isinstance(leave, ast.Continue) and isinstance(around, ast.For | ast.While))):
        raise Unfit
    if returns and ast.unparse(leave) not in ("return", "return None"):
        # As a Trainer's callback does, both ways must return the same thing.
        if ast.unparse(leave) != ast.unparse(rest[-1]) or spot.statement is rest[-1]:
            raise Unfit
        rest = rest[:-1]
    body = source.nest(f"if {ast.unparse(_negated(test))}:", source.code(rest, comments=True))
    return source.rewrite([branch, *rest], body)


def _negated(test: ast.expr) -> ast.expr:
    opposites: dict[type[ast.cmpop], ast.cmpop] = {ast.Eq: ast.NotEq(), ast.NotEq: ast.Eq()}
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in opposites:
        return ast.Compare(test.left, [opposites[type(test.ops[0])]], test.comparators)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return ast.BoolOp(ast.And(), [_negated(value) for value in test.values])
    return ast.UnaryOp(ast.Not(), test)


def extracted(spot: Spot, node: ast.expr | None) -> tuple[str, str]:
    """An assignment of one of a statement's expressions to a new variable, and the statement that uses it."""
    source = spot.source
    if node is None or hasattr(spot.statement, "body"):
        raise Unfit
    for above in list(source.tree.above(node)):
        if isinstance(above, _CONDITIONAL):
            raise Unfit
        if (getattr(above, "value", None) is node and isinstance(above, ast.Attribute | ast.Subscript)) or (
            isinstance(above, ast.Call) and above.func is node
        ):
            node = above
    if not isinstance(source.tree.parents[node], ast.expr | ast.keyword):
        raise Unfit
    name = source.unused_name("value")
    return f"{name} = {source.expression(node)}\n", source.code([spot.statement], [source.replace(node, name)])


def _split_output(spot: Spot, test: str) -> str:
    assignment, rest = extracted(spot, spot.node)
    return assignment + spot.source.nest(f"if {test}:", rest)


class _Hoist:
    """Rewrites one branch so that every rank reaches a statement in it."""

    def __init__(
        self, context: Context, spot: Spot, guard: RankBranch, target: Sequence[ast.stmt], needs: set[str]
    ) -> None:
        self.source, branch = spot.source, guard.branch
        self.target, self.branch = target, branch
        if guard.region != [branch] or branch.orelse:
            raise Unfit
        around = [above for above in self.source.tree.above(target[0]) if isinstance(above, ast.stmt)]
        self.path = around[: around.index(branch)]
        if any(
            not isinstance(outer, _Container) or getattr(outer, "orelse", ()) or is_output(outer) for outer in self.path
        ):
            raise Unfit
        self.common, self.test = split_test(self.source, branch)
        if names.read(branch.test) & names.bound(*branch.body) or names.calls([branch.test], "time", "random", "rand"):
            raise Unfit(_MAY_DISAGREE.format(self.source.expression(branch.test)))
        headers = (spot._replace(statement=outer).running for outer in self.path)
        self.free = self._needed(context, needs.union(*(names.read(*header) for header in headers)))

    def _needed(self, context: Context, needs: set[str]) -> set[ast.stmt]:
        """The other statements that every rank must run: those that feed the target, steer its loop or run a model."""
        blocks = (getattr(outer, "body", []) for outer in (self.branch, *self.path))
        others = [statement for block in blocks for statement in block if statement not in (*self.path, *self.target)]
        last, in_loop = self.target[-1].lineno, any(isinstance(outer, ast.For | ast.While) for outer in self.path)
        free: set[ast.stmt] = set()
        filled = names.read(*self.target)

        def is_needed(statement: ast.stmt) -> bool:
            if is_output(statement):
                return False
            early = statement.lineno < last or (in_loop and statement not in self.branch.body)
            jumps = any(isinstance(part, ast.Break | ast.Continue | ast.Return) for part in ast.walk(statement))
            mode = isinstance(statement, ast.Expr) and called(statement.value) in ("eval", "train")
            feeds = names.bound(statement) | {
                names.root(call) for call in names.calls([statement], "append", "extend", "update")
            }
            return (
                mode
                or (early and _is_empty_start(statement) and bool(feeds & filled))
                or (early and (jumps or bool(feeds & needs)))
                or bool(runs.among(self.source, [statement]))
            )

        runs = context.tracker(ModelCalls)
        while found := [statement for statement in others if statement not in free and is_needed(statement)]:
            free.update(found)
            needs |= names.read(*found)
        if any(isinstance(inner, ast.stmt) and (is_output(inner) or opens_output(inner)) for inner in names.walk(free)):
            raise Unfit
        return free

    def block(self, statements: Sequence[ast.stmt], code: str) -> Iterator[str]:
        source = self.source
        special = {*self.path, *self.target, *self.free}
        for hoisted, group in groupby(statements, special.__contains__):
            run = list(group)
            if not hoisted:
                yield source.nest(f"if {self.test}:", source.code(run, comments=True))
                continue
            for statement in run:
                if statement in self.free:
                    yield source.code([statement], comments=True)
                elif statement is self.target[0]:
                    yield source.comments(statement) + code
                elif isinstance(statement, _Container) and statement in self.path:
                    yield source.comments(statement) + source.nest(
                        source.header(statement), "".join(self.block(statement.body, code))
                    )

    def splice(self, code: str) -> Splice:
        """`code` takes the target's place."""
        body = "".join(self.block(self.branch.body, code))
        body = self.source.nest(f"if {self.common}:", body) if self.common else body
        return self.source.rewrite([self.branch], body)


def branch_inside(
    context: Context, spot: Spot, guard: RankBranch, run: Sequence[ast.stmt], header: str, tail: str
) -> Splice:
    """Every rank enters a block, and the branch's test goes inside that, around `run`. `tail` follows the block."""
    source = spot.source
    hoist = _Hoist(context, spot, guard, run, names.read(ast.parse(f"{header}\n pass")))
    return hoist.splice(source.nest(header, source.nest(f"if {hoist.test}:", source.code(run))) + tail)


def swap_with_branch(context: Context, spot: Spot, guard: RankBranch) -> Splice:
    """The same, for a `with` that is there already."""
    block, source = spot.statement, spot.source
    if not isinstance(block, ast.With) or is_output(block):
        raise Unfit
    hoist = _Hoist(context, spot, guard, [block], names.read(*block.items))
    body = source.nest(f"if {hoist.test}:", source.code(block.body, comments=True))
    return hoist.splice(source.nest(source.header(block), body))


def _guard_output(
    runs: ModelCalls, spot: Spot, statements: Sequence[ast.stmt], test: str, shared: Mapping[ast.stmt, Spot]
) -> Iterator[Splice]:
    source = spot.source

    def stays(statement: ast.stmt) -> bool:
        return statement not in shared and (
            is_output(statement) or (may_be_output(statement) and not runs.among(source, [statement]))
        )

    for guarded, group in groupby(statements, stays):
        run = list(group)
        if guarded:
            if any(inner in shared for inner in names.walk(run)):
                raise Unfit
            yield source.rewrite(run, source.nest(f"if {test}:", source.code(run)))
            continue
        for statement in run:
            if opens_output(statement):
                raise Unfit
            if statement in shared and is_output(statement):
                yield source.rewrite([statement], _split_output(shared[statement], test))
            for part in (statement, *getattr(statement, "handlers", ())):
                for field in ("body", "orelse", "finalbody"):
                    yield from _guard_output(runs, spot, getattr(part, field, ()), test, shared)


def _calls_any_function(caller: Spot, callee: Spot) -> bool:
    """It calls a plain function under another name, as a wrapper does. Its branch may stand before others too."""
    is_by_variable = isinstance(getattr(caller.node, "func", None), ast.Name) and called(caller.node) != callee.home[-1]
    return is_by_variable and callee.home[-1] not in ("forward", "__call__", "__init__")


def on_every_rank(
    context: Context, stack: Sequence[Spot], guard: RankBranch, ranks: Sequence[int], start: int = 0, held: bool = False
) -> list[Splice]:
    """Every rank makes the call that is under the guard, and so runs the functions from level `start` up to it.

    `held`: the statement at level `start` itself is no collective, so it may stay with the ranks that ran it.
    """
    top = stack[guard.level]
    if guard.level > start and _calls_any_function(top, stack[guard.level - 1]):
        raise Unfit
    hoist = _Hoist(
        context,
        top,
        guard,
        [top.statement],
        names.read(top.node if is_output(top.statement) and top.node else top.statement),
    )
    if is_output(top.statement) and top.node is not getattr(top.statement, "value", None):
        splices = [hoist.splice(_split_output(top, hoist.test))]
    elif any(
        isinstance(inner, ast.stmt) and is_output(inner) for inner in names.walk(getattr(top.statement, "body", ()))
    ):
        raise Unfit
    else:
        splices = [hoist.splice(top.source.code([top.statement]))]
    variables = names.read(ast.parse(hoist.test))
    for level in range(start, guard.level):
        spot, test, needed = stack[level], hoist.test, list[Splice]()
        if variables & names.local(top.scope) or not sees_globals_of(spot, top.source, variables):
            get_rank, needed = imports.spell(spot.source, spot.statement, "torch.distributed.get_rank")
            test = f"{get_rank}() == 0" if list(ranks) == [0] else ""
        shared = {} if held and level == start else {spot.statement: spot}
        body = getattr(spot.scope, "body", ())
        if guarded := list(_guard_output(context.tracker(ModelCalls), spot, body, test or "0", shared)):
            if not test:
                raise Unfit
            splices += [*guarded, *needed]
    return splices
