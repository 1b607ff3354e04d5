"""Gathers the weights that a statement reads or writes under ZeRO-3."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import takewhile

from zeroscope.fixing.edits import hoisting, names
from zeroscope.fixing.edits.aliases import aliased
from zeroscope.fixing.edits.loops import comprehension_of, unrolled
from zeroscope.fixing.edits.models import ModelCalls, model_variable, path_from
from zeroscope.fixing.edits.program import Edit, Program
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, is_path
from zeroscope.fixing.edits.weights import Weights, is_written
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.placing import Gather, place, require_in_statement
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Access, Cause, Guard, Route, State

_LONGEST_GAP = 3
"""Statements with no use of the weight that a block may take in, to reach the next one that has."""
_IN_THE_LOSS = (
    "the weight is part of the loss, so it must be used inside the model's `forward`, and where is your choice"
)
_OF_A_MODULE = ("parameters", "named_parameters", "state_dict", "load_state_dict")


def reaches_backward(fault: Fault) -> bool:
    if not fault.use.needs_grad or fault.use.access is not Access.READ:
        return False
    for spot in fault.stack:
        reaches, returned = names.follow_gradient(spot.source.tree, spot.node or spot.statement)
        if reaches or not returned:
            return reaches
    return False


def require_gatherable(fault: Fault) -> None:
    require(fault.weight.capabilities.has_placeholders)
    require(not reaches_backward(fault), _IN_THE_LOSS)
    require(not fault.use.engine_forward, "a gather inside the engine's forward would release what its hooks hold")
    use = fault.use
    require(use.guard is Guard.NONE or use.route not in (Route.DIRECT, Route.ALIAS))
    require(use.route not in (Route.RELEASED_ALIAS, Route.STALE_ALIAS), "no gather reaches the alias of an earlier one")
    in_block = use.interrupted or (use.state is State.GATHERED and use.gathered_by is Cause.CONTEXT)
    require(not in_block, "it is inside a gather of the weight already, and DeepSpeed refuses a second one there")


def _owner(node: ast.expr) -> str:
    return ast.unparse(getattr(node, "value", node))


def _neighbours(fault: Fault, program: Program, weights: Weights, found: list[ast.expr], step: int) -> int:
    """How many statements before or after the spot's use the same layer. Their weights are added to `found`."""
    spot = program.stack[0]
    block, owners = spot.source.siblings(spot.statement), set(map(_owner, found))
    at, variables = block.index(spot.statement), names.read(*found)
    aliases = names.bound(spot.statement) if fault.writes and fault.use.route is not Route.DIRECT else set()
    taken = 0
    for distance, statement in enumerate(block[at + 1 :] if step > 0 else block[:at][::-1], 1):
        is_barrier = fault.context.tracker(ModelCalls).among(spot.source, [statement]) or names.calls(
            [statement], "GatheredParameters"
        )
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if is_barrier or is_definition or names.bound(statement) & variables or distance - taken > _LONGEST_GAP + 1:
            break
        same = [use for use in weights.among([statement]) if _owner(use) in owners]
        if same or names.read(statement) & aliases:
            found += same
            taken = distance
        elif step < 0 or weights.among([statement]):
            break
    return taken


def _named(fault: Fault, program: Program) -> tuple[Weights, list[ast.expr]]:
    spot, catalog = program.stack[0], fault.context.catalog
    ours = Weights(fault.weights, program.stack).among([spot.node] if spot.node else spot.running)
    weights = Weights((weight for weight in catalog.parameters if weight.capabilities.has_placeholders), program.stack)
    found = weights.among(spot.running)
    require(ours or (found and spot.node is not None and not names.calls([spot.node], *_OF_A_MODULE)))
    if not fault.writes:  # what the line changed in place and was not seen to write is no partitioned weight
        found = [use for use in found if not (isinstance(use, ast.Name) and is_written(spot.source.tree, use))] or found
    return weights, found


def _gather_named(fault: Fault, program: Program) -> Edit:
    spot = program.stack[0]
    require_in_statement(spot)
    _, found = _named(fault, program)
    looped = [(use, comprehension_of(spot, use)) for use in found]
    for node, comprehension in looped:
        if comprehension is not None:
            inside = spot.node if spot.node in list(ast.walk(comprehension))[1:] else None
            is_item = inside is not None and node in ast.walk(inside)
            program = unrolled(program, comprehension, given(inside) if is_item else node)
            break
    spot = program.stack[0]
    if fault.context.tracker(ModelCalls).among(spot.source, spot.running):
        assignment, rest = hoisting.extracted(spot, spot.node)
        program = program.after([spot.source.rewrite([spot.statement], assignment + rest)])
        spot = program.stack[0]
    weights, found = _named(fault, program)
    require(not any(comprehension_of(spot, use) for use in found))
    before, after = (_neighbours(fault, program, weights, found, step) for step in (-1, 1))
    writes = fault.writes or any(is_written(spot.source.tree, use) for use in found)
    if (alias := aliased(spot, weights)) is not None and alias.writes:
        found, before, after, writes = alias.weights, 0, alias.after, True
    spelled = list({ast.unparse(use): spot.source.expression(use) for use in found}.values())
    in_loop = any(
        names.bound(loop.target) & names.read(*found) for loop in names.loops_around(spot.source.tree, found[0])
    )
    what = "one weight at a time" if in_loop else "the weights" if len(spelled) > 1 else "the weight"
    title = (
        f"Gather {what} for this write, with a `modifier_rank` that stores it"
        if writes
        else f"Gather {what} for this use"
    )
    return place(fault, program, Gather(spelled, writes, before, after), title)


