"""Checks every edit against the source for what no run can show: flags, branches and callers that did not run."""

from __future__ import annotations

import ast

from zeroscope.analysis.context import Context
from zeroscope.fixing.changes import FileChange, conditions_of
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.callers import definitions_of
from zeroscope.fixing.edits.effects import acts_outside
from zeroscope.fixing.edits.evenness import callers_of, why_uneven
from zeroscope.fixing.edits.models import ModelCalls
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.fixing.edits.spots import spot_at
from zeroscope.syntax.tree import called

_WRITTEN_COLLECTIVES = (
    "GatheredParameters", "summon_full_params", "full_tensor", "safe_get_full_grad", "clip_grad_norm_", "initialize",
)  # fmt: skip
"""The collectives that edits write."""


def _keeps_its_tests(change: FileChange) -> None:
    """A statement may lose a test of the rank, and no other: what ran at every fifth step still does."""
    for kept, before, after in change.rebranched:
        if after.others < before.others:
            raise Unfit(
                f"line {kept.before.lineno} would have to run on every rank, and its branch depends on more than the "
                "rank. Split the test into the part that picks the rank and the rest"
            )


def _is_even(context: Context, change: FileChange) -> None:
    added = [node for node in change.added if called(node) in _WRITTEN_COLLECTIVES]
    places = [*added, *(kept.after for kept in change.moved if isinstance(kept.after, ast.Call))]
    if why := why_uneven(context, [spot_at(change.after, node) for node in places]):
        raise Unfit(f"every rank must reach a collective equally often, and with the edit {why}")


def _repeats_no_effect(context: Context, change: FileChange) -> None:
    """What runs on every rank now, and all that it calls, prints and saves only under a test of the rank."""
    runs, seen = context.tracker(ModelCalls), set[ast.AST]()
    pending: list[tuple[Source, ast.Call]] = [
        (change.after, kept.after) for kept in change.moved if isinstance(kept.after, ast.Call)
    ]
    while pending:
        source, call = pending.pop()
        definitions = list(definitions_of(source, call))
        is_known = bool(definitions or runs.among(source, [call]))
        # A method's name may be a library's too, as `write` is. A plain function is judged by its body alone.
        is_function = bool(definitions) and isinstance(call.func, ast.Name)
        if not is_function and acts_outside(source.tree, call, is_known):
            raise Unfit(
                f"the code would have to run on every rank, and then so would `{ast.unparse(call.func)}` at "
                f"line {call.lineno} of {source.name}. Put that call under a test of the rank"
            )
        for home, function in definitions:
            if function not in seen:
                seen.add(function)
                calls = (node for node in names.walk(function.body) if isinstance(node, ast.Call))
                pending += ((home, inner) for inner in calls if not conditions_of(home, inner).by_rank)


def _keeps_other_callers(context: Context, change: FileChange) -> None:
    """A test of the rank that is put into a function must not hold back a caller that every rank has."""
    for kept in change.narrowed:
        for caller in callers_of(spot_at(change.before, kept.before)):
            if not why_uneven(context, [caller]):
                raise Unfit(
                    f"line {kept.before.lineno} would go under a test of the rank, but every rank calls its function "
                    f"at line {caller.frame.line} of {caller.source.name}"
                )


def review(context: Context, edit: Edit) -> None:
    """Raises `Unfit`, with the reason."""
    project = context.tracker(Project.of)
    edited = project.edited(edit.texts)
    for name in edit.texts:
        change = FileChange(project, edited, name)
        _keeps_its_tests(change)
        _is_even(context, change)
        _repeats_no_effect(context, change)
        _keeps_other_callers(context, change)
