"""Makes a write last that was made inside a gather under ZeRO-3."""

from __future__ import annotations

import ast

from zeroscope.analysis.systems.zero3.snippets import has_master
from zeroscope.analysis.tracking.writes import Loss, LostWrites, Writes
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.branches import chosen_rank
from zeroscope.fixing.edits.models import initialize_call
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, spots
from zeroscope.fixing.edits.weights import Weights
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.order import move_above_optimizer
from zeroscope.fixing.fixes.placing import MASTER_UNDOES, Gather, set_master
from zeroscope.trace.events import Guard


def lost_by(fault: Fault) -> LostWrites:
    for lost in fault.context.tracker(Writes).by_line():
        if lost.evidence.first == fault.event:
            return lost
    raise Unfit


def _block(fault: Fault) -> tuple[Spot, ast.Call]:
    spot = spots(fault.context, given(lost_by(fault).block).stack)[0]
    calls = names.calls(spot.running, "GatheredParameters")
    require(isinstance(spot.statement, ast.With) and len(calls) == 1)
    return spot, calls[0]


def name_modifier(fault: Fault) -> Edit:
    """The block has no `modifier_rank`, or has that of a rank which does not write."""
    loss = lost_by(fault).loss
    require(loss in (Loss.DROPPED, Loss.OTHER_RANK) and fault.use.guard is Guard.CONTEXT)
    (block, call), write = _block(fault), fault.stack[0]
    branches = [outer for outer in write.enclosing if isinstance(outer, ast.If)] if write.home == block.home else []
    writers = [rank for branch in branches if (rank := chosen_rank(write, branch)) is not None]
    writers = [rank for rank in writers if not names.read(rank) & names.bound(block.statement)]
    writer = write.source.expression(writers[0]) if writers else str(min(fault.evidence.firsts))
    source = block.source
    splice = (
        source.replace(call.args[1], writer) if call.args[1:] else source.set_keyword(call, "modifier_rank", writer)
    )
    title = "Name the rank that writes as the `modifier_rank`, whose copy is stored in the shards"
    if fault.use.engine and has_master(fault.context, fault.weight):
        return edit(f"{title}, then set the optimizer's master copy", [splice, *_after_block(fault)], MASTER_UNDOES)
    changes_result = "with no sharding too, the original's block sends another rank's copy over the write"
    return edit(title, [splice], changes_result * (loss is Loss.OTHER_RANK))


def _after_block(fault: Fault) -> list[Splice]:
    block, call = _block(fault)
    gathered = given(names.argument(call, "params", 0))
    many = isinstance(gathered, ast.List | ast.Tuple | ast.Call | ast.ListComp) or len(fault.weights) > 1
    many = many and not Weights(fault.weights, [block]).is_one(gathered)
    code, needed = set_master(block, Gather([block.source.expression(gathered)], many=many))
    return [block.source.after(block.statement, code), *needed]


def write_before_initialize(fault: Fault) -> Edit:
    require(lost_by(fault).loss is Loss.MASTER)
    block = spots(fault.context, given(lost_by(fault).block).stack)
    splices = move_above_optimizer(fault, block, initialize_call(fault.context, fault.weight.model))
    return edit("Make this write before `deepspeed.initialize` takes the master copy", splices, MASTER_UNDOES)


def set_master_copy(fault: Fault) -> Edit:
    require(lost_by(fault).loss is Loss.MASTER)
    return edit("Copy the new shard into the optimizer's master copy", _after_block(fault), MASTER_UNDOES)
