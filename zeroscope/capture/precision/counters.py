"""Finds buffers that count in a 16-bit float, which holds whole numbers only up to 256 or 2,048."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from zeroscope.capture.collectives.cuda_waits import is_capturing
from zeroscope.capture.context import Context
from zeroscope.capture.model.regions import is_distributed, is_readable
from zeroscope.capture.precision.buffers import buffer_name
from zeroscope.capture.precision.casts import Casts, dtype_name, is_narrow, own_buffers
from zeroscope.capture.precision.movement import is_interval
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import Caster, Harm, Rounded
from zeroscope.trace.streams.recent import FIRST_STEPS

_LARGEST = 4096


@dataclass
class _Candidate:
    module: weakref.ref[Any]
    attribute: str
    values: Any = None
    rises: int = 0


class Counters:
    def __init__(self, context: Context, casts: Casts) -> None:
        self._context = context
        self._casts = casts
        self._candidates: list[_Candidate] = []
        self._step = self._first_step = 0
        self._cast_count = -1
        context.after_step.append(self._after_step)
        context.at_end.append(lambda: self._look(is_last=True))

    def _after_step(self) -> None:
        context, step = self._context, self._context.recorder.step
        if step == self._step:
            return
        self._step = step
        if self._cast_count != self._casts.count and not context.light.is_light:
            self._look(is_last=True)
            self._cast_count, self._first_step = self._casts.count, step
            with without_torch_function():
                self._candidates = [
                    _Candidate(weakref.ref(module), attribute)
                    for module in context.models.nodes.keys()  # noqa: SIM118
                    for attribute, buffer in own_buffers(module).items()
                    if is_narrow(buffer.dtype)
                ]
        is_due = self._candidates and (step < self._first_step + FIRST_STEPS or is_interval(context, step))
        if is_due and not is_capturing():
            self._look()

    def _look(self, is_last: bool = False) -> None:
        with self._context.inspecting(), without_torch_function(), without_torch_dispatch():
            self._candidates = [candidate for candidate in self._candidates if self._may_count(candidate, is_last)]

    def _may_count(self, candidate: _Candidate, is_last: bool) -> bool:
        """A counter holds whole numbers, and none of them ever falls."""
        module = candidate.module()
        buffer = None if module is None else own_buffers(module).get(candidate.attribute)
        if buffer is None or torch.nn.parameter.is_lazy(buffer) or is_distributed(buffer) or not is_readable(buffer):
            return False
        if not is_narrow(buffer.dtype) or not 0 < buffer.numel() <= _LARGEST:
            return False
        earlier, values = candidate.values, buffer.detach().to("cpu", torch.float64)
        limit, highest = 2 / torch.finfo(buffer.dtype).eps, float(values.max())
        if not values.isfinite().all() or not values.equal(values.round()):
            return False
        if earlier is not None and (earlier.shape != values.shape or (values < earlier).any()):
            return False
        candidate.values = values
        candidate.rises += earlier is not None and not values.equal(earlier)
        if candidate.rises >= 2 and (highest >= limit or is_last):
            harm = Harm.COUNT_STOPPED if highest >= limit else Harm.COUNT_WILL_STOP
            self._record(module, candidate.attribute, dtype_name(buffer.dtype), harm)
            return False
        return candidate.rises > 0 or self._step < self._first_step + FIRST_STEPS - 1

    def _record(self, module: Any, attribute: str, dtype: str, harm: Harm) -> None:
        context, cast = self._context, self._casts.of_module(module)
        number, name = buffer_name(context, module, attribute)
        fact = Rounded(
            number, name, dtype, cast.by if cast else Caster.UNKNOWN, harm, allowed=bool(cast and cast.allowed)
        )
        created = context.models.node(module).attached
        mark = cast.mark if cast else created[1] if created else None
        context.recorder.fact(fact, context.stacks.resolve(mark) if mark else NO_STACK)
