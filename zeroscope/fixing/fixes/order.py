"""Puts the steps of a program's set-up in the order that sharding needs."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.models import ModelCalls, engine_variable, initialize_call
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Splice
from zeroscope.fixing.edits.spots import Spot, side_by_side, spots
from zeroscope.fixing.fault import Fault, given, require, require_always_sharded
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Obstacle, Replacement, Untrained


def move_above_optimizer(fault: Fault, change: Sequence[Spot], made: Sequence[Spot]) -> list[Splice]:
    """Moves a statement above `deepspeed.initialize`, and above the optimizer that is given to it."""
    source, moved, initialize = side_by_side(change, made)
    require(initialize.lineno < moved.lineno and made[0].statement is initialize)
    runs = fault.context.tracker(ModelCalls).among(source, source.run(initialize, moved)[1:])
    require(not runs, "the model runs before this change, so moving the change would alter what it computes there")
    block = source.siblings(initialize)
    inputs = names.read(
        *(keyword.value for keyword in made[0].call.keywords if keyword.arg in ("optimizer", "model_parameters"))
    )
    first = initialize
    for statement in reversed(block[: block.index(initialize)]):
        if names.bound(statement) & inputs and names.calls([statement], "parameters", "named_parameters"):
            first = statement
        elif names.bound(statement) & inputs and not names.bound(statement) & names.read(moved):
            first, inputs = statement, inputs | (names.read(statement) - names.read(moved))
    # `deepspeed.initialize` moves the model to the engine's device by itself.
    device = f"{engine_variable(made[0])}.device"
    moves = [call for call in names.calls([moved], "to") if list(map(ast.unparse, call.args)) == [device]]
    code = source.code(
        [moved], [source.replace(call, source.text_of(given(receiver(call)))) for call in moves], comments=True
    )
    require(not names.read(ast.parse(code)) & names.bound(*source.run(first, moved)[:-1]))
    return [source.before(first, code), source.rewrite([moved], "", comments=True)]


def swap_before_initialize(fault: Fault) -> Edit:
    swap = fault.detail(Replacement)
    require(not swap.by)
    require(
        fault.event.step == 0,
        "the parameter is replaced during training, and what should take its place is your choice",
    )
    splices = move_above_optimizer(fault, fault.stack, initialize_call(fault.context, fault.weight.model))
    changes_result = "with no sharding too, the original's optimizer never gets the new parameters"
    return edit(
        "Make this change before the optimizer and `deepspeed.initialize` take the model", splices, changes_result
    )


def build_optimizer_last(fault: Fault) -> Edit:
    swap = fault.detail(Replacement)
    require(swap.by in ("fully_shard", "parallelize_module"))
    last = fault.evidence.lasts[fault.event.rank]
    source, built, sharded = side_by_side(spots(fault.context, swap.holder_stack), spots(fault.context, last.stack))
    require(built.lineno < sharded.lineno)
    moved, variables = [built], names.bound(built)
    for statement in source.run(built, sharded)[1:-1]:
        if names.read(statement) & variables:
            moved.append(statement)
            variables |= names.bound(statement)
    require(not names.read(sharded) & variables)
    code = "".join(source.code([statement], comments=True) for statement in moved)
    splices = [source.after(sharded, code), *(source.rewrite([statement], "", comments=True) for statement in moved)]
    return edit(f"Build the optimizer after the last call of `{swap.by}`", splices)


def reshard_before_optimizer(fault: Fault) -> Edit:
    fact = fault.detail(Untrained)
    require(fact.obstacle is Obstacle.TEMPORARY)
    require_always_sharded(fault)
    built = spots(fault.context, fact.built_stack)[0]
    lists = names.calls([built.statement], "parameters", "named_parameters")
    require(lists and called(lists[0]))
    model = built.source.expression(given(receiver(lists[0])))
    title = "Reshard the model, so that the optimizer takes its shards and not the gathered weights"
    return edit(title, [built.source.before(built.statement, f"{model}.reshard()\n")])
