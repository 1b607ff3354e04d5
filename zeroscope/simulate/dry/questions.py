"""Answers the program when it asks for a value that a dry run does not have, and records where it did."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from zeroscope import capture
from zeroscope.capture import boundary, uses
from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import CallerRole, caller_roles, declare_role
from zeroscope.origins import is_ours, is_users, module_of
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.simulate.cuda.places.marks import local_tensor
from zeroscope.simulate.dry.invention import SMALL, stand_ins
from zeroscope.simulate.dry.loops import Loops
from zeroscope.simulate.dry.storages import Content, Storage, Storages
from zeroscope.syntax.running import running_statements
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Answer, Asked

declare_role(__name__, CallerRole.DISPATCH)

_SHOWS = frozenset({"print", "pprint", "log", "info", "debug", "warning", "write", "set_postfix", "add_scalar"})


@cache
def _is_check_of_captures(path: str) -> bool:
    """Capture reads values for itself, except in the modules that pass on the program's own calls."""
    module = module_of(path)
    return module.startswith(capture.__name__) and not module.startswith((uses.__name__, boundary.__name__))


def _asker() -> FrameType | None:
    """The frame that asks, past torch. None if it is capture or a sharding runtime, whose checks are routine."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if caller_roles[path] is CallerRole.RUNTIME or _is_check_of_captures(path):
            return None
        if frame.f_globals.get("__name__", "").startswith("torch.optim."):
            return None
        if caller_roles[path] not in (CallerRole.CARRIER, CallerRole.DISPATCH) and not is_ours(path):
            return frame  # type: ignore[no-any-return]
        frame = frame.f_back
    return None


def _statement(frame: FrameType) -> ast.AST | None:
    return next(iter(running_statements(frame)), None)


def _only_shows(statement: ast.AST | None) -> bool:
    return isinstance(statement, ast.Expr) and called(statement.value) in _SHOWS


class Questions:
    def __init__(self, context: Context, storages: Storages) -> None:
        self._context, self._storages = context, storages
        self._loops = Loops(context)
        self._told: set[tuple[int, Answer]] = set()
        self.given_invented_values: set[CodeType] = set()
        """The functions that got an invented value, and may have done more with it than print it."""

    def note(self, operator: str, answer: Answer) -> FrameType | None:
        frame = None if self._context.local.inspecting else _asker()
        if frame is not None and ((stack := self._context.stacks.take(frame)), answer) not in self._told:
            self._told.add((stack, answer))
            self._context.recorder.fact(Asked(operator, answer), stack)
            if not (is_users(frame.f_code.co_filename) and _only_shows(_statement(frame))):
                self.given_invented_values.add(frame.f_code)
        return frame

    def answer(self, operator: Any, args: Any, kwargs: Any, storages: Sequence[Storage], content: Content) -> Any:
        """`item`, `equal` or `allclose`. A truth that an `assert` waits for is the one that lets it pass."""
        if content is Content.REAL:
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        frame = self.note("item" if len(storages) == 1 else name, Answer.VALUE)
        if len(storages) == 1:
            value = operator(*stand_ins(args, kwargs, storages)[0])
        elif content is Content.INVENTED:
            value = operator(*args, **kwargs)
        else:
            value = args[0].shape == args[1].shape
        value = self._loops.vary(value)
        if type(value) is not bool or frame is None or not is_users(frame.f_code.co_filename):
            return value
        if isinstance(statement := _statement(frame), ast.Assert) and not isinstance(statement.test, ast.BoolOp):
            return not (isinstance(statement.test, ast.UnaryOp) and isinstance(statement.test.op, ast.Not))
        return value

    def watch_direct_reads(self, patches: Patches) -> None:
        """These read a tensor's memory with no operator."""

        def reading(name: str, original: Function) -> Function:
            def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                storage = self._storages.of(tensor)
                if storage is not None and storage.content is not Content.REAL and not _is_printing():
                    self.note(name, Answer.VALUE)
                    self._loops.vary(None)
                    with without_torch_function(), without_torch_dispatch():
                        local = local_tensor(tensor)
                        if storage.content >= Content.UNIFORM and local.numel() <= SMALL and all(local.stride()):
                            local.data.fill_(storage.fill)
                return original(tensor, *args, **kwargs)

            return read

        for name in ("tolist", "numpy"):
            patches.wrap(torch.Tensor, name, lambda original, name=name: reading(name, original))  # type: ignore[misc]
        patches.wrap(torch._tensor_str, "_str", lambda original: reading("repr", original))


def _is_printing() -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__") == "torch._tensor_str")