def gather_named_weights(fault: Fault) -> Edit:
    """The statement spells the weights, or loops over them."""
    require_gatherable(fault)
    require(fault.use.access is not Access.SHAPE or fault.writes or not fault.finding.stack[-1].user)
    return _gather_named(fault, Program(fault.origin))


def gather_state_dict_items(fault: Fault) -> Edit:
    """A loop over `state_dict()` gets the weights themselves, which can be gathered one at a time."""
    require_gatherable(fault)
    taken, spot = fault.origin[0], fault.stack[0]
    require(called(taken.node) == "state_dict" and spot.node is not None and taken.source is spot.source)
    loops = names.loops_around(spot.source.tree, given(spot.node))
    require(taken.call in names.walk(loop.iter for loop in loops))
    return _gather_named(fault, Program(fault.stack).after([taken.source.set_keyword(taken.call, "keep_vars", "True")]))


def _may_call_module(fault: Fault, spot: Spot) -> bool:
    """The spot's call is neither the operator itself, nor a method of one of the user's other classes."""
    frames = fault.finding.stack
    below = frames[frames.index(spot.frame) + 1 :] if spot.frame in frames else ()
    if below and below[0].user:
        owner = below[0].function.rpartition(".")[0].rpartition(".")[2]
        return any(module.class_name == owner for module in fault.context.catalog.modules)
    return called(spot.node) != fault.use.operator


def _holders(fault: Fault, spot: Spot) -> Iterator[str]:
    """Expressions of the statement that may be the module which has the weights, likeliest first."""
    running: Sequence[ast.AST] = [spot.node] if spot.node else spot.running
    calls = [*names.calls(running, *_OF_A_MODULE), *names.calls(spot.running, *_OF_A_MODULE)]
    nodes = [getattr(call.func, "value", None) for call in calls]
    if isinstance(call := spot.node, ast.Call):
        if called(call) in ("deepcopy", "save"):
            nodes += call.args[:1]
        elif _may_call_module(fault, spot):
            nodes.append(getattr(call.func, "value", call.func))
    model = model_variable(fault.context, fault.weight.model, spot)
    imported = names.bound(
        *(node for node in spot.source.tree.parents if isinstance(node, ast.Import | ast.ImportFrom))
    )
    for node in nodes:
        is_variable = node is not None and names.root(node) not in imported | spot.source.tree.functions.keys()
        if node is not None and is_variable and is_path(node) and not comprehension_of(spot, node):
            yield spot.source.expression(node)
    if model:
        yield model


def _gather_many(fault: Fault, spot: Spot, weights: str, size: int) -> Edit:
    caveat = f"It gathers `{weights}` at once, as this one statement needs them all: {fault.cost(size)}."
    title = "Gather the weights for this call" + ", with a `modifier_rank` that stores its writes" * fault.writes
    program = Program(fault.origin[fault.origin.index(spot) :])
    return place(fault, program, Gather([weights], fault.writes, many=True), title, caveat)


def gather_touched_module(fault: Fault) -> Edit:
    """The statement does not spell the weights, and a run that went on to its end showed which ones it touches."""
    require_gatherable(fault)
    require(not fault.ended_early and fault.use.access is not Access.SAVE)
    spot = fault.origin[0]
    require(fault.use.access is not Access.SHAPE or fault.writes or not fault.finding.stack[-1].user)
    require(not Weights(fault.weights, fault.origin).among(spot.running))
    model = model_variable(fault.context, fault.weight.model, spot)
    require(model)
    if len(fault.weights) == 1:
        gather = Gather([path_from(model, fault.weight.name)], fault.writes)
        return place(fault, Program(fault.origin), gather, "Gather the weight that this call uses")
    levels = zip(*(weight.name.split(".")[:-1] for weight in fault.weights), strict=False)
    path = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    require(path)
    size = sum(weight.nbytes for weight in fault.weights)
    return _gather_many(fault, spot, f"{path_from(model, '.'.join(path))}.parameters()", size)


def gather_module(fault: Fault) -> Edit:
    """The last resort, for a call that needs all of a module's weights at one time."""
    require_gatherable(fault)
    require(fault.use.access is not Access.SHAPE or fault.writes or not fault.finding.stack[-1].user)
    spot = fault.origin[0]
    require(not Weights(fault.weights, fault.origin).among(spot.running))
    for holder in _holders(fault, spot):
        size = sum(weight.nbytes for weight in fault.context.catalog.weights_of(fault.weight.model))
        return _gather_many(fault, spot, f"{holder}.parameters()", size)
    raise Unfit
