"""Watches an optimizer's first step on flat partitions, for operators that treat a partition as one weight."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import caller_of
from zeroscope.capture.uses.operators import classify
from zeroscope.trace.events import FlatStep

_BY_SHAPE = frozenset({"ndim", "dim", "ndimension", "T", "mT", "t", "matmul", "__matmul__", "mm"})
_BY_WEIGHT = frozenset({"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "mean", "std", "var"})
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")


class _Watch(TorchFunctionMode):
    def __init__(self, see: Any) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._see(function, args)
        return function(*args, **(kwargs or {}))


def _needs_watching(optimizer: Any) -> bool:
    """DeepSpeed's own optimizers know of its partitions."""
    kind = type(optimizer)
    elementwise = any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE)
    return isinstance(optimizer, torch.optim.Optimizer) and not elementwise and kind.__module__[:10] != "deepspeed."


class FlatSteps:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._optimizer: Any = None
        self._weights: list[Weight] = []
        self._sizes: set[int] = set()
        self._entered = ExitStack()
        hook, lifts_hook = context.patches.hook, context.light.lifts_hook
        lifts_hook(hook(optimizers.register_optimizer_step_pre_hook, self._before_step))
        lifts_hook(hook(optimizers.register_optimizer_step_post_hook, lambda *_: self._entered.close()))

    @contextmanager
    def watching(self, optimizer: Any, weights: list[Weight]) -> Iterator[None]:
        """Around an engine's step, in which it gives `optimizer` flat partitions of `weights`."""
        catalog = self._context.recorder.catalog
        self._weights = [weight for weight in weights if len(catalog.parameters[weight.id].shape) > 1]
        self._optimizer = optimizer if self._weights and _needs_watching(optimizer) else None
        try:
            yield
        finally:
            self._optimizer = None
            self._entered.close()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer is self._optimizer:
            tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            self._sizes = {tensor.numel() for tensor in tensors if tensor.dim() == 1}
            if all(tensor.dim() == 1 for tensor in tensors):
                self._entered.enter_context(_Watch(self._context.boundary.guard(self._see)))

    def _see(self, function: Any, args: Any) -> None:
        name = classify(function).name
        if self._optimizer is None or not args or (name not in _BY_SHAPE and name not in _BY_WEIGHT):
            return
        operand = args[0][0] if isinstance(args[0], (list, tuple)) and args[0] else args[0]
        if torch.is_tensor(operand) and operand.dim() == 1 and operand.numel() in self._sizes:
            frame, _ = caller_of(sys._getframe(3))
            numbers = tuple(weight.id for weight in self._weights)
            fact = FlatStep(numbers, type(self._optimizer).__name__, name, name in _BY_SHAPE, allowed.get())
            self._optimizer = None
            self._context.recorder.fact(fact, self._context.stacks.take(frame))
