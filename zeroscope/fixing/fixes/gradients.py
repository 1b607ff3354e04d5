"""Reads and clips gradients where the sharding system keeps them."""

from __future__ import annotations

import ast

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.branches import outermost_guard
from zeroscope.fixing.edits.models import initialize_call
from zeroscope.fixing.edits.program import Edit, Program, edit
from zeroscope.fixing.edits.source import Splice
from zeroscope.fixing.edits.spots import Spot, is_path, sees_globals_of
from zeroscope.fixing.edits.weights import is_written
from zeroscope.fixing.fault import Fault, given, require, require_always_sharded
from zeroscope.fixing.fixes.placing import on_every_rank
from zeroscope.syntax.tree import called
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Gradient, GradientUse, Intent


def _store(spot: Spot, after: ast.stmt, weight: str, gradient: str) -> list[Splice]:
    """At stage 3 the setter takes equal pieces, and raises for a weight whose size the ranks do not divide."""
    setter, needed = imports.spell(spot.source, after, "deepspeed.utils.safe_set_full_grad")
    pad, for_pad = imports.spell(spot.source, after, "torch.nn.functional.pad")
    ranks, for_ranks = imports.spell(spot.source, after, "torch.distributed.get_world_size")
    padded = f"{pad}({gradient}.flatten(), (0, {ranks}()))"
    code = spot.source.nest(
        f'if hasattr({weight}, "ds_id"):  # ZeRO-3 takes equal pieces', f"{setter}({weight}, {padded})\n"
    )
    code += spot.source.nest("else:", f"{setter}({weight}, {gradient})\n")
    return [spot.source.after(after, code), *needed, *for_pad, *for_ranks]


def _occurrences(attribute: ast.AST, statement: ast.stmt) -> list[ast.Attribute]:
    text = ast.unparse(attribute)
    return [part for part in ast.walk(statement) if isinstance(part, ast.Attribute) and ast.unparse(part) == text]


def ask_for_gradient(fault: Fault) -> Edit:
    use = fault.detail(GradientUse)
    require(
        use.state is not Gradient.CONSUMED, "the step has consumed the gradient, and where to read it is your choice"
    )
    require(
        use.state is Gradient.MOVED and use.intent in (Intent.READ, Intent.MEASURE, Intent.EDIT) and not use.operator
    )
    program = on_every_rank(fault, Program(fault.stack), len(fault.evidence.firsts) < fault.context.about.world_size)
    spot = program.stack[0]
    source, node = spot.source, given(spot.node)
    require(isinstance(node, ast.Attribute) and node.attr == "grad" and is_path(node))
    weight, tree = source.expression(getattr(node, "value", node)), source.tree
    getter, needed = imports.spell(source, spot.statement, "deepspeed.utils.safe_get_full_grad")
    same = _occurrences(node, spot.statement)
    title = "Ask DeepSpeed for the gradient, one weight at a time and on every rank"
    if isinstance(next(names.loops_around(tree, node), None), ast.comprehension) or source.is_elif(spot.statement):
        require(use.intent is not Intent.EDIT)
        return program.edit(title, [*(source.replace(read, f"{getter}({weight})") for read in same), *needed])
    for later in tree.block(spot.statement):
        if names.calls([later], "backward", "step") or names.bound(later) & names.read(node):
            break
        same += _occurrences(node, later)
    name = source.unused_name("gradient")
    splices = [
        source.before(spot.statement, f"{name} = {getter}({weight})\n"),
        *(source.replace(read, name) for read in same),
    ]
    if written := [read for read in same if is_written(tree, read)]:
        require(outermost_guard([spot._replace(statement=tree.statement(written[-1]))], False) is None)
        splices += _store(spot, tree.statement(written[-1]), weight, name)
        title += ", and give it back changed"
    return program.edit(title, [*splices, *needed])


def _clip_call(fault: Fault) -> tuple[Spot, ast.expr]:
    use, spot = fault.detail(GradientUse), fault.stack[0]
    require(use.intent is Intent.CLIP and called(spot.node) == "clip_grad_norm_")
    return spot, given(names.argument(spot.call, "max_norm", 1))


