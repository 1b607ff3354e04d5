"""Trades a decorator that calls a function on one rank for a branch inside it, as other functions may share it."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import imports, names
from zeroscope.fixing.edits.branches import outermost_guard
from zeroscope.fixing.edits.program import Program
from zeroscope.fixing.edits.source import Splice, Unfit
from zeroscope.fixing.edits.spots import Spot, sees_globals_of
from zeroscope.fixing.edits.variation import is_rank_only
from zeroscope.syntax.tree import Function

_FIRST_RANK_ONLY = ("rank_zero_only", "on_main_process")
"""Lightning's and accelerate's."""


def _wrappers_test(spot: Spot, wrapper: Spot) -> str:
    """The test of `if TEST: return function(...)`, where that is all that the wrapper does."""
    body = getattr(wrapper.scope, "body", [])
    branch, *rest = [statement for statement in body if ast.unparse(statement) not in ("return", "return None")]
    if rest or not isinstance(branch, ast.If) or branch.orelse or branch.body != [wrapper.statement]:
        raise Unfit
    variables = names.read(branch.test)
    around = (above for above in wrapper.source.tree.above(branch) if isinstance(above, Function))
    if any(variables & names.local(function) for function in around) or not sees_globals_of(
        spot, wrapper.source, variables
    ):
        return ""
    return wrapper.source.expression(branch.test)


def _as_branch(spot: Spot, function: Function, decorator: ast.expr, test: str) -> list[Splice]:
    source, needed = spot.source, list[Splice]()
    if not test:
        get_rank, needed = imports.spell(source, function, "torch.distributed.get_rank")
        test = f"{get_rank}() == 0"
    body = function.body[ast.get_docstring(function) is not None :]
    start, end = source.span(decorator)
    line = Splice(source, source.text.rfind("\n", 0, start) + 1, source.text.index("\n", end) + 1, "")
    return [line, source.rewrite(body, source.nest(f"if {test}:", source.code(body, comments=True)), True), *needed]


def undecorated(program: Program, is_first_rank_only: bool) -> Program:
    """`is_first_rank_only`: in this run no other rank came to the program's spot."""
    stack = program.stack
    for level, spot in enumerate(stack):
        caller, function = stack[level + 1 : level + 2], spot.scope
        if not isinstance(function, Function):
            continue
        for decorator in function.decorator_list:
            name = ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2]
            is_own = bool(caller) and name in caller[0].home[1:-1]
            if is_own and (guard := outermost_guard(caller, False)) is not None:
                test = _wrappers_test(spot, caller[0])
                if not is_rank_only(caller[0].source, guard.branch.test) or not (test or is_first_rank_only):
                    raise Unfit
            elif not is_own and name in _FIRST_RANK_ONLY:
                test = ""
            else:
                continue
            rest = program._replace(stack=[*stack[: level + 1], *stack[level + 1 + is_own :]])
            return rest.after(_as_branch(spot, function, decorator, test))
    return program
