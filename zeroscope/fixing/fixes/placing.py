"""Puts a `GatheredParameters` block where every rank enters it, around as few statements as will do."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.analysis.systems.zero3.snippets import GATHER, SET_MASTER, has_master
from zeroscope.fixing.edits import hoisting, imports, names
from zeroscope.fixing.edits.branches import RankBranch, chosen_rank, outermost_guard
from zeroscope.fixing.edits.decorators import undecorated
from zeroscope.fixing.edits.evenness import callers_of, uneven_loops, why_uneven
from zeroscope.fixing.edits.models import ModelCalls
from zeroscope.fixing.edits.program import Edit, Program
from zeroscope.fixing.edits.source import Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, at_level
from zeroscope.fixing.edits.variation import varies
from zeroscope.fixing.fault import Fault, given, require

MASTER_UNDOES = "with no sharding too, the optimizer's master copy undoes the original's write"
_MOST_GUARDS = 4
_EACH_IN_UNEVEN_CODE = (
    "every rank must enter a gather equally often, and the weight is chosen in a loop or branch that may differ "
    "from rank to rank"
)


class Gather(NamedTuple):
    weights: Sequence[str]
    """Expressions, as the spot's function spells them."""
    writes: bool = False
    before: int = 0
    after: int = 0
    """How many of the statements beside the spot's go into the block."""
    many: bool = False
    """The one expression gives several weights."""

    @property
    def argument(self) -> str:
        return self.weights[0] if len(self.weights) == 1 else f"[{', '.join(self.weights)}]"


def require_in_statement(spot: Spot) -> None:
    require(
        not spot.is_deferred,
        f"the lambda or generator at line {spot.frame.line} runs later, after a block around that line has ended",
    )


def guarded(fault: Fault, program: Program, on_some_ranks: bool) -> tuple[Program, RankBranch | None]:
    """The outermost branch that only some ranks take. An early return or a decorator is first written as an `if`."""
    program = undecorated(program, list(fault.evidence.firsts) == [0])
    for _ in range(_MOST_GUARDS):
        guard = outermost_guard(program.stack, on_some_ranks)
        if guard is None or len(guard.region) == 1:
            return program, guard
        program = program.after([hoisting.as_branch(program.stack[guard.level], guard)])
    raise Unfit


def on_every_rank(fault: Fault, program: Program, on_some_ranks: bool) -> Program:
    """For a spot that is about to become a collective."""
    for _ in range(_MOST_GUARDS):
        program, guard = guarded(fault, program, on_some_ranks)
        if guard is None:
            return program
        splices = hoisting.on_every_rank(fault.context, program.stack, guard, sorted(fault.evidence.firsts))
        program, on_some_ranks = program.after(splices), False
    raise Unfit


def set_master(spot: Spot, gather: Gather) -> tuple[str, list[Splice]]:
    """Copies each shard into the optimizer. That needs no gather, and holds for a padded weight too."""
    setter, needed = imports.spell(spot.source, spot.statement, SET_MASTER)
    is_single = len(gather.weights) == 1 and not gather.many
    name = gather.argument if is_single else spot.source.unused_name("weight")
    # At stages 0 to 2, at which the same script may run, a weight has no `ds_tensor`.
    test = f'if {name}.requires_grad and hasattr({name}, "ds_tensor"):'
    call = spot.source.nest(test, f"{setter}({name}, {name}.ds_tensor)\n")
    return call if is_single else spot.source.nest(f"for {name} in {gather.argument}:", call), needed


def _run(context: Context, spot: Spot, gather: Gather, guard: RankBranch | None) -> list[ast.stmt]:
    """The block goes around a loop whose length may differ between ranks, and around a second branch."""
    loops = uneven_loops(context, spot)
    around = [
        statement
        for statement in spot.enclosing[1 : spot.enclosing.index(guard.region[0]) if guard else None]
        if statement in loops or (guard and isinstance(statement, ast.If) and varies(spot.source, statement.test))
    ]
    if around:
        require(not names.read(ast.parse(gather.argument)) & names.bound(around[-1]), _EACH_IN_UNEVEN_CODE)
        return [around[-1]]
    block = spot.source.siblings(spot.statement)
    at = block.index(spot.statement)
    return block[at - gather.before : at + gather.after + 1]


