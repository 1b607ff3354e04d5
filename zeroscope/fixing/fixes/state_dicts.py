"""Saves and loads a sharded model with one weight gathered at a time."""

from __future__ import annotations

import ast

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.branches import outermost_guard, split_test
from zeroscope.fixing.edits.loops import comprehension_of
from zeroscope.fixing.edits.program import Edit, Program
from zeroscope.fixing.edits.source import Splice
from zeroscope.fixing.edits.spots import Spot, is_path
from zeroscope.fixing.edits.variation import picks_ranks
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.gathers import require_gatherable
from zeroscope.fixing.fixes.placing import Gather, on_every_rank, place
from zeroscope.syntax.tree import called
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access


def _module(spot: Spot, method: str) -> str:
    require(called(spot.node) == method and not hasattr(spot.statement, "body"))
    module = given(receiver(spot.call))
    require(is_path(module) and comprehension_of(spot, module) is None)
    return spot.source.expression(module)


def _in_variable(spot: Spot, node: ast.expr) -> tuple[str, str, str]:
    """The variable that holds an expression's value, the code that assigns it, and the rest of the statement."""
    source, statement = spot.source, spot.statement
    if isinstance(statement, ast.Assign) and statement.value is node and isinstance(statement.targets[0], ast.Name):
        return statement.targets[0].id, source.code([statement]), ""
    name = source.unused_name("state")
    return name, f"{name} = {source.expression(node)}\n", source.code([statement], [source.replace(node, name)])


def _savers_test(fault: Fault, variable: str) -> str:
    """The test of the rank under which alone the variable is read, so that the other ranks need no copy."""
    made, guard = fault.origin[0], outermost_guard(fault.stack[:1], False)
    tree = made.source.tree
    if guard is None or made.home != fault.stack[0].home or guard.branch in made.enclosing or guard.branch.orelse:
        return ""
    inside = set(names.walk(guard.branch.body))
    only_there = all(read in inside for read in tree.reads.get(variable, ()))
    steady = picks_ranks(made.source, guard.branch.test) and guard.branch in tree.block(made.statement)[:1]
    return split_test(made.source, guard.branch)[1] if only_there and steady else ""


def fill_state_dict(fault: Fault) -> Edit:
    require_gatherable(fault)
    require(not fault.writes)
    spot = fault.origin[0]
    source, module = spot.source, _module(spot, "state_dict")
    require(not spot.call.args and not spot.call.keywords)
    state, assignment, rest = _in_variable(spot, spot.call)
    name, weight = source.unused_name("name"), source.unused_name("weight")
    saved = fault.use.access is Access.SAVE
    copy = f'{weight}.detach().to("cpu", copy=True)' if saved else f"{weight}.detach().clone()"
    body = f"{state}[{name}] = {copy}\n"
    loop = f"for {name}, {weight} in {module}.named_parameters(remove_duplicate=False):"
    test, needed = _savers_test(fault, state), list[Splice]()
    guard = outermost_guard(fault.origin, False)
    if (
        saved
        and guard
        and guard.level
        and spot.statement is fault.stack[0].statement
        and list(fault.evidence.firsts) == [0]
    ):
        get_rank, needed = imports.spell(source, spot.statement, "torch.distributed.get_rank")
        test = f"{get_rank}() == 0"
    code = assignment + source.nest(loop, source.nest(f"if {test}:", body) if test else body) + rest
    program = Program(fault.origin).after([source.rewrite([spot.statement], code), *needed], now_at=copy)
    title = "Fill the state dict with one gathered weight at a time" + ", on the CPU" * saved
    return place(fault, program, Gather([weight]), title)


def load_one_at_a_time(fault: Fault) -> Edit:
    require_gatherable(fault)
    spot = fault.stack[0]
    source, module = spot.source, _module(spot, "load_state_dict")
    loaded, strict = given(names.argument(spot.call, "state_dict", 0)), names.argument(spot.call, "strict", 1)
    require(getattr(spot.statement, "value", None) is spot.node and isinstance(spot.statement, ast.Expr))
    require((strict is None or isinstance(strict, ast.Constant)) and names.argument(spot.call, "assign", 2) is None)
    state, assignment = (source.expression(loaded), "") if is_path(loaded) else _in_variable(spot, loaded)[:2]
    name, weight = source.unused_name("name"), source.unused_name("weight")
    copy = f"{weight}.data.copy_({state}[{name}])"
    # `load_state_dict` refuses other shapes, which `copy_` would broadcast, and if it is strict, other keys.
    refusal = f'raise RuntimeError(f"size mismatch for {{{name}}}")\n'
    body = source.nest(f"if {state}[{name}].shape != {weight}.shape:", refusal) + f"{copy}\n"
    if getattr(strict, "value", True):
        refusal = 'raise RuntimeError("the state dict has other keys than the model")\n'
        assignment += source.nest(f"if {state}.keys() != {module}.state_dict().keys():", refusal)
    else:
        body = source.nest(f"if {name} in {state}:", body)
    loop = source.nest(f"for {name}, {weight} in {module}.state_dict(keep_vars=True).items():", body)
    program = Program(fault.stack).after([source.rewrite([spot.statement], assignment + loop)], now_at=copy)
    return place(
        fault,
        program,
        Gather([weight], writes=True, before=1),
        "Load one gathered weight at a time, with a `modifier_rank`",
    )


def save_full_tensors(fault: Fault) -> Edit:
    """For DTensors. The dictionary that is saved is made whole just before, on every rank."""
    require(fault.weight.system in (System.FSDP2, System.DTENSOR) and fault.use.access is Access.SAVE)
    spot = fault.stack[0]
    require(called(spot.node) in ("save", "save_file") and spot.call.args and not hasattr(spot.statement, "body"))
    source, saved = spot.source, spot.call.args[0]
    values = source.tree.assigned(saved) if isinstance(saved, ast.Name) else [saved]
    require(values and all(called(value) == "state_dict" or isinstance(value, ast.DictComp) for value in values))
    state = saved.id if isinstance(saved, ast.Name) else source.unused_name("state")
    whole = 'value.full_tensor().cpu() if hasattr(value, "full_tensor") else value'
    made = f"{{name: {whole} for name, value in {source.expression(saved)}.items()}}"
    code = f"{state} = {made}\n" + source.code([spot.statement], [source.replace(saved, state)])
    program = Program(fault.stack).after([source.rewrite([spot.statement], code)], now_at=made)
    caveat = "Each rank keeps a whole copy on the CPU. `torch.distributed.checkpoint` saves a larger model in pieces."
    title = "Take the whole of each weight, one at a time and on every rank, before the save"
    return on_every_rank(fault, program, fault.on_some_ranks).edit(title, [], caveat=caveat)
