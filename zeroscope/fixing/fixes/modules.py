"""Changes to a module's class, so that ZeRO-3's hooks cover what it does."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.models import engine_variable, initialize_call
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Source, Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, spots, substituted, without
from zeroscope.fixing.edits.weights import Weights
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.gathers import reaches_backward
from zeroscope.syntax.tree import Function, called
from zeroscope.trace.events import Access, Guard


def _class(source: Source, name: str) -> ast.ClassDef:
    found = [one for one in source.tree.parents if isinstance(one, ast.ClassDef) and one.name == name]
    require(len(found) == 1)
    return found[0]


def _method(owner: ast.ClassDef, name: str) -> Function:
    return given(next((one for one in owner.body if isinstance(one, Function) and one.name == name), None))


def _own_init(spot: Spot) -> Function:
    owner = spot.source.tree.parents[spot.scope] if isinstance(spot.scope, Function) else None
    if not isinstance(owner, ast.ClassDef):
        raise Unfit
    return _method(owner, "__init__")


def register_external(fault: Fault) -> Edit:
    """A module's forward uses a child's weight, and is called outside the engine's forward."""
    use, spot = fault.use, fault.stack[0]
    require(fault.weight.capabilities.has_placeholders and use.access is Access.READ and use.engine)
    require(use.module >= 0 and not use.engine_forward and use.module not in fault.weight.owners)
    source, init = spot.source, _own_init(spot)
    require(fault.context.catalog.modules[use.module].class_name == spot.home[-2])
    weights = Weights(fault.context.catalog.parameters, fault.stack).among([spot.scope])
    paths = (without(spot, one, names.local(spot.scope) - {"self"}) for one in weights)
    children = [one for one in paths if one and names.read(one) == {"self"} and ast.unparse(one).count(".") > 1]
    require(children and not any(isinstance(one, ast.Return) for one in ast.walk(init)))
    register, needed = imports.spell(source, init.body[-1], "deepspeed.zero.register_external_parameter")
    code = "".join(f"{register}(self, {path})\n" for path in dict.fromkeys(map(ast.unparse, children)))
    title = f"Tell DeepSpeed that `{spot.home[-2]}` needs this weight. Its hooks then gather it, in backward too"
    return edit(title, [source.after(init.body[-1], code), *needed])


def keep_in_buffer(fault: Fault) -> Edit:
    require(fault.use.guard is Guard.HOOK and len(fault.weights) == 1)
    require(
        not fault.weight.trainable, "forward writes to a weight that trains, and when to write instead is your choice"
    )
    spot, name = fault.stack[0], fault.weight.name.rpartition(".")[2]
    made = [
        one
        for one in ast.walk(_own_init(spot))
        if isinstance(one, ast.Assign) and ast.unparse(one.targets[0]) == f"self.{name}"
    ]
    require(len(made) == 1 and isinstance(call := made[0].value, ast.Call) and called(call) == "Parameter")
    value = spot.source.expression(given(names.argument(names.calls([made[0]], "Parameter")[0], "data", 0)))
    title = "Keep state that forward updates in a buffer, which is not partitioned"
    return edit(
        title,
        [spot.source.rewrite(made, f'self.register_buffer("{name}", {value})\n')],
        caveat="Every rank keeps the whole buffer.",
    )


def return_named_tuple(fault: Fault) -> Edit:
    require(fault.use.opaque)
    source = fault.stack[0].source
    output = _class(source, fault.use.opaque)
    require(
        not output.bases and [ast.unparse(one).rpartition(".")[2] for one in output.decorator_list] == ["dataclass"]
    )
    fields = {ast.unparse(one.target) for one in output.body if isinstance(one, ast.AnnAssign)}
    stored = {
        one.attr
        for one in source.tree.parents
        if isinstance(one, ast.Attribute) and isinstance(one.ctx, ast.Store) and names.root(one) != "self"
    }
    require(not fields & stored and not names.calls([source.tree.root], "asdict", "replace", "field"))
    base, needed = imports.spell(source, output, "typing.NamedTuple", by_name=True)
    start = source.text.rindex("@", 0, source.span(output.decorator_list[0])[0])
    header = Splice(
        source, start, source.text.index(":", source.text.index("class", start)), f"class {output.name}({base})"
    )
    title = f"Make `{output.name}` a `NamedTuple`, in which DeepSpeed finds the tensors to put its hooks on"
    return edit(title, [header, *needed, *imports.drop(source, "dataclass")])


def take_alias_each_time(fault: Fault) -> Edit:
    """A view of the weight is cached on first use."""
    require(fault.use.origin_stack >= 0)
    spot = spots(fault.context, fault.use.origin_stack)[0]
    source, cache = spot.source, spot.source.tree.parents[spot.statement]
    if not (isinstance(cache, ast.If) and isinstance(spot.statement, ast.Assign) and cache.body == [spot.statement]):
        raise Unfit("a view of the weight outlives its gather, and where to take it anew is your choice")
    require(not cache.orelse and ast.unparse(cache.test) == f"{ast.unparse(spot.statement.targets[0])} is None")
    splice = source.rewrite([cache], source.code(cache.body, comments=True))
    return edit("Take the view from the weight at each use, while it is gathered", [splice])


def move_into_forward(fault: Fault) -> Edit:
    """`loss = engine(...) + TERM`, where the engine has no other caller and the term needs only the model."""
    require(fault.weight.capabilities.has_placeholders and reaches_backward(fault))
    made = initialize_call(fault.context, fault.weight.model)[0]
    source, engine, model = (
        made.source,
        engine_variable(made),
        ast.unparse(given(names.argument(made.call, "model", 1))),
    )
    calls = [
        one for one in source.tree.parents if isinstance(one, ast.Call) and ast.unparse(one.func) in (engine, model)
    ]
    require(len(calls) == 1 and isinstance(total := source.tree.parents[calls[0]], ast.BinOp))
    assert isinstance(total, ast.BinOp)
    require(
        isinstance(total.op, ast.Add)
        and total.left is calls[0]
        and any(one.node in list(ast.walk(total.right)) for one in fault.stack)
    )
    root = next(one for one in fault.context.catalog.modules if one.model == fault.weight.model and not one.path)
    forward = _method(_class(source, root.class_name), "forward")
    returns = [one for one in ast.walk(forward) if isinstance(one, ast.Return)]
    require(
        len(returns) == 1
        and names.read(total.right) - {"torch"} == {model}
        and not names.calls([total.right], "parameters")
    )
    term = ast.BinOp(given(returns[0].value), ast.Add(), substituted(total.right, {model: ast.Name("self")}))
    splices = [
        source.replace(total, source.text_of(calls[0])),
        source.replace(given(returns[0].value), ast.unparse(term)),
    ]
    departs = "the model's forward now returns a term that the original added outside it"
    return edit("This term is part of the loss, so move it into the model's `forward`", splices, departs)
