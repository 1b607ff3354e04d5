"""The variables that hold a model or its engine, and the statements that run one."""

from __future__ import annotations

import ast
import contextlib
import keyword
from collections.abc import Iterable

from zeroscope.analysis.context import Context
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.fixing.edits.spots import Spot, is_path, sees_globals_of, spots
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Kind

_RUNS = ("backward", "step", "generate", "fit", "forward", "save_checkpoint", "load_checkpoint", "initialize")


def initialize_call(context: Context, model: int) -> list[Spot]:
    """The stack of the user's own `deepspeed.initialize` for a model."""
    found = context.engine_of(model)
    if found is None or called((stack := spots(context, found[0].stack))[0].node) != "initialize":
        raise Unfit
    return stack


def engine_variable(spot: Spot) -> str:
    """What the statement of a `deepspeed.initialize` calls the engine."""
    if not isinstance(spot.statement, ast.Assign):
        raise Unfit
    target = spot.statement.targets[0]
    return spot.source.text_of(target.elts[0] if isinstance(target, ast.Tuple | ast.List) else target)


def model_variable(context: Context, model: int, at: Spot) -> str:
    """How a spot can name a whole model. Empty if that is not known."""
    with contextlib.suppress(Unfit):
        made = initialize_call(context, model)[0]
        given = names.argument(made.call, "model", 1)
        if given is not None and is_path(given):
            variables = names.read(given)
            shared = not variables & names.local(made.scope) and sees_globals_of(at, made.source, variables)
            if at.home == made.home or shared:
                text = made.source.text_of(given)
                return f"{text}.module" if text == engine_variable(made) and at.frame != made.frame else text
    return ""


def path_from(variable: str, dotted: str) -> str:
    parts = dotted.split(".") if dotted else []
    if not all(part.isdigit() or (part.isidentifier() and not keyword.iskeyword(part)) for part in parts):
        raise Unfit
    return variable + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in parts)


class ModelCalls:
    """A forward, a backward or a step releases weights, so no gather may go around one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._callees: set[str] = set()
        """The text before the bracket, in each of the user's calls that led to a module's forward."""
        ranks = context.run.ranks[:2] if context.run else []
        for rank in ranks:
            for stack in set(rank.rows["stack"][rank.positions(Kind.ENTER)].tolist()):
                frames = (frame for frame in context.frames(stack) if frame.user)
                self._callees.update(frame.text[frame.column : frame.end_column].partition("(")[0] for frame in frames)
        for event, _ in context.engines:
            with contextlib.suppress(Unfit):
                made = initialize_call(context, context.model_of(getattr(event.detail, "module", -1)))[0]
                self._callees.update(
                    (engine_variable(made), ast.unparse(names.argument(made.call, "model", 1) or made.call))
                )

    def among(self, source: Source, nodes: Iterable[ast.AST], entered: frozenset[str] = frozenset()) -> list[ast.Call]:
        """The calls that run a model, or may: this run showed it, or a function of the file that they name does."""

        def runs(call: ast.Call) -> bool:
            name = called(call)
            if name in _RUNS or ast.unparse(call.func) in self._callees:
                return True
            bodies = source.tree.functions.get(name, ()) if name not in entered and len(entered) < 3 else ()
            return bool(self.among(source, bodies, entered | {name}))

        return [node for node in names.walk(nodes) if isinstance(node, ast.Call) and runs(node)]
