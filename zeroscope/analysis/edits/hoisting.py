"""Takes code out of a branch that only some ranks enter, and leaves under its test what prints or saves."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from zeroscope.analysis.context import Context
from zeroscope.analysis.edits import imports, names
from zeroscope.analysis.edits.branches import Guard, split_test
from zeroscope.analysis.edits.models import ModelCalls
from zeroscope.analysis.edits.source import Splice, Unfit
from zeroscope.analysis.edits.spots import Spot, sees_globals_of
from zeroscope.trace.syntax.tree import Comprehension, called

_OUTPUT = (
    "print", "pprint", "open", "write", "write_text", "save", "savefig", "save_file", "dump", "to_csv",
    "makedirs", "mkdir", "set_description", "set_postfix", "add_text", "add_image", "writerow",
    "log", "log_metric", "log_metrics", "debug", "info", "warning", "add_scalar", "add_histogram",
)  # fmt: skip
_Container = ast.With | ast.For | ast.While | ast.If
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, Comprehension)


def _is_output(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return bool(names.calls(statement.items, "open"))
    return isinstance(statement, ast.Expr) and called(statement.value) in _OUTPUT


def _is_empty_start(statement: ast.stmt) -> bool:
    """It costs nothing, so it needs no branch of its own."""
    value = statement.value if isinstance(statement, ast.Assign) else None
    return value is not None and (ast.unparse(value) in ("[]", "{}", "0", "0.0") or called(value) == "state_dict")


def as_branch(spot: Spot, guard: Guard) -> Splice:
    """`if rank != 0: return` and what follows it, as `if rank == 0:` around what follows."""
    source, branch = spot.source, guard.branch
    leave, around = branch.body[0], source.tree.parents[branch]
    returns = isinstance(leave, ast.Return) and leave.value is None and around is spot.scope
    if branch.orelse or not (returns or (isinstance(leave, ast.Continue) and isinstance(around, ast.For | ast.While))):
        raise Unfit
    test, rest = branch.test, source.tree.block(branch)
    body = source.nest(f"if {ast.unparse(_negated(test))}:", source.code(rest, comments=True))
    return source.rewrite([branch, *rest], body)


def _negated(test: ast.expr) -> ast.expr:
    opposites: dict[type[ast.cmpop], ast.cmpop] = {ast.Eq: ast.NotEq(), ast.NotEq: ast.Eq()}
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in opposites:
        return ast.Compare(test.left, [opposites[type(test.ops[0])]], test.comparators)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return ast.BoolOp(ast.And(), [_negated(one) for one in test.values])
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

    def __init__(self, context: Context, spot: Spot, guard: Guard, target: Sequence[ast.stmt], needs: set[str]) -> None:
        self.source, branch = spot.source, guard.branch
        self.target, self.branch = target, branch
        if guard.region != [branch] or branch.orelse:
            raise Unfit
        around = [one for one in self.source.tree.above(target[0]) if isinstance(one, ast.stmt)]
        self.path = around[: around.index(branch)]
        if any(not isinstance(one, _Container) or getattr(one, "orelse", ()) or _is_output(one) for one in self.path):
            raise Unfit
        self.common, self.test = split_test(self.source, branch)
        if names.read(branch.test) & names.bound(*branch.body) or names.calls([branch.test], "time", "random", "rand"):
            raise Unfit
        headers = (spot._replace(statement=one).running for one in self.path)
        self.free = self._needed(context, needs.union(*(names.read(*header) for header in headers)))

    def _needed(self, context: Context, needs: set[str]) -> set[ast.stmt]:
        """The other statements that every rank must run: those that feed the target, steer its loop or run a model."""
        blocks = (getattr(one, "body", []) for one in (self.branch, *self.path))
        others = [one for block in blocks for one in block if one not in (*self.path, *self.target)]
        last, in_loop = self.target[-1].lineno, any(isinstance(one, ast.For | ast.While) for one in self.path)
        free: set[ast.stmt] = set()
        filled = names.read(*self.target)

        def is_needed(one: ast.stmt) -> bool:
            if _is_output(one):
                return False
            early = one.lineno < last or (in_loop and one not in self.branch.body)
            jumps = any(isinstance(part, ast.Break | ast.Continue | ast.Return) for part in ast.walk(one))
            mode = isinstance(one, ast.Expr) and called(one.value) in ("eval", "train")
            feeds = names.bound(one) | {names.root(call) for call in names.calls([one], "append", "extend", "update")}
            return (
                mode
                or (early and _is_empty_start(one) and bool(feeds & filled))
                or (early and (jumps or bool(feeds & needs)))
                or bool(runs.among(self.source, [one]))
            )

        runs = context.tracker(ModelCalls)
        while found := [one for one in others if one not in free and is_needed(one)]:
            free.update(found)
            needs |= names.read(*found)
        if any(isinstance(one, ast.stmt) and _is_output(one) for one in names.walk(free)):
            raise Unfit
        return free

    def block(self, statements: Sequence[ast.stmt], code: str) -> Iterator[str]:
        source = self.source
        special = {*self.path, *self.target, *self.free}
        for hoisted, group in groupby(statements, special.__contains__):
            run = list(group)
            if not hoisted:
                yield source.nest(f"if {self.test}:", source.code(run, comments=True))
            for one in run if hoisted else ():
                if one in self.free:
                    yield source.code([one], comments=True)
                elif one is self.target[0]:
                    yield source.comments(one) + code
                elif isinstance(one, _Container) and one in self.path:
                    yield source.comments(one) + source.nest(source.header(one), "".join(self.block(one.body, code)))

    def splice(self, code: str) -> Splice:
        """`code` takes the target's place."""
        body = "".join(self.block(self.branch.body, code))
        body = self.source.nest(f"if {self.common}:", body) if self.common else body
        return self.source.rewrite([self.branch], body)


