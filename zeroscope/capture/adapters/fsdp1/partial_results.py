"""Sums, norms and sizes of one rank's piece. They are right where the program goes on to treat them as such."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from msgspec import structs

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.syntax.dependence import CallPath, assertion_at, may_flow, path_of
from zeroscope.trace.catalog import ParameterId, StackId
from zeroscope.trace.events import Excuse, Kind, Use

_COMBINING = ("all_reduce", "all_gather", "reduce", "gather")
_STEPS = 2
"""How long a value may wait for its collective."""


class ShardSize(NamedTuple):
    """What a size was taken of: the weight's names, and the `id` of the piece."""

    names: tuple[str, ...]
    tensor: int


@dataclass
class _Read:
    path: CallPath
    step: int
    size: ShardSize | None
    uses: dict[ParameterId, Use] = field(default_factory=dict)


class PartialResults:
    """Holds back the uses of each stack until it is known what became of the value, and records them with that."""

    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context = context
        self._waiting: dict[StackId, _Read] = {}
        self._settled: set[StackId] = set()
        collectives.on_issue.append(self._issued)
        context.after_step.append(self._record_overdue)
        context.at_end.append(self._record_all)
        context.at_failure.append(self._record_at_failure)

    def hold(
        self, frame: FrameType, size: ShardSize | None, uses: Callable[[], dict[ParameterId, Use]]
    ) -> StackId | None:
        """None for a stack that needs no more watching."""
        stack = self._context.stacks.take(frame)
        if stack in self._settled:
            return None
        if is_new := stack not in self._waiting:
            self._waiting[stack] = _Read(path_of(frame), self._context.recorder.step, size)
        read = self._waiting[stack]
        read.uses.update({number: use for number, use in uses().items() if number not in read.uses})
        if is_new and size is not None and (other := self._compared_with(read.path, size)) is not None:
            self._settle(other, Excuse.COMPARED)
            self._settle(stack, Excuse.COMPARED)
            return None
        return stack

    def _compared_with(self, path: CallPath, size: ShardSize) -> StackId | None:
        """A line that takes the sizes of two pieces of one weight knows them for pieces."""
        reads = ((stack, read.size) for stack, read in self._waiting.items() if read.path == path)
        return next((stack for stack, other in reads if other and other.names == size.names and other != size), None)

    def record(self, stack: StackId, failed_at: Container[tuple[str, int]] = ()) -> None:
        """`failed_at` holds the files and lines of the exception that ends the program."""
        if (read := self._waiting.get(stack)) is not None:
            assertion, file = assertion_at(read.path), read.path[-1][0].co_filename
            held = assertion and not any((file, line) in failed_at for line in assertion)
            self._settle(stack, Excuse.ASSERTED if held else Excuse.NONE)

    def _settle(self, stack: StackId, excuse: Excuse) -> None:
        self._settled.add(stack)
        for number, use in self._waiting.pop(stack).uses.items():
            self._context.recorder.emit(Kind.USE, number, structs.replace(use, excuse=excuse), stack)

    def _record_all(self) -> None:
        for stack in list(self._waiting):
            self.record(stack)

    def _record_at_failure(self, exception: BaseException) -> None:
        places = {(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(exception.__traceback__)}
        for stack in list(self._waiting):
            self.record(stack, places)

    def _record_overdue(self) -> None:
        for stack, read in list(self._waiting.items()):
            if self._context.recorder.step - read.step >= _STEPS:
                self.record(stack)

    def _issued(self, operation: str) -> None:
        if self._waiting and operation in _COMBINING:
            self._excuse_sources(sys._getframe(), Excuse.COMBINED)

    def fitted(self, frame: FrameType) -> None:
        """A tensor of a piece's size met the piece: a size that it was made from was rightly the piece's."""
        if self._waiting:
            self._excuse_sources(frame, Excuse.FITTED)

    def _excuse_sources(self, frame: FrameType, excuse: Excuse) -> None:
        """Settle each use whose result can reach this frame."""
        here = path_of(frame)
        for stack, read in list(self._waiting.items()):
            if (read.size or excuse is not Excuse.FITTED) and may_flow(read.path, here):
                self._settle(stack, excuse)
