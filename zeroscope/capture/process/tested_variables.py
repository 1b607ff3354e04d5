"""Keeps the latest values of the variables that the program's branches and loops test.

They are written only when the rank stalls or ends, so a steady step adds nothing to the stream.
"""

from __future__ import annotations

import ast
import re
import sys
from collections import deque
from types import CodeType, FrameType

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.process.plain_values import look_up, text_of, variables_of
from zeroscope.origins import is_users
from zeroscope.privacy.names import hint
from zeroscope.syntax.branches import Control, head_of, nodes_in_scope, variables_in
from zeroscope.syntax.tree import parse
from zeroscope.trace.catalog import NO_MODULE
from zeroscope.trace.events import Phase, Snapshot, Variable

_KEPT = 48
_MOST_VARIABLES = 16
"""In one frame: those that are tested nearest to its line."""
_LONGEST_NAME = 60
_Values = dict[tuple[int, str], str]


class TestedVariables:
    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context = context
        self._tested: dict[tuple[int, int], dict[str, ast.expr]] = {}
        """By the `id` of the code, as its hash takes a pass over all of it, and by the line."""
        self._codes: list[CodeType] = []  # held, so that no other code gets the same id
        self._kept: deque[tuple[int, tuple[int, ...], _Values]] = deque(maxlen=_KEPT)
        self._has_peers = False
        context.on_phase.append(context.boundary.guard(self._at_phase))
        collectives.on_issue.append(self._at_collective)
        context.take_snapshots = self._take

    def _at_phase(self) -> None:
        self._look(sys._getframe(), self._context.recorder.count - 1)

    def _at_collective(self, _: str) -> None:
        context = self._context
        is_outside = context.phase in (Phase.SETUP, Phase.BETWEEN) and context.local.module == NO_MODULE
        if is_outside and not context.light.is_light:
            self._look(sys._getframe(), context.recorder.count)

    def _look(self, frame: FrameType | None, position: int) -> None:
        self._has_peers = self._has_peers or any(
            len(group.ranks) > 1 for group in self._context.recorder.catalog.groups
        )
        if not self._has_peers:
            return
        frames = []
        while frame is not None:
            if is_users(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        lines = tuple(frame.f_lineno or 0 for frame in reversed(frames))
        values: _Values = {}
        for depth, frame in enumerate(reversed(frames)):
            if tested := self._tested_near(frame.f_code, lines[depth]):
                with variables_of(frame) as scope:
                    for name, node in tested.items():
                        if text := text_of(look_up(node, frame, scope)):
                            values[depth, name] = text
        self._kept.append((position, lines, values))

    def _tested_near(self, code: CodeType, line: int) -> dict[str, ast.expr]:
        if (tested := self._tested.get((id(code), line))) is None:
            self._codes.append(code)
            tree = parse("".join(self._context.stacks.sources.lines(code) or ()))
            controls = [node for node in nodes_in_scope(tree, line) if isinstance(node, Control)] if tree else []
            controls.sort(
                key=lambda node: (line > (node.end_lineno or 0) or line < node.lineno, abs(node.lineno - line))
            )
            named = {ast.unparse(node): node for control in controls for node in variables_in(head_of(control))}
            harmless = [name for name in named if len(name) <= _LONGEST_NAME and not any(map(hint, _parts(name)))]
            tested = self._tested[id(code), line] = {name: named[name] for name in harmless[:_MOST_VARIABLES]}
        return tested

    def _take(self, frame: FrameType | None) -> tuple[Snapshot, ...]:
        """For the event that is written next. `frame` is where the rank stands, if it is still in the program."""
        now = self._context.recorder.count
        if frame is not None:
            self._look(frame, now)
        snapshots, known = [], _Values()
        for position, lines, values in [self._kept.popleft() for _ in range(len(self._kept))]:
            changes = dict.fromkeys(known.keys() - values.keys(), "") | dict(values.items() - known.items())
            variables = tuple(Variable(*key, text) for key, text in sorted(changes.items()))
            snapshots.append(Snapshot(now - position, lines, variables))
            known = values
        return tuple(snapshots) if any(snapshot.changes for snapshot in snapshots) else ()


def _parts(name: str) -> list[str]:
    return re.findall(r"\w+", name)
