"""Makes a weight whole for a use outside forward, under FSDP."""

from __future__ import annotations

from zeroscope.fixing.edits import hoisting, imports
from zeroscope.fixing.edits.models import ModelCalls, engine_variable, path_from
from zeroscope.fixing.edits.program import Edit, Program
from zeroscope.fixing.edits.spots import sees_globals_of, spots
from zeroscope.fixing.edits.weights import Weights, is_written
from zeroscope.fixing.fault import Fault, given, require, require_always_sharded
from zeroscope.fixing.fixes.gathers import reaches_backward
from zeroscope.fixing.fixes.placing import guarded, on_every_rank, require_in_statement
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access, Guard, Route


def _require_outside_forward(fault: Fault) -> None:
    require(fault.use.module < 0 and all(getattr(spot.scope, "name", "") != "forward" for spot in fault.stack))
    require(not reaches_backward(fault))


def take_full_tensor(fault: Fault) -> Edit:
    require(fault.weight.system is System.FSDP2 and fault.use.access is Access.MIX)
    require_always_sharded(fault)
    _require_outside_forward(fault)
    program = on_every_rank(fault, Program(fault.stack), fault.on_some_ranks)
    spot = program.stack[0]
    found = Weights(fault.weights, program.stack).among(spot.running)
    found = [use for use in found if not is_written(spot.source.tree, use)]
    splices = [spot.source.replace(use, f"{spot.source.text_of(use)}.full_tensor()") for use in found]
    return program.edit("Outside forward, take the whole value with `full_tensor()`, on every rank", splices)


def summon_unit(fault: Fault) -> Edit:
    context, weights = fault.context, fault.weights
    require(fault.weight.system is System.FSDP1 and fault.use.access in (Access.READ, Access.WRITE))
    require(fault.use.guard is Guard.NONE and fault.use.route in (Route.DIRECT, Route.ALIAS, Route.EMPTY_ALIAS))
    _require_outside_forward(fault)
    program, guard = guarded(fault, Program(fault.stack), fault.on_some_ranks)
    spot, made = program.stack[0], spots(context, given(context.engine_of(fault.weight.model))[0].stack)[0]
    require_in_statement(spot)
    require(guard is None or (guard.level == 0 and not fault.writes))
    source, wrapper = spot.source, engine_variable(made)
    require(made.home == spot.home or (len(made.home) == 1 and sees_globals_of(spot, made.source, {wrapper})))
    require(not context.tracker(ModelCalls).among(source, [spot.statement]))
    units, caveat = {weight.unit for weight in weights}, ""
    if len(units) == 1 and fault.weight.unit >= 0 and not fault.ended_early:
        arguments = f"{path_from(wrapper, context.catalog.modules[fault.weight.unit].path)}, recurse=False"
    else:
        size = sum(weight.nbytes for weight in context.catalog.weights_of(fault.weight.model))
        arguments, caveat = wrapper, f"It gathers all of `{wrapper}` at once: {fault.cost(size)}."
    fsdp, needed = imports.spell(
        source, spot.statement, "torch.distributed.fsdp.FullyShardedDataParallel", by_name=True
    )
    header = f"with {fsdp}.summon_full_params({arguments}{'' if fault.writes else ', writeback=False'}):"
    if guard is None:
        block = source.rewrite([spot.statement], source.nest(header, source.code([spot.statement])))
    else:
        block = hoisting.branch_inside(context, spot, guard, [spot.statement], header, "")
    return program.edit("Gather the weights with `summon_full_params`, on every rank", [block, *needed], caveat=caveat)
