"""Takes Python stacks cheaply."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType
from typing import Any

from zeroscope.capture.recorder import Recorder
from zeroscope.capture.sources import Sources
from zeroscope.origins import is_ours, is_users, module_of
from zeroscope.privacy.shortening import shorten
from zeroscope.syntax.running import span_at
from zeroscope.trace.catalog import NO_STACK, Frame, FrameId, Stack, StackId, installed_module
from zeroscope.trace.streams.stream import Definition

_LONGEST_SOURCE = 1_000_000
_LONGEST_LINE = 2_000
_DEEPEST = 300
_CALL_PLUMBING = ("Module._wrapped_call_impl", "Module._call_impl", "Module._call_impl.<locals>.inner")

Mark = tuple[Any, ...]
"""A stack not yet written down: its parent's id, then code and offset in turn, innermost first."""


def _shown(path: str) -> str:
    """A file under the working folder is named from there."""
    try:
        return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return path


class Stacks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._local = recorder.local
        self._stacks: dict[tuple[int, ...], StackId] = {}
        self._frames: dict[tuple[int, int], FrameId | None] = {}
        self._codes: dict[int, CodeType] = {}  # held, so that no other code gets the same id
        self._names: dict[str, tuple[str, bool]] = {}
        self._sent: set[str] = set()
        self.sources = Sources()
        self.orphans_parent: StackId = NO_STACK
        """The caller of backward, for autograd's own threads, whose stacks start in C++."""

    def take(self, frame: FrameType | None = None) -> StackId:
        """The stack of `frame`, or of the caller."""
        start = frame = frame or sys._getframe(1)
        anchor = self._local.anchor
        key: list[int] = []
        while frame is not anchor and frame is not None:
            key += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        key.append(self._local.anchor_stack if frame is not None else self.orphans_parent)
        known = self._stacks.get(tuple(key))
        return self.resolve(self.mark(start)) if known is None else known

    def mark(self, frame: FrameType | None = None) -> Mark:
        """A stack that will seldom be needed. It costs the stream nothing until it is resolved."""
        frame = frame or sys._getframe(1)
        anchor = self._local.anchor
        places: list[Any] = []
        while frame is not anchor and frame is not None:
            places += (frame.f_code, frame.f_lasti)
            frame = frame.f_back
        return (self._local.anchor_stack if frame is not None else self.orphans_parent, *places)

    def resolve(self, mark: Mark | None) -> StackId:
        if mark is None:
            return NO_STACK
        return self._define(mark[0], list(zip(mark[1::2], mark[2::2], strict=True)))

    def of_thread(self, frame: FrameType | None) -> StackId:
        """The whole stack of a frame on another thread."""
        places = []
        while frame is not None:
            places.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return self._define(NO_STACK, places)

    def of_traceback(self, traceback: TracebackType | None) -> StackId:
        places = []
        while traceback is not None:
            places.append((traceback.tb_frame.f_code, traceback.tb_lasti))
            traceback = traceback.tb_next
        return self._define(NO_STACK, places[::-1])

    def _define(self, parent: StackId, places: list[tuple[CodeType, int]]) -> StackId:
        key = (*(number for code, offset in places for number in (id(code), offset)), parent)
        with self._recorder.lock:
            if key not in self._stacks:
                frames = list(self._number(reversed(places)))
                if len(frames) > _DEEPEST:
                    frames[_DEEPEST // 2 : -_DEEPEST // 2] = []
                if frames:
                    self._recorder.define(Definition(stack=Stack(tuple(frames), parent)))
                self._stacks[key] = StackId(len(self._recorder.catalog.stacks) - 1) if frames else parent
            return self._stacks[key]

    def _number(self, places: Iterable[tuple[CodeType, int]]) -> Iterable[FrameId]:
        for code, offset in places:
            key = (id(code), offset)
            if key not in self._frames:
                self._codes[id(code)] = code
                self._frames[key] = None
                if not is_ours(code.co_filename) and code.co_qualname not in _CALL_PLUMBING:
                    self._recorder.define(Definition(frame=self._describe(code, offset)))
                    self._frames[key] = FrameId(len(self._recorder.catalog.frames) - 1)
            if (number := self._frames[key]) is not None:
                yield number

    def _describe(self, code: CodeType, offset: int) -> Frame:
        name, user = self._file(code.co_filename)
        lines = self._user_lines(code, name) if user else linecache.getlines(code.co_filename)
        line, end_line, start, stop = span_at(code, offset)
        line = line or code.co_firstlineno
        text = shorten("".join(lines[line - 1 : line]).rstrip(), _LONGEST_LINE)
        text = text.encode(errors="replace").decode()
        column = end_column = 0
        if start is not None and stop is not None:
            encoded = text.encode()  # the interpreter counts columns in bytes
            column = len(encoded[:start].decode(errors="ignore"))
            end_column = len(encoded[:stop].decode(errors="ignore")) if end_line == line else len(text)
        module = module_of(code.co_filename)
        told = module if user or module != installed_module(name) else ""
        return Frame(name, line, code.co_qualname, user, text, column, end_column, told)

    def _file(self, path: str) -> tuple[str, bool]:
        user = is_users(path)  # a library's script becomes the user's when a launcher runs it
        if path not in self._names or (user and not self._names[path][1]):
            name = (_shown(path) if user else path).encode(errors="replace").decode()
            self._names[path] = (name, user)
        return self._names[path]

    def _user_lines(self, code: CodeType, name: str) -> list[str]:
        lines = self.sources.lines(code)
        if lines is None:
            self._recorder.remark(f"{name} changed after Python had loaded it, so some of its lines are not shown.")
        elif name not in self._sent:
            self._sent.add(name)
            if 0 < len(source := "".join(lines)) <= _LONGEST_SOURCE:
                self._recorder.define(Definition(source=(name, source.encode(errors="replace").decode())))
        return lines or []
