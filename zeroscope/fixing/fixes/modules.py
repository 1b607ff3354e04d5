"""Changes to a module's class, so that ZeRO-3's hooks cover what it does."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Source, Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, without
from zeroscope.fixing.edits.weights import Weights
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.syntax.tree import Function, called
from zeroscope.trace.events import Access, Guard


def _class(source: Source, name: str) -> ast.ClassDef:
    found = [node for node in source.tree.parents if isinstance(node, ast.ClassDef) and node.name == name]
    require(len(found) == 1)
    return found[0]


def _method(owner: ast.ClassDef, name: str) -> Function:
    return given(next((member for member in owner.body if isinstance(member, Function) and member.name == name), None))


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
    paths = (without(spot, weight, names.local(spot.scope) - {"self"}) for weight in weights)
    children = [path for path in paths if path and names.read(path) == {"self"} and ast.unparse(path).count(".") > 1]
    require(children and not any(isinstance(node, ast.Return) for node in ast.walk(init)))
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
        node
        for node in ast.walk(_own_init(spot))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"self.{name}"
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
        not output.bases
        and [ast.unparse(decorator).rpartition(".")[2] for decorator in output.decorator_list] == ["dataclass"]
    )
    fields = {ast.unparse(member.target) for member in output.body if isinstance(member, ast.AnnAssign)}
    roots = [other.tree.root for other in source.with_others()]
    stored = {
        node.attr
        for node in names.walk(roots)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and names.root(node) != "self"
    }
    require(not fields & stored and not names.calls(roots, "asdict", "astuple", "replace", "field", "fields", "vars"))
    base, needed = imports.spell(source, output, "typing.NamedTuple", by_name=True)
    start = source.text.rindex("@", 0, source.span(output.decorator_list[0])[0])
    header = Splice(
        source, start, source.text.index(":", source.text.index("class", start)), f"class {output.name}({base})"
    )
    title = f"Make `{output.name}` a `NamedTuple`, in which DeepSpeed finds the tensors to put its hooks on"
    return edit(title, [header, *needed, *imports.drop(source, "dataclass")])
