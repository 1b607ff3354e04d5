"""The process's record of patches that found no name to replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from zeroscope.patching.layers import Layer


class Miss(NamedTuple):
    layer: Layer
    release: str
    """Such as `torch 2.13.0`."""
    name: str
    """The whole dotted name that the release lacks."""
    unseen: str = ""
    """What the patch would have shown, if its author has put that in words."""
    only_slower: bool = False
    """Nothing is lost but speed."""

    @property
    def reason(self) -> str:
        return f"{self.release} has no `{self.name}`"


class Misses:
    def __init__(self) -> None:
        self.recorded: list[Miss] = []
        self._listeners: list[Callable[[Miss], object]] = []

    def record(self, miss: Miss) -> None:
        if miss not in self.recorded:
            self.recorded.append(miss)
        for listener in self._listeners:
            listener(miss)

    def listen(self, listener: Callable[[Miss], object]) -> Callable[[], None]:
        """The listener is told of earlier misses too, and may be told of one twice. Returns what ends the listening."""
        self._listeners.append(listener)
        for miss in list(self.recorded):
            listener(miss)
        return lambda: self._listeners.remove(listener)


MISSES = Misses()
