"""Follows a few tensors that are no weights through the operators that take them, for a short while."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.uses.callers import CallerRole, caller_of, declare_role
from zeroscope.capture.uses.operators import classify
from zeroscope.capture.uses.subclass import TracingClasses, set_class, untraced
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function, without_tracing

declare_role(__name__, CallerRole.DISPATCH)

V = TypeVar("V")


class Operation(NamedTuple):
    """An operator that has run on followed tensors."""

    function: Function
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    followed: list[Any]
    others: list[Any]
    """Its other tensors."""
    results: list[Any]
    """What it returned or wrote to."""
    frame: FrameType
    raised: bool


class Following(Generic[V]):
    """A table of plain tensors. Each reports its operators to `see`, which may put their results in the table too."""

    def __init__(self, context: Context, see: Callable[[Operation], None]) -> None:
        self._context = context
        self._see = see
        self._values: IdentityTable[V] = IdentityTable()
        report = context.boundary.guard(self._report)

        def dispatch(_: Any, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if torch.compiler.is_compiling():
                with without_tracing():
                    return function(*args, **kwargs)
            tensors = tensors_in([*args, *kwargs.values()], 3)
            followed = [tensor for tensor in tensors if type(tensor) is self._class]
            if not followed:  # It lies deeper in the arguments, or Dynamo has made it.
                with without_tracing():
                    return function(*args, **kwargs)
            result, raised = None, True
            try:
                with untraced(followed):
                    result, raised = function(*args, **kwargs), False
                return result
            finally:
                if not context.local.inspecting:
                    report(function, args, kwargs, tensors, result, sys._getframe(1), raised)

        self._class = TracingClasses({"__torch_function__": classmethod(dispatch)}, False).make_class(torch.Tensor)
        context.patches.later(self.clear)

    def _report(
        self, function: Function, args: Any, kwargs: Any, tensors: list[Any], result: Any, frame: Any, raised: bool
    ) -> None:
        name = classify(function).name
        followed = [tensor for tensor in tensors if self.get(tensor) is not None]
        others = [tensor for tensor in tensors if self.get(tensor) is None]
        results = tensors_in(args[0] if name == "__setitem__" else result)
        if followed:
            with self._context.inspecting(), without_torch_function():
                self._see(
                    Operation(function, name, args, kwargs, followed, others, results, caller_of(frame)[0], raised)
                )

    def get(self, tensor: Any) -> V | None:
        return self._values.get(tensor)

    def __getitem__(self, tensor: Any) -> V:
        return self._values.by_id[id(tensor)]

    def put(self, tensor: Any, value: V) -> None:
        """A tensor of any other class is left alone."""
        if type(tensor) is torch.Tensor or type(tensor) is self._class:
            set_class(tensor, self._class)
            self._values.put(tensor, value)

    def clear(self, chosen: Callable[[V], bool] = lambda _: True) -> None:
        for tensor in self._values.keys():  # noqa: SIM118
            if chosen(self[tensor]):
                self.drop(tensor)

    def drop(self, tensor: Any) -> None:
        self._values.pop(tensor)
        if type(tensor) is self._class:
            set_class(tensor, torch.Tensor)

    def __bool__(self) -> bool:
        return bool(self._values.by_id)
