"""What a rank's snapshots tell of the variables that a branch or a loop tested."""

from __future__ import annotations

import ast
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from zeroscope.syntax.branches import Guard, Loop, assignments, enclosing, head_of, variables_in
from zeroscope.syntax.tree import Tree, lines_of
from zeroscope.trace.events import LENGTH, Finished, Kind, Skipped, Stall
from zeroscope.trace.run import Run


class _Look(NamedTuple):
    position: int
    lines: tuple[int, ...]
    values: dict[tuple[int, str], str]


def _runs_between(tree: Tree, start: int, end: int, line: int) -> bool:
    """Whether `line` may run on the way from the start of one line to the start of another."""
    if start < end:
        return start <= line < end
    loops = [guard.node for guard in enclosing(tree, start) if isinstance(guard.node, Loop)]
    loop = next((lines_of(node) for node in reversed(loops) if end in lines_of(node)), None)
    return loop is None or (line in loop and not end <= line < start)


class Variables:
    def __init__(self, run: Run, number: int) -> None:
        rank, self._looks = run.rank(number), list[_Look]()
        phases = rank.positions(Kind.PHASE)
        self._phases = phases[rank.rows["stack"][phases] >= 0].tolist()
        """A rank takes a snapshot at each of these."""
        kinds = (Stall, Finished, Skipped)
        codes = [code for code, detail in enumerate(run.catalog.details) if isinstance(detail, kinds)]
        whole_from = 0
        for event in run.events(rank, np.flatnonzero(np.isin(rank.rows["detail"], codes))):
            if not isinstance(event.detail, Stall | Finished):
                whole_from = event.position
                continue
            values: dict[tuple[int, str], str] = {}
            for snapshot in event.detail.snapshots:
                values = values | {(change.depth, change.name): change.value for change in snapshot.changes}
                if (position := event.position - snapshot.events_ago) >= whole_from:
                    self._looks.append(_Look(position, snapshot.lines, values))
        self._looks.sort(key=lambda look: look.position)

    def _around(self, position: int) -> tuple[list[_Look], list[_Look]]:
        """The last snapshot up to an event and the first after it, unless a nearer one was lost."""
        at = bisect_right(self._phases, position)
        earliest, latest = self._phases[at - 1] if at else 0, self._phases[at] if at < len(self._phases) else np.inf
        before = [look for look in self._looks if earliest <= look.position <= position]
        return before[-1:], [look for look in self._looks if position < look.position <= latest][:1]

    def tested(self, tree: Tree, guard: Guard, callers: tuple[int, ...], position: int, passed: bool) -> dict[str, str]:
        """The values that the guard found, just after the event at `position`, but for those that may have changed.

        `callers` are the lines of the user's frames above it. If `passed`, this rank went on to the guarded line.
        """
        node, depth, found = guard.node, len(callers), dict[str, str]()
        before, after = (
            [look for look in looks if len(look.lines) > depth and look.lines[:depth] == callers]
            for looks in self._around(position)
        )
        resumes = node.lineno + 1 if passed else (node.end_lineno or node.lineno) + 1
        loops = [above.node for above in enclosing(tree, node.lineno) if isinstance(above.node, Loop)]
        if not passed and guard.jump is not None:
            resumes = (loops[-1].end_lineno or 0) + 1 if loops else resumes
        for variable in variables_in(head_of(node)):
            name, stores = ast.unparse(variable), assignments(tree, node.lineno, variable)
            # Any call may set an attribute or fill a list, with no assignment here to show it.
            holds = isinstance(node, ast.For | ast.AsyncFor) or (
                isinstance(variable, ast.Name)
                and not any(look.values.get((depth, name), "").startswith(LENGTH) for look in before)
            )
            for look in (*before, *after) if holds else after:
                line = look.lines[depth]
                if isinstance(node, ast.For | ast.AsyncFor) and line in lines_of(node):
                    changed = [store for store in stores if store in lines_of(node)]
                elif look in before:
                    changed = [store for store in stores if _runs_between(tree, line, node.lineno, store)]
                elif line >= resumes:
                    changed = [store for store in stores if resumes <= store < line]
                else:
                    changed = [store for store in stores if _runs_between(tree, resumes - 1, line, store)]
                    changed = [store for store in changed if store != resumes - 1]
                if not changed and (value := look.values.get((depth, name))):
                    found.setdefault(name, value)
        return found
