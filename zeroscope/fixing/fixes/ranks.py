"""Has every rank make a call that only some made."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from zeroscope.analysis.explain.divergence import GENERATE_ON_EVERY_RANK
from zeroscope.fixing.edits import hoisting, names
from zeroscope.fixing.edits.branches import outermost_guard
from zeroscope.fixing.edits.decorators import undecorated
from zeroscope.fixing.edits.program import Edit, Program, edit
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, spots
from zeroscope.fixing.edits.variation import picks_ranks
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.placing import guarded
from zeroscope.syntax.tree import called
from zeroscope.trace.verdict import Side

_YOUR_CHOICE = (
    "the branch depends on each rank's data, so ranks can take different paths. How they should agree is your choice"
)


def _sides(fault: Fault) -> Iterator[tuple[Side, list[Spot]]]:
    for side in fault.finding.sides:
        if any(frame.user for frame in side.stack):
            stack = spots(fault.context, side.stack)
            inner = [level for level, spot in enumerate(stack) if getattr(spot.scope, "name", "") == "forward"]
            yield side, stack[inner[-1] + 1 :] if inner and inner[-1] + 1 < len(stack) else stack


def _by_rank(fault: Fault) -> tuple[Side, Program]:
    for side, stack in _sides(fault):
        program = undecorated(Program(stack), list(side.ranks) == [0])
        guard = outermost_guard(program.stack, False)
        if guard is not None and picks_ranks(program.stack[guard.level].source, guard.branch.test):
            require(
                not names.calls(guard.region, "backward"),
                "only some ranks train here, and what the others should do is your choice",
            )
            return side, program
    raise Unfit(_YOUR_CHOICE)


def call_on_every_rank(fault: Fault) -> Edit:
    side, program = _by_rank(fault)
    program, guard = guarded(fault, program, False)
    spot = program.stack[0]
    if isinstance(spot.statement, ast.With) and given(guard).level == 0:
        swap = hoisting.swap_with_branch(fault.context, spot, given(guard))
        return program.edit("Enter the gather on every rank, and put the branch inside it", [swap])
    splices = hoisting.on_every_rank(fault.context, program.stack, given(guard), side.ranks)
    title = "This call is a collective, so make it on every rank, and keep only the logging and saving under the `if`"
    return program.edit(title, splices)


def generate_in_step(fault: Fault) -> Edit:
    require(GENERATE_ON_EVERY_RANK in fault.finding.advice)
    for side, stack in _sides(fault):
        inside = any(frame.name == "generate" and frame.is_in("transformers") for frame in side.stack)
        if inside and called(stack[0].node) == "generate" and outermost_guard(stack, False) is None:
            splice = stack[0].source.set_keyword(stack[0].call, "synced_gpus", "True")
            return edit("Keep ranks that have finished in step with the rest", [splice])
    raise Unfit