def _at_caller(program: Program, gather: Gather, level: int) -> tuple[Program, Gather]:
    nodes = (ast.parse(text, mode="eval").body for text in gather.weights)
    weights = [ast.unparse(given(at_level(node, program.stack, 0, level))) for node in nodes]
    return program._replace(stack=program.stack[level:]), Gather(weights, gather.writes, many=gather.many)


def _at_guard(
    fault: Fault, program: Program, gather: Gather, on_some_ranks: bool
) -> tuple[Program, Gather, RankBranch | None]:
    """The gather moves out to the function that has the branch, or else every rank is made to call in."""
    for _ in range(_MOST_GUARDS):
        program, guard = guarded(fault, program, on_some_ranks)
        if guard is not None and guard.level == 0:
            return program, gather, guard
        why = "" if guard else why_uneven(fault.context, callers_of(program.stack[0]))
        if guard is None and not why:
            return program, gather, None
        level, why = guard.level if guard else 1, why and f"every rank must enter a gather equally often, and {why}"
        require(level < len(program.stack), why)
        caller = program.stack[level]
        with contextlib.suppress(Unfit):
            require(not fault.context.tracker(ModelCalls).among(caller.source, [caller.statement]))
            program, gather = _at_caller(program, gather, level)
            continue
        require(guard, why)
        ranks = sorted(fault.evidence.firsts)
        splices = hoisting.on_every_rank(fault.context, program.stack, given(guard), ranks, held=True)
        moved, on_some_ranks = program.after(splices), False
        # Output that has gone under a branch of its own has left the spot's block.
        sizes = [len(version.stack[0].source.siblings(version.stack[0].statement)) for version in (program, moved)]
        program, gather = moved, gather if sizes[0] == sizes[1] else gather._replace(before=0, after=0)
    raise Unfit


def place(fault: Fault, program: Program, gather: Gather, title: str, caveat: str = "") -> Edit:
    on_some_ranks = fault.on_some_ranks and fault.origin[0].statement is fault.stack[0].statement
    require_in_statement(program.stack[0])
    is_branched = guarded(fault, program, on_some_ranks)[1] is not None
    program, gather, guard = _at_guard(fault, program, gather, on_some_ranks)
    spot, context = program.stack[0], fault.context
    require_in_statement(spot)
    source, run = spot.source, _run(context, spot, gather, guard)
    require(not context.tracker(ModelCalls).among(source, run) or fault.finding.kind == "no-engine")
    require(not names.read(ast.parse(gather.argument)) & names.bound(*run[:-1]))
    gatherer, needed = imports.spell(source, run[0], GATHER)
    modifier = ""
    if gather.writes:
        writer = guard and chosen_rank(spot, guard.branch)
        modifier = f", modifier_rank={source.expression(writer) if writer else min(fault.evidence.firsts)}"
    header, tail = f"with {gatherer}({gather.argument}{modifier}):", ""
    if gather.writes and fault.use.engine and has_master(context, fault.weight):
        require(not any(isinstance(node, ast.Return) for node in names.walk(run)))
        tail, more = set_master(spot, gather)
        needed, title = needed + more, f"{title}, then set the optimizer's master copy"
    if guard is None:
        block = source.rewrite(run, source.nest(header, source.code(run)) + tail)
    else:
        block = hoisting.branch_inside(context, spot, guard, run, header, tail)
    title += ". Every rank must enter a gather, so put the branch inside it" * is_branched
    return program.edit(title, [block, *needed], MASTER_UNDOES * bool(tail), caveat)
