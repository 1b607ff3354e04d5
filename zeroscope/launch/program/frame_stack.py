"""Runs the program with room for its Python frames.

CPython keeps frames in chunks of 16 KiB, and maps and unmaps a chunk whenever the stack grows past the last one's end
and shrinks again. Capture's frames push a model's module calls over such an end, many times in a step. A frame that
asks for more than a chunk gets one of twice its size, and the frames above it share the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_with_room(function: Callable[[], T]) -> T:
    return function()


# 256 KiB that are never touched, and as much again for about 1,500 frames.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=1 << 15)
