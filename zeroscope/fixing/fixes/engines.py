"""Gives an engine to a partitioned model that has none."""

from __future__ import annotations

import ast

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, at_level, sees_globals_of
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.syntax.tree import called

_RUNS_A_MODEL = ("generate", "forward")


def _caller(fault: Fault) -> tuple[Spot, ast.Name]:
    """The outermost frame that has the model in a variable of its own."""
    stack = fault.stack
    start = given(next((at for at, spot in enumerate(stack) if getattr(spot.scope, "name", "") != "forward"), None))
    call = stack[start].call
    model = given(receiver(call)) if called(call) in _RUNS_A_MODEL else call.func
    for level in range(start, len(stack)):
        found, spot = at_level(model, stack, start, level), stack[level]
        own = [
            statement
            for statement in getattr(spot.scope, "body", ())
            if not isinstance(statement, ast.FunctionDef | ast.ClassDef)
        ]
        if isinstance(found, ast.Name) and found.id in names.bound(*own):
            return spot, found
    raise Unfit


def _users_config(spot: Spot) -> str:
    """The variable, so that the new engine follows whatever flags set its precision and its offloading."""
    source, tree = spot.source, spot.source.tree
    for call in names.calls([tree.root], "initialize", "Init"):
        config = next((keyword.value for keyword in call.keywords if (keyword.arg or "").startswith("config")), None)
        if not isinstance(config, ast.Name):
            continue
        assignments = (node for node in tree.parents if isinstance(node, ast.Assign))
        values = [node.value for node in assignments if config.id in names.bound(*node.targets)]
        is_dict = bool(values) and all(isinstance(value, ast.Dict | ast.Call) for value in values)
        is_global = config.id not in names.local(tree.scope(call)) and sees_globals_of(spot, source, {config.id})
        if is_dict and (tree.scope(call) is spot.scope or is_global):
            return config.id
    raise Unfit


def initialize_model(fault: Fault) -> Edit:
    context = fault.context
    require(context.engine_of(fault.weight.model) is None)
    require(not any(frame.function == "DeepSpeedEngine.forward" for frame in fault.finding.stack))
    require(not fault.use.needs_grad, "the model has no engine and needs gradients: its optimizer is your choice")
    spot, model = _caller(fault)
    source, loops = (
        spot.source,
        [statement for statement in spot.enclosing if isinstance(statement, ast.For | ast.While | ast.If | ast.With)],
    )
    outside = [statement for statement in loops if model.id not in names.bound(statement)]
    first = outside[-1] if outside else spot.statement
    initialize, needed = imports.spell(source, first, "deepspeed.initialize")
    name = source.unused_name(f"{model.id}_config")
    config = _users_config(spot)
    code = f'{name} = {{key: value for key, value in {config}.items() if key not in ("optimizer", "scheduler")}}\n'
    code += f"{model.id}, *_ = {initialize}(model={model.id}, config={name})\n"
    # At another stage the model is whole, and is left as it is.
    code = source.nest(f'if any(hasattr(p, "ds_id") for p in {model.id}.parameters()):', code)
    title = "Give this model an engine of its own, with no optimizer, whose hooks gather one layer at a time"
    return edit(title, [source.before(first, code), *needed])
