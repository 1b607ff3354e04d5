"""What the code that touched a weight does with the result, told once for each place from its syntax tree."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import CallerRole, caller_roles
from zeroscope.origins import is_ours, is_users
from zeroscope.syntax.operands import value_of
from zeroscope.syntax.reach import reach
from zeroscope.syntax.readings import Flow, follow, reading_of, through_callers, value_read
from zeroscope.syntax.running import Located, locate
from zeroscope.syntax.tree import COMPREHENSIONS, Tree, called
from zeroscope.trace.catalog import NO_MODULE, ModuleId
from zeroscope.trace.events import Reading

_MOST_CALLERS = 4

Place = tuple[CodeType, int]


class Reader(NamedTuple):
    reading: Reading
    reaches: tuple[int, ...] = ()


def _callers(frame: FrameType) -> Iterator[Place]:
    """The calls that a returned value goes back to. A comprehension is a part of the function around it."""
    while True:
        if frame.f_code.co_name in COMPREHENSIONS:
            inner = frame.f_code
            while frame.f_back is not None and inner not in frame.f_code.co_consts:
                frame = frame.f_back
            if frame.f_back is None:
                return
            continue
        caller = frame.f_back
        while caller is not None and is_ours(caller.f_code.co_filename):
            caller = caller.f_back
        if caller is None:
            return
        frame = caller
        yield frame.f_code, frame.f_lasti


class Readers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._located: dict[tuple[int, int], tuple[CodeType, Located | None]] = {}
        """The code is held, so that no other gets its id."""
        self._flows: dict[tuple[int, int, str], Flow | None] = {}
        self._readers: dict[tuple[object, ...], Reader] = {}
        self._reaches: dict[tuple[int, int], tuple[int, ...]] = {}
        self._owners: dict[tuple[int, int, int], ModuleId] = {}

    def locate(self, code: CodeType, offset: int) -> Located | None:
        key = (id(code), offset)
        if key not in self._located:
            self._located[key] = code, self._locate(code, offset)
        return self._located[key][1]

    def _locate(self, code: CodeType, offset: int) -> Located | None:
        if is_users(code.co_filename):
            return locate(code, offset, self._context.stacks.sources.lines(code) or [], whole_file=True)
        return locate(code, offset, linecache.getlines(code.co_filename), whole_file=False)

    def of_size(self, frame: FrameType, operator: str) -> Reader:
        """For a read of a size or of `ds_status`."""
        code, offset = frame.f_code, frame.f_lasti
        located, key = self.locate(code, offset), (id(code), offset, operator)
        if located is None:
            return Reader(Reading.UNKNOWN)
        if key not in self._flows:
            value = value_read(operator, located[1])
            self._flows[key] = value and follow(*located, value)
        flow = self._flows[key]
        if flow is None:
            return (
                Reader(Reading.SHOWN) if called(located[1]) == "hasattr" else Reader(Reading.TAKEN, self.reach(frame))
            )
        callers = list(islice(_callers(frame), _MOST_CALLERS)) if flow.returned else []
        whole = (*key, *((id(code), offset) for code, offset in callers))
        if whole not in self._readers:
            flows = through_callers(flow, [self.locate(*place) for place in callers])
            reading = reading_of(end for followed in flows for end in followed.ends)
            files = [code.co_filename, *(caller.co_filename for caller, _ in callers)]
            checks = [followed.checks for followed, file in zip(flows, files, strict=False) if file == files[0]]
            lines = self.reach(frame) if reading is Reading.TAKEN else ()
            self._readers[whole] = Reader(reading, tuple(sorted(set(lines).union(*checks))))
        return self._readers[whole]

    def reach(self, frame: FrameType) -> tuple[int, ...]:
        """The lines of the frame's file that compute with what its running expression gives."""
        key = (id(frame.f_code), frame.f_lasti)
        if key not in self._reaches:
            located = self.locate(frame.f_code, frame.f_lasti)
            self._reaches[key] = tuple(sorted(reach(*located))) if located else ()
        return self._reaches[key]

    def owner_named(self, frame: FrameType, weight: Weight) -> ModuleId:
        """The module through which the running line reached a tied weight."""
        while frame.f_back is not None and caller_roles[frame.f_code.co_filename] is not CallerRole.PROGRAM:
            frame = frame.f_back
        key = (id(frame.f_code), frame.f_lasti, weight.id)
        if key not in self._owners:
            located = self.locate(frame.f_code, frame.f_lasti)
            located = located if is_users(frame.f_code.co_filename) else None
            self._owners[key] = next(self._named(frame, weight, *located), NO_MODULE) if located else NO_MODULE
        return self._owners[key]

    def _named(self, frame: FrameType, weight: Weight, tree: Tree, node: ast.expr) -> Iterator[ModuleId]:
        scope = {**frame.f_globals, **frame.f_locals}
        names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
        for expression in (node, *(value for name in names for value in tree.assigned(name)[-1:])):
            for part in ast.walk(expression):
                owner = value_of(part.value, scope) if isinstance(part, ast.Attribute) else None
                known = self._context.models.nodes.get(owner) if owner is not None else None
                if known is not None and known.id in weight.owners:
                    yield known.id
