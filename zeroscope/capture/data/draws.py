"""Records calls of `torch.randn` and its like. They are patched only for the few steps that are compared."""

from __future__ import annotations

import os
import sys
from collections import Counter
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _get_builtin_table, _register_builtin
from torch.utils._device import _device_constructors

from zeroscope.capture.allow import allowed
from zeroscope.capture.boundary import GuardedPatches
from zeroscope.capture.context import Context
from zeroscope.capture.data.digests import digest_of, quietly, tensors_of
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, MakeWrapper, Patches
from zeroscope.trace.catalog import NO_MODULE, StackId
from zeroscope.trace.events import Draw, Phase

declare_role(__name__, CallerRole.DISPATCH)

_FUNCTIONS = ("randn", "randn_like", "normal", "rand", "rand_like", "randint", "randint_like")
_MOST_IN_A_TURN = 8


def wrap_factory(patches: Patches, name: str, make: MakeWrapper) -> None:
    """`with torch.device(...)` and TorchScript know torch's factories by identity."""
    _device_constructors()
    builtin = _find_builtin(getattr(torch, name))
    patches.wrap(torch, name, make)
    if builtin:
        _register_builtin(getattr(torch, name), builtin)
        patches.later(partial(_get_builtin_table().pop, id(getattr(torch, name))))


class Draws:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._patches = GuardedPatches(context.boundary)
        self._turn: int | None = None
        self._seen: Counter[StackId] = Counter()
        self._process = os.getpid()
        context.patches.later(self.stop)
        context.patches.when_imported("torch._dynamo.trace_rules", self._join_compiler)

    def watch(self, turn: int) -> None:
        """Until the next backward pass."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if counters.get("frames"):  # Compiled code would be compiled again for a function that has changed.
            return
        if self._turn is None:
            for name in _FUNCTIONS:
                wrap_factory(self._patches, name, partial(self._drawing, name))
        self._turn = turn
        self._seen.clear()

    def stop(self) -> None:
        self._turn = None
        self._patches.undo()

    def _join_compiler(self, rules: ModuleType) -> None:
        """Dynamo lists torch's functions once, before it first compiles, and must find torch's own."""

        def make(original: Function) -> Function:
            def load_object(name: str) -> Any:
                self.stop()
                return original(name)

            return load_object

        self._context.wrap_if_there(rules, "load_object", make, "when the program first compiles")

    def _drawing(self, name: str, original: Function) -> Function:
        context = self._context

        def draw(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if torch.compiler.is_compiling() or not torch.is_grad_enabled() or context.local.inspecting:
                return result
            if len(self._seen) < _MOST_IN_A_TURN and context.phase is not Phase.BACKWARD:
                self._record(name, result, (*args, *kwargs.values()))
            return result

        return draw

    def _record(self, name: str, result: Any, arguments: tuple[Any, ...]) -> None:
        context, turn = self._context, self._turn
        if turn is None or os.getpid() != self._process:
            return
        stack = context.stacks.take()
        self._seen[stack] += 1
        if self._seen[stack] > 1:
            return
        with quietly(context):
            models = [argument for argument in arguments if isinstance(argument, torch.Tensor | torch.Size)]
            is_output = any(getattr(model, "grad_fn", None) is not None for model in models)
            inside = is_output or context.local.module != NO_MODULE
            for tensor in tensors_of(result):
                draw = Draw(turn, name, digest_of(tensor), tuple(tensor.shape), bool(models), inside, allowed.get())
                context.recorder.fact(draw, stack)