def _limit_at(spot: Spot, limit: ast.expr, made: Spot) -> str:
    """The limit stays an expression, so it must mean the same where the engine is made."""
    text, variables = spot.source.expression(limit), names.read(limit)
    is_global = not variables & names.local(spot.scope) and sees_globals_of(made, spot.source, variables)
    stores = [
        node
        for node in spot.source.tree.parents
        if isinstance(getattr(node, "ctx", None), ast.Store) and names.root(node) in variables
    ]
    is_fixed = all(spot.source.tree.scope(node) in (made.scope, spot.source.tree.root) for node in stores) and all(
        node.lineno < made.statement.lineno for node in stores if isinstance(node, ast.expr)
    )
    require(
        is_path(limit) and (made.home == spot.home or is_global) and is_fixed,
        f'`{text}` is not known where the engine is made. Pass it there, set `"gradient_clipping"` to it in the '
        "configuration, and remove this call",
    )
    return text


def _set_clipping(made: Spot, limit: str) -> Splice:
    source, key = made.source, "gradient_clipping"
    config = given(names.argument(made.call, "config") or names.argument(made.call, "config_params"))
    values = source.tree.assigned(config) if isinstance(config, ast.Name) else [config]
    require(
        len(values) == 1 and isinstance(values[0], ast.Dict),
        f'the configuration is not in the source: set `"{key}": {limit}` in it',
    )
    setting = f"{ast.unparse(config)}['{key}']"
    assignments = [
        node for node in source.tree.parents if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == setting
    ]
    entries = zip(getattr(values[0], "keys", ()), getattr(values[0], "values", ()), strict=True)
    present = [assignment.value for assignment in assignments] or [
        value for name, value in entries if getattr(name, "value", "") == key
    ]
    if present:
        require(
            isinstance(present[-1], ast.Constant),
            f"the configuration has a `{key}` of its own, and which limit counts is your choice",
        )
    if present and limit.replace(".", "").isdigit():
        return source.replace(present[-1], limit)
    if isinstance(config, ast.Name):
        return source.before(made.statement, f'{config.id}["{key}"] = {limit}\n')
    if present:
        return source.replace(present[-1], limit)
    start = source.span(config)[0] + 1
    return Splice(source, start, start, f'"{key}": {limit}, ')


def _norm_after(spot: Spot, step: ast.stmt) -> list[Splice]:
    """The statement that takes the norm moves below the step, which is when the engine knows it."""
    between, call = spot.source.run(spot.statement, step)[1:], names.calls([step], "step")[0]
    early = names.read(*between) & names.bound(spot.statement)
    require(not early, "the norm is known only after the engine's step, and where to use it is your choice")
    norm = f"{ast.unparse(given(receiver(call)))}.get_global_grad_norm()"
    return [spot.source.after(step, spot.source.code([spot.statement], [spot.source.replace(spot.call, norm)]))]


def clip_in_engine(fault: Fault) -> Edit:
    (spot, limit), use = _clip_call(fault), fault.detail(GradientUse)
    require_always_sharded(fault)
    made = initialize_call(fault.context, fault.weight.model)[0]
    trained = [weight for weight in fault.context.catalog.weights_of(fault.weight.model) if weight.trainable]
    require(len(fault.weights) >= len(trained), "the engine clips all weights together, and this call clips some")
    require(len(spot.call.args) + len(spot.call.keywords) == 2 and use.limit > 0)
    steps = [later for later in spot.source.tree.block(spot.statement) if names.calls([later], "step")]
    require(steps, "the engine would clip at every step, and this call may not")
    require(
        len(names.calls((source.tree.root for source in spot.source.with_others()), "clip_grad_norm_")) == 1,
        "the engine has one limit for all of its steps, and the program clips in several places",
    )
    norm = _norm_after(spot, steps[0]) if use.result_used else []
    require(norm or isinstance(spot.statement, ast.Expr))
    setting = _set_clipping(made, _limit_at(spot, limit, made))
    return edit(
        "Remove this call, and have the engine clip", [spot.source.rewrite([spot.statement], ""), setting, *norm]
    )


def clip_in_wrapper(fault: Fault) -> Edit:
    spot, _ = _clip_call(fault)
    weights = given(names.argument(spot.call, "parameters", 0))
    require(fault.weight.system is System.FSDP1 and isinstance(weights, ast.Call) and called(weights) == "parameters")
    require_always_sharded(fault)
    model = spot.source.expression(given(receiver(weights if isinstance(weights, ast.Call) else None)))
    rest = [
        *map(spot.source.expression, spot.call.args[1:]),
        *(ast.unparse(keyword) for keyword in spot.call.keywords if keyword.value is not weights),
    ]
    splice = spot.source.replace(spot.call, f"{model}.clip_grad_norm_({', '.join(rest)})")
    return edit("Clip with the wrapper's own method, which takes the norm over all ranks", [splice])
