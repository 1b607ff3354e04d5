"""`with zeroscope.allow():` marks code whose findings are counted and set aside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

allowed: ContextVar[bool] = ContextVar("zeroscope.allowed", default=False)


@contextmanager
def allow() -> Iterator[None]:
    """Set aside the misuses of weights inside this block. With no zeroscope watching, it does nothing."""
    token = allowed.set(True)
    try:
        yield
    finally:
        allowed.reset(token)
