"""Makes a call go through the hooks or the wrapper that it had passed by."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.models import engine_variable, initialize_call
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, at_level, sees_globals_of, spots
from zeroscope.fixing.fault import Fault, given, require, require_always_sharded
from zeroscope.syntax.tree import called
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Bypass, Kind, Obstacle, Untrained


def call_module(fault: Fault) -> Edit:
    require(fault.finding.cause is FindingCause.FORWARD_CALLED_DIRECTLY)
    for spot in fault.stack:
        if called(spot.node) == "forward" and called(module := given(receiver(spot.call))) != "super":
            splice = spot.source.replace(spot.call.func, spot.source.text_of(module))
            return edit("Call the module itself, so that its hooks run", [splice])
    raise Unfit


def call_wrapper(fault: Fault) -> Edit:
    context, spot = fault.context, fault.stack[0]
    rank = given(context.run).rank(fault.event.rank)
    facts = given(context.run).events(rank, rank.positions(Kind.FACT))
    require(any(isinstance(fact.detail, Bypass) and context.site(fact.stack) == spot.frame for fact in facts))
    engine = given(context.engine_of(fault.weight.model))[0]
    callee, source = spot.call.func, spot.source
    if isinstance(callee, ast.Attribute) and callee.attr == "module":
        wrapper = source.text_of(callee.value)
    else:
        require_always_sharded(fault)
        made = spots(fault.context, engine.stack)[0]
        wrapper = engine_variable(made)
        require(made.home == spot.home or sees_globals_of(spot, made.source, names.read(ast.parse(wrapper))))
    changes_result = "the original never averages its gradients, with or without sharding"
    return edit("Call the wrapper, which averages the gradients", [source.replace(callee, wrapper)], changes_result)


def _last_sharding(stack: Sequence[Spot], start: int) -> tuple[int, ast.stmt]:
    """The nearest earlier statement that calls `fully_shard`, and the level of the frame that has it."""
    for level, spot in list(enumerate(stack))[start:]:
        for statement in spot.enclosing:
            block = spot.source.siblings(statement)
            for earlier in reversed(block[: block.index(statement)]):
                if not isinstance(earlier, ast.FunctionDef) and names.calls([earlier], "fully_shard"):
                    return level, earlier
    raise Unfit


def register_method(fault: Fault) -> Edit:
    method = fault.use.method
    require(method.isidentifier())
    level = given(next((at for at, spot in enumerate(fault.stack) if called(spot.node) == method), None))
    outer, sharded = _last_sharding(fault.stack, level)
    source = fault.stack[outer].source
    model = given(at_level(given(receiver(fault.stack[level].call)), fault.stack, level, outer))
    register, needed = imports.spell(
        source, sharded, "torch.distributed.fsdp.register_fsdp_forward_method", by_name=True
    )
    code = f'{register}({ast.unparse(model)}, "{method}")\n'
    title = f"Have FSDP2 gather the unit for `{method}` as it does for `forward`"
    return edit(title, [source.after(sharded, code), *needed])


def step_engine(fault: Fault) -> Edit:
    require(fault.detail(Untrained).obstacle is Obstacle.CLIENT_STEPPED)
    require_always_sharded(fault)
    spot, made = fault.stack[0], initialize_call(fault.context, fault.weight.model)[0]
    source, optimizer = spot.source, ast.unparse(given(receiver(spot.call)))
    require(called(spot.node) == "step")
    backwards = [call for call in names.calls([spot.scope], "backward") if call.args and receiver(call)]
    engine = source.expression(given(receiver(backwards[0]))) if backwards else engine_variable(made)
    # The engine clears the gradients, and steps the scheduler that it was given.
    scheduler = names.argument(made.call, "lr_scheduler")
    idle = {f"{optimizer}.zero_grad", *([f"{ast.unparse(scheduler)}.step"] if scheduler else [])}
    gone = [statement for statement in source.siblings(spot.statement) if isinstance(statement, ast.Expr)]
    gone = [
        statement
        for statement in gone
        if isinstance(statement.value, ast.Call) and ast.unparse(statement.value.func) in idle
    ]
    splices = [source.replace(spot.call, f"{engine}.step()"), *(source.rewrite([statement], "") for statement in gone)]
    changes_result = "with no sharding too, the original's own step passes by the engine's master copy and accumulation"
    return edit("Step the engine, which also clears the gradients", splices, changes_result)
