"""Sums, norms and sizes of one rank's piece. They are right where the program goes on to treat them as such."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from zeroscope.capture.adapters.fsdp1.flow import Path, assertion_at, may_flow, path_of
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.trace.catalog import ParameterId, StackId
from zeroscope.trace.events import Kind, Use

_COMBINING = ("all_reduce", "all_gather", "reduce", "gather")
_STEPS = 2
"""How long a value may wait for its collective."""


class Size(NamedTuple):
    """What a size was taken of: the weight's names, and the `id` of the piece."""

    names: tuple[str, ...]
    tensor: int


@dataclass
class _Read:
    path: Path
    step: int
    size: Size | None
    uses: dict[ParameterId, Use] = field(default_factory=dict)


class PartialResults:
    """Holds back the uses of each stack until the value is combined across ranks, or plainly will not be."""

    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context = context
        self._waiting: dict[StackId, _Read] = {}
        self._settled: set[StackId] = set()
        collectives.on_issue.append(self._issued)
        context.after_step.append(self._record_overdue)
        context.at_end.append(self._record_all)
        context.at_failure.append(self._record_at_failure)

    def hold(self, frame: FrameType, size: Size | None, uses: Callable[[], dict[ParameterId, Use]]) -> StackId | None:
        """None for a stack that needs no more watching."""
        stack = self._context.stacks.take(frame)
        if stack in self._settled:
            return None
        if stack not in self._waiting:
            path = path_of(frame)
            if size is not None and (other := self._compared_with(path, size)) is not None:
                del self._waiting[other]
                self._settled.update((stack, other))
                return None
            self._waiting[stack] = _Read(path, self._context.recorder.step, size)
        read = self._waiting[stack]
        read.uses.update({number: use for number, use in uses().items() if number not in read.uses})
        return stack

    def _compared_with(self, path: Path, size: Size) -> StackId | None:
        """A line that takes the sizes of two pieces of one weight knows them for pieces."""
        reads = ((stack, read.size) for stack, read in self._waiting.items() if read.path == path)
        return next((stack for stack, other in reads if other and other.names == size.names and other != size), None)

    def record(self, stack: StackId, failed_at: Container[tuple[str, int]] = ()) -> None:
        if (read := self._waiting.pop(stack, None)) is not None:
            self._settled.add(stack)
            # An assertion that held knew what the piece would give.
            assertion, file = assertion_at(read.path), read.path[-1][0].co_filename
            is_known = assertion and not any((file, line) in failed_at for line in assertion)
            for number, use in () if is_known else read.uses.items():
                self._context.recorder.emit(Kind.USE, number, use, stack)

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
            self._clear(sys._getframe(), sizes_only=False)

    def fitted(self, frame: FrameType) -> None:
        """A tensor of a piece's size met the piece: a size that it was made from was rightly the piece's."""
        if self._waiting:
            self._clear(frame, sizes_only=True)

    def _clear(self, frame: FrameType, sizes_only: bool) -> None:
        here = path_of(frame)
        for stack, read in list(self._waiting.items()):
            if (read.size or not sizes_only) and may_flow(read.path, here):
                del self._waiting[stack]
                self._settled.add(stack)
