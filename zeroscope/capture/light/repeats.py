"""Tells that a light call is doing again what it did the last time, without a walk over the whole stack."""

from __future__ import annotations

from collections.abc import Hashable
from sys import _getframe
from types import CodeType, FrameType
from typing import Final, NamedTuple

from zeroscope.capture.recorder import Local
from zeroscope.capture.uses.callers import CallerRole, caller_roles
from zeroscope.origins import is_ours
from zeroscope.trace.catalog import StackId

_CALLER: Final = 2
"""The depth of the frame that called a patch, as seen from a method that the patch calls."""


class _Outline(NamedTuple):
    depth: int
    """Of the outermost frame under the anchor."""
    frames: tuple[tuple[int, CodeType, int], ...]
    """The depth, code and offset of each frame that is not torch's or a sharding runtime's."""


class Repeats:
    """An event repeats the one at its place in the last call from the same line if it is alike, its stack is as deep,
    and the program and its libraries stand at the same instructions. Most frames are never looked at."""

    def __init__(self, local: Local) -> None:
        self._local = local
        self._calls: dict[StackId, dict[int, tuple[Hashable, _Outline, tuple[int, StackId]]]] = {}
        self._events: dict[int, tuple[Hashable, _Outline, tuple[int, StackId]]] = {}
        self._place = 0
        self._outlines: dict[StackId, _Outline] = {}

    def begin_call(self, stack: StackId) -> None:
        self._events, self._place = self._calls.setdefault(stack, {}), 0

    def recall(self, what: Hashable) -> tuple[int, StackId] | None:
        """The detail and stack of the call's next event, if that is a repeat."""
        self._place = place = self._place + 1
        try:
            known, (depth, frames), event = self._events[place]
            if known != what or _getframe(depth).f_back is not self._local.anchor:
                return None
            for depth, code, offset in frames:
                if (frame := _getframe(depth)).f_lasti != offset or frame.f_code is not code:
                    return None
        except (KeyError, ValueError):  # The call is longer than the last, or the stack less deep.
            return None
        return event

    def remember(self, what: Hashable, detail: int, stack: StackId) -> None:
        """After a `recall` in vain, from the same frame."""
        if stack not in self._outlines:
            self._outlines[stack] = self._outline(_getframe(_CALLER))
        self._events[self._place] = what, self._outlines[stack], (detail, stack)

    def _outline(self, frame: FrameType | None) -> _Outline:
        depth, frames = _CALLER, []
        while frame is not None and frame is not self._local.anchor:
            path = frame.f_code.co_filename
            if caller_roles[path] is CallerRole.PROGRAM and not is_ours(path):
                frames.append((depth, frame.f_code, frame.f_lasti))
            depth, frame = depth + 1, frame.f_back
        return _Outline(depth - 1, tuple(frames))
