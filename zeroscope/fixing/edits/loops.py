"""Writes a comprehension out as a loop, so that a `with` block can go around each of its items."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.program import Program
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, substituted
from zeroscope.syntax.tree import Comprehension


def comprehension_of(spot: Spot, node: ast.expr) -> Comprehension | None:
    """The one whose variables the expression needs."""
    for above in spot.source.tree.above(node):
        if isinstance(above, ast.Lambda) and names.read(node) & {argument.arg for argument in above.args.args}:
            raise Unfit
        if isinstance(above, Comprehension) and names.read(node) & names.bound(*above.generators):
            return above
    return None


def _own_variables(spot: Spot, comprehension: Comprehension) -> dict[str, ast.expr]:
    """A loop's variables outlive it, so those that the function has another use for get new names."""
    tree, own = spot.source.tree, names.bound(*(clause.target for clause in comprehension.generators))
    taken = {node.arg for node in ast.walk(spot.scope) if isinstance(node, ast.arg) and tree.scope(node) is spot.scope}
    for node in ast.walk(spot.scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in own:
            loops = [loop for loop in names.loops_around(tree, node) if node.id in names.bound(loop.target)]
            if not loops or loops[0] in spot.enclosing:
                taken.add(node.id)
    return {name: ast.Name(spot.source.unused_name(name)) for name in own & taken}


def unrolled(program: Program, comprehension: Comprehension, at: ast.expr) -> Program:
    """The program's spot becomes `at`, an expression inside the comprehension."""
    spot = program.stack[0]
    source, statement = spot.source, spot.statement
    around = list(source.tree.above(comprehension))
    conditional = (ast.IfExp, ast.BoolOp, ast.Lambda, Comprehension)
    if hasattr(statement, "body") or any(isinstance(above, conditional) for above in around[: around.index(statement)]):
        raise Unfit
    renamed = _own_variables(spot, comprehension)

    def text(node: ast.expr) -> str:
        return ast.unparse(substituted(node, renamed)) if renamed else source.expression(node)

    target = statement.targets[0] if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else None
    direct = getattr(statement, "value", None) is comprehension and isinstance(
        comprehension, ast.ListComp | ast.DictComp
    )
    direct = direct and isinstance(target, ast.Name) and target.id not in names.read(comprehension)
    name = getattr(target, "id", "") if direct else source.unused_name("values")
    if isinstance(comprehension, ast.DictComp):
        start, body = "{}", f"{name}[{text(comprehension.key)}] = {text(comprehension.value)}\n"
    elif isinstance(comprehension, ast.SetComp):
        start, body = "set()", f"{name}.add({text(comprehension.elt)})\n"
    else:
        start, body = "[]", f"{name}.append({text(comprehension.elt)})\n"
    for clause in reversed(comprehension.generators):
        for test in reversed(clause.ifs):
            body = source.nest(f"if {text(test)}:", body)
        variables = text(clause.target)
        variables = (
            variables[1:-1]
            if isinstance(clause.target, ast.Tuple) and variables[0] + variables[-1] == "()"
            else variables
        )
        body = source.nest(f"for {variables} in {text(clause.iter)}:", body)
    # A generator that is a call's one argument has the call's brackets for its own.
    shares = isinstance(call := around[0], ast.Call) and source.span(call)[1] == source.span(comprehension)[1]
    rest = "" if direct else source.code([statement], [source.replace(comprehension, f"({name})" if shares else name)])
    return program.after([source.rewrite([statement], f"{name} = {start}\n{body}{rest}")], now_at=text(at))
