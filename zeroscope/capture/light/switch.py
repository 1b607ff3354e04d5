"""Takes the patches that run for each module or weight off their classes, and puts them back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from zeroscope.origins import module_of
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Cause


def under_capture(function: Any) -> Any:
    def is_not_ours(wrapper: Any) -> bool:
        file = getattr(getattr(wrapper, "__code__", None), "co_filename", "<>")
        return not module_of(file).startswith("zeroscope.capture")

    return inspect.unwrap(function, stop=is_not_ours)


def _unpatched(attribute: Any) -> Any:
    if not isinstance(attribute, staticmethod):
        return under_capture(attribute)
    plain = under_capture(attribute.__func__)
    return attribute if plain is attribute.__func__ else staticmethod(plain)


def _rest(*_: Any) -> None:
    pass


class Switch:
    """Adapters declare here what a light step does without. Nothing uses that unless the recording is light."""

    def __init__(self) -> None:
        self.is_light = False
        """The patches are off."""
        self.inside = False
        """A light call is running, on any thread."""
        self.missed: tuple[Cause, StackId] | None = None
        """The latest light call, while what capture knows of the weights' states is from before it."""
        self.state_readers: list[Callable[[Cause, StackId], None]] = []
        """Each records the states that its system's weights are in now."""
        self.unwatched: Callable[[StackId], AbstractContextManager[Any]] = lambda _: nullcontext()
        """Around a backward or an engine's step, which is light if the forward before it was."""
        self.on_call: Callable[[StackId], None] = lambda _: None
        """Told the stack of each light call as it begins."""
        self._places: list[tuple[Any, str]] = []
        self._lifted: list[tuple[Any, str, Any, Any]] = []
        self._hooks: list[Any] = []
        self._lifted_hooks: list[tuple[dict[int, Any], int, Any]] = []

    def lifts(self, owner: Any, *names: str) -> None:
        self._places += [(owner, name) for name in names]

    def lifts_hook(self, handle: Any) -> None:
        """One of torch's global hooks that has nothing to see in a steady step."""
        self._hooks.append(handle)

    def catch_up(self) -> None:
        """Call it before a weight's state is needed. Most steps never do."""
        if (missed := self.missed) is not None:
            self.missed, self.inside = None, True
            try:
                for read_states in self.state_readers:
                    read_states(*missed)
            finally:
                self.inside = False

    def go_light(self) -> None:
        """A patch that somebody else's lies over stays, and only costs time."""
        self.is_light = True
        for owner, name in self._places:
            watched = vars(owner).get(name)
            if (plain := _unpatched(watched)) is not watched:
                setattr(owner, name, plain)
                self._lifted.append((owner, name, watched, plain))
        for handle in self._hooks:
            # It keeps its place among the hooks, which torch may be running through.
            if handle.id in (hooks := handle.hooks_dict_ref()):
                self._lifted_hooks.append((hooks, handle.id, hooks[handle.id]))
                hooks[handle.id] = _rest

    def go_full(self) -> None:
        self.catch_up()
        self.is_light = False
        while self._lifted:
            owner, name, watched, plain = self._lifted.pop()
            if vars(owner).get(name) is plain:
                setattr(owner, name, watched)
        while self._lifted_hooks:
            hooks, number, hook = self._lifted_hooks.pop()
            if number in hooks:
                hooks[number] = hook
