"""Joins the edits for several findings where each mends its own lines, so that one run can try them all."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.fixing.fixes.registry import edits_for
from zeroscope.fixing.review import review
from zeroscope.trace.edits import Hunk
from zeroscope.trace.hunks import hunks_between, split_lines

_OF_ONE_USE: Final = ("unguarded-read", "lucky-use", "placeholder-shape", "lost-write", "empty-save")
"""A finding of another kind may be an effect of one of these, and then needs no edit of its own."""
_Lines = set[tuple[str, int]]


class Joined(NamedTuple):
    edits: Sequence[Edit]
    texts: Mapping[str, str]
    """With all of the edits made."""


def _end(hunk: Hunk) -> int:
    return hunk.line + len(split_lines(hunk.old))


def _hunks(project: Project, edit: Edit) -> list[Hunk]:
    return [hunk for name, text in edit.texts.items() for hunk in hunks_between(name, project.texts[name], text)]


def _lines_of(fault: Fault) -> _Lines:
    return {(spot.source.name, spot.frame.line) for spot in (*fault.stack, *fault.origin)}


def _variables(project: Project, files: Iterable[str]) -> set[str]:
    nodes = (node for name in files for node in given(project.source(name)).tree.parents)
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _own_edits(project: Project, faults: Sequence[Fault]) -> list[Edit]:
    """The likeliest edit for each fault, except those whose lines an earlier fault's edit has changed."""
    edits, changed = list[Edit](), _Lines()
    for fault in faults:
        require(fault.finding.kind in _OF_ONE_USE)
        if changed.isdisjoint(lines := _lines_of(fault)):
            edit = given(next((edit for edit in edits_for(fault) if isinstance(edit, Edit)), None))
            own = {(hunk.file, line) for hunk in _hunks(project, edit) for line in range(hunk.line, _end(hunk))}
            require(own & lines)  # An edit that works from elsewhere may mend the other faults too.
            edits.append(edit)
            changed |= own
    return edits


def _merged(text: str, hunks: Iterable[Hunk]) -> str:
    lines, ordered = split_lines(text), sorted(hunks, key=lambda hunk: (hunk.line, _end(hunk), hunk.new))
    require(all(_end(first) <= second.line for first, second in pairwise(ordered)))
    for hunk in reversed(ordered):
        lines[hunk.line - 1 : _end(hunk) - 1] = [hunk.new]
    return "".join(lines)


def _join(faults: Sequence[Fault]) -> Joined:
    context = faults[0].context
    project = context.tracker(Project.of)
    edits = _own_edits(project, faults)
    require(len(edits) > 1)
    new_variables = Counter(
        name
        for edit in edits
        for name in _variables(project.edited(edit.texts), edit.texts) - _variables(project, edit.texts)
    )
    require(max(new_variables.values(), default=1) == 1)
    hunks = {hunk for edit in edits for hunk in _hunks(project, edit)}  # Two edits may add the same import.
    files = sorted({hunk.file for hunk in hunks})
    texts = {name: _merged(project.texts[name], (hunk for hunk in hunks if hunk.file == name)) for name in files}
    review(context, Edit("", texts))
    return Joined(edits, texts)


def join_edits(faults: Sequence[Fault]) -> Joined | None:
    """Two or more edits for all of a run's faults. None if they have to be made one after the other."""
    try:
        return _join(faults) if len(faults) > 1 else None
    except Unfit:
        return None
