"""The facts behind two exceptions: an input that meets weights of another dtype, and an FSDP unit of unlike weights."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Final

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.registry import own_parameters, slots
from zeroscope.capture.precision.casts import Casts, dtype_name
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import InputDtype, UnlikeWeights

_MOST_WEIGHTS: Final = 64
_LAYERS: Final = ("torch.nn", "deepspeed.runtime.zero.linear", "transformers.pytorch_utils", "zeroscope")
"""Where a layer hands its input and its weight to an operator."""


def _module_in(frame: FrameType, name: str) -> Any:
    module = frame.f_locals.get(name)
    return module if isinstance(module, torch.nn.Module) else None


def _float_dtypes(tensors: Sequence[Any]) -> list[str]:
    return [dtype_name(tensor.dtype) for tensor in tensors if tensor.dtype.is_floating_point]


class DtypeErrors:
    def __init__(self, context: Context, casts: Casts) -> None:
        self._context, self._casts = context, casts
        context.at_failure.append(self._explain)

    def _explain(self, exception: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
        if not frames or type(exception) not in (RuntimeError, ValueError, AssertionError):
            return
        message = str(exception)
        fact: InputDtype | UnlikeWeights | None = None
        with self._context.inspecting(), without_tracing():
            if str(frames[-1].f_globals.get("__name__")).startswith("torch.distributed.fsdp"):
                fact = self._unlike(frames, "requires_grad" in message) if "uniform" in message else None
            elif "type" in message:
                fact = self._input(frames)
        if fact is not None:
            self._context.recorder.fact(fact, self._context.stacks.of_traceback(exception.__traceback__))

    def _input(self, frames: list[FrameType]) -> InputDtype | None:
        calls = [frame for frame in frames if frame.f_code.co_qualname == "Module._call_impl"]
        if not calls or (layer := _module_in(calls[-1], "self")) is None:
            return None
        outermost, given = (
            _float_dtypes(tensors_in((frame.f_locals["args"], frame.f_locals["kwargs"]), 3))
            for frame in (calls[0], calls[-1])
        )
        own = set(_float_dtypes([weight for _, weight in own_parameters(layer)]))
        if len(own) != 1 or not given or given[0] in own or not frames[-1].f_globals["__name__"].startswith(_LAYERS):
            return None
        cast = self._casts.of_module(layer)
        cast_stack = self._context.stacks.resolve(cast.mark) if cast else NO_STACK
        return InputDtype(self._context.models.node(layer).id, given[0], own.pop(), given[0] in outermost, cast_stack)

    def _unlike(self, frames: list[FrameType], by_training: bool) -> UnlikeWeights | None:
        """The unit is the innermost module of the traceback that has such weights."""
        modules = (module for frame in reversed(frames) if (module := _module_in(frame, "module")) is not None)
        return next(filter(None, (self._unlike_in(module, by_training) for module in modules)), None)

    def _unlike_in(self, unit: Any, by_training: bool) -> UnlikeWeights | None:
        models = self._context.models
        number = models.number(unit)
        by_sort: dict[str, list[Any]] = {}
        for *_, tensor in slots(unit):
            sort = ("trainable" if tensor.requires_grad else "frozen") if by_training else dtype_name(tensor.dtype)
            by_sort.setdefault(sort, []).append(tensor)
        if len(by_sort) < 2:
            return None
        *_, odd, usual = sorted(by_sort, key=lambda sort: sum(tensor.numel() for tensor in by_sort[sort]))
        weights = filter(None, map(models.weights.get, by_sort[odd][:_MOST_WEIGHTS]))
        return UnlikeWeights(number, tuple(weight.id for weight in weights), odd, usual, by_training)
