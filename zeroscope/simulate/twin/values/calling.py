"""Helpers for patches on functions that any code may call: who the caller is, and a stand-in for a built-in."""

from __future__ import annotations

import sys
from functools import update_wrapper
from types import FrameType
from typing import Any

from zeroscope.origins import is_ours, is_users
from zeroscope.patching.patches import Function


def module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def calling_user(through: tuple[str, ...] = ()) -> FrameType | None:
    """The caller's frame if it is the user's code. Ours, and the modules `through`, call on their caller's behalf."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_ours(frame.f_code.co_filename) or module_name(frame).startswith(through)):
        frame = frame.f_back
    return frame if frame is not None and is_users(frame.f_code.co_filename) else None


class BuiltinStandIn:
    """It pickles by name, and as an attribute of a class it does not become a method."""

    def __init__(self, function: Function) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__
