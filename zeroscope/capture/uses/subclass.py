"""Gives a live tensor a class that reports its uses and otherwise passes for the one it had."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

import torch

from zeroscope.capture.uses.callers import CallerRole, caller_roles, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import (
    NO_TORCH_FUNCTION,
    TensorBase,
    without_tracing,
)

declare_role(__name__, CallerRole.DISPATCH)

set_class = vars(object)["__class__"].__set__
_base_of = attrgetter("__base__")
_CHEAP = ("dtype", "device", "requires_grad")
"""A runtime reads these all the time, and a property is quicker than `__torch_function__`."""


class TracingType(type(torch.nn.Parameter)):  # type: ignore[misc]
    """The class of the reporting classes. Each has one base, the class that it stands in for."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    __hash__ = type.__hash__


def _cheap(name: str) -> property:
    descriptor = getattr(TensorBase, name)
    read, write = descriptor.__get__, descriptor.__set__

    def get(tensor: Any) -> Any:
        with without_tracing():
            return read(tensor)

    def put(tensor: Any, value: Any) -> None:
        with without_tracing():
            write(tensor, value)

    return property(get, put, descriptor.__delete__)


def _cheap_for_runtime() -> dict[str, Any]:
    """`.data`, `.grad` and `.numel()`: most calls are the runtime's, and those need no report."""
    base, runtime, get_frame = TensorBase, CallerRole.RUNTIME, sys._getframe

    def shortcut(function: Function) -> Function:
        def call(*args: Any) -> Any:
            if caller_roles[get_frame(1).f_code.co_filename] is not runtime:
                return function(*args)
            with without_tracing():
                return function(*args)

        return call

    def attribute(descriptor: Any) -> property:
        return property(shortcut(descriptor.__get__), shortcut(descriptor.__set__), descriptor.__delete__)

    return {"data": attribute(base.data), "grad": attribute(base.grad), "numel": shortcut(base.numel)}


def take_classes(values: list[Any]) -> tuple[list[Any], list[type]]:
    """Give the watched tensors among these their own classes back. Returns them, and the classes that they had.

    The loops run in C, as they pass over all weights several times in a step.
    """
    tensors = list(compress(values, map(is_, map(type, map(type, values)), repeat(TracingType))))
    classes = list(map(type, tensors))
    give_classes(tensors, map(_base_of, classes))
    return tensors, classes


def give_classes(tensors: Iterable[Any], classes: Iterable[type]) -> None:
    deque(map(set_class, tensors, classes), maxlen=0)


@contextmanager
def untraced(tensors: Iterable[Any]) -> Iterator[None]:
    """Give tensors their own classes back for a moment."""
    traced = take_classes(list(tensors))
    try:
        yield
    finally:
        give_classes(*traced)


def restore_class(tensor: Any) -> None:
    if type(type(tensor)) is TracingType:
        set_class(tensor, type(tensor).__base__)


@cache
def has_own_dispatch(kind: Any) -> bool:
    """The class, or the one that it stands in for, has a `__torch_function__` that must run."""
    base: Any = kind.__base__ if type(kind) is TracingType else kind
    return base is not torch.Tensor and base.__torch_function__ is not NO_TORCH_FUNCTION


def run_unwatched(function: Function, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator as it would have run with nobody watching."""
    if any(map(has_own_dispatch, types)):
        return run_untraced(function, args, kwargs)
    with without_tracing():
        return function(*args, **kwargs)


def run_untraced(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same, with each operand in its own class."""
    with untraced(torch.utils._pytree.tree_leaves((args, kwargs))):
        return function(*args, **kwargs)


def dispatch_unwatched(_: Any, function: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    return run_untraced(function, args, kwargs or {})


class TracingClasses:
    """Makes one reporting class for each class of tensor, with the given members."""

    def __init__(self, members: dict[str, Any], shortcuts: bool = True) -> None:
        """`shortcuts` suit a runtime that reads attributes while `__torch_function__` is on."""
        self._members = members
        self._shortcuts = shortcuts
        self._classes: dict[type, type] = {}

    def trace(self, tensor: Any) -> None:
        base = type(tensor)
        if type(base) is not TracingType:
            set_class(tensor, self._classes.get(base) or self.make_class(base))

    def make_class(self, base: type) -> type:
        def change_class(tensor: Any, kind: type) -> None:
            set_class(tensor, kind)
            self.trace(tensor)

        stock = self._shortcuts and base in (torch.Tensor, torch.nn.Parameter)
        members: dict[str, Any] = {
            **({**{name: _cheap(name) for name in _CHEAP}, **_cheap_for_runtime()} if stock else {}),
            **self._members,
            "__class__": property(lambda _: base, change_class),
            "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),
            "__module__": base.__module__,
            "__qualname__": base.__qualname__,
            "__doc__": base.__doc__,
        }
        made: type = TracingType(base.__name__, (base,), members)
        self._classes[base] = made
        return made


def hide_classes(patches: Patches) -> None:
    """Patch the two places where torch goes by the exact class of a tensor."""

    def making_parameter(original: Function) -> Function:
        def new(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            if type(type(data)) is not TracingType:
                return original(cls, data, *args, **kwargs)
            with untraced([data]):
                return original(cls, data, *args, **kwargs)

        return new

    def choosing_path(original: Function) -> Function:
        """Attention layers leave their fused path, and change their rounding, for any overriding class."""

        def has_torch_function(arguments: Iterable[Any]) -> Any:
            kinds: list[tuple[Any, Any]] = [(argument, type(argument)) for argument in arguments]
            return original(
                [tensor for tensor, kind in kinds if type(kind) is not TracingType or has_own_dispatch(kind)]
            )

        return has_torch_function

    patches.wrap(torch.overrides, "has_torch_function", choosing_path)
    patches.wrap(torch.nn.Parameter, "__new__", making_parameter)