def branch_inside(
    context: Context, spot: Spot, guard: Guard, run: Sequence[ast.stmt], header: str, tail: str
) -> Splice:
    """Every rank enters a block, and the branch's test goes inside that, around `run`. `tail` follows the block."""
    source = spot.source
    hoist = _Hoist(context, spot, guard, run, names.read(ast.parse(f"{header}\n pass")))
    return hoist.splice(source.nest(header, source.nest(f"if {hoist.test}:", source.code(run))) + tail)


def swap_with_branch(context: Context, spot: Spot, guard: Guard) -> Splice:
    """The same, for a `with` that is there already."""
    block, source = spot.statement, spot.source
    if not isinstance(block, ast.With) or _is_output(block):
        raise Unfit
    hoist = _Hoist(context, spot, guard, [block], names.read(*block.items))
    body = source.nest(f"if {hoist.test}:", source.code(block.body, comments=True))
    return hoist.splice(source.nest(source.header(block), body))


def _guard_output(
    spot: Spot, statements: Sequence[ast.stmt], test: str, shared: Mapping[ast.stmt, Spot]
) -> Iterator[Splice]:
    source = spot.source
    for guarded, group in groupby(statements, lambda one: _is_output(one) and one not in shared):
        run = list(group)
        if guarded:
            if any(one in shared for one in names.walk(run)):
                raise Unfit
            yield source.rewrite(run, source.nest(f"if {test}:", source.code(run)))
        for one in () if guarded else run:
            if one in shared and _is_output(one):
                yield source.rewrite([one], _split_output(shared[one], test))
            for field in ("body", "orelse", "finalbody"):
                yield from _guard_output(spot, getattr(one, field, ()), test, shared)


def on_every_rank(
    context: Context, stack: Sequence[Spot], guard: Guard, ranks: Sequence[int], start: int = 0, held: bool = False
) -> list[Splice]:
    """Every rank makes the call that is under the guard, and so runs the functions from level `start` up to it.

    `held`: the statement at level `start` itself is no collective, so it may stay with the ranks that ran it.
    """
    top = stack[guard.level]
    hoist = _Hoist(
        context,
        top,
        guard,
        [top.statement],
        names.read(top.node if _is_output(top.statement) and top.node else top.statement),
    )
    if _is_output(top.statement) and top.node is not getattr(top.statement, "value", None):
        splices = [hoist.splice(_split_output(top, hoist.test))]
    elif any(isinstance(one, ast.stmt) and _is_output(one) for one in names.walk(getattr(top.statement, "body", ()))):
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
        if guarded := list(_guard_output(spot, getattr(spot.scope, "body", ()), test or "0", shared)):
            if not test:
                raise Unfit
            splices += [*guarded, *needed]
    return splices
