"""Records each optimizer's learning rates, and measures on a sample of values whether its step moved the weights."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.allow import allowed
from zeroscope.capture.collectives.cuda_waits import is_capturing
from zeroscope.capture.context import Context
from zeroscope.capture.model.regions import SteppedWeight, stepped_in
from zeroscope.capture.precision.casts import Casts, dtype_name, is_narrow
from zeroscope.capture.training.updates import when_gradients_are_final
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.trace.catalog import NO_STACK, ParameterId, StackId
from zeroscope.trace.events import Movement, StepSize
from zeroscope.trace.streams.recent import FIRST_STEPS

_SAMPLE = 512
_THEN_EVERY = 100
_RISE = 2.0
"""A step is measured too when the rate is this many times the highest that was measured."""
_MOST_RATES = 8
_MOST_OPTIMIZERS = 8
"""Some programs have an optimizer for each weight, or make a new one in each step. Those are seen less often."""
_PLAIN_OPTIMIZERS = ("torch.optim.", "deepspeed.", "transformers.optimization")


def is_interval(context: Context, step: int) -> bool:
    """Reading values waits for the GPU. A light recording must stay bounded, so its intervals double."""
    rounds, since = divmod(step, _THEN_EVERY)
    return not since and not (context.recorder.is_bounded and rounds.bit_count() > 1)


def _is_rate_due(context: Context, step: int) -> bool:
    """16 evenly spaced steps each time that the run doubles in length. A light recording has 8."""
    digits = 4 if context.recorder.is_bounded else 5
    return not step % (1 << max(step.bit_length() - digits, 0))


def _sample(values: Any) -> Any:
    """An odd stride does not stay in one column."""
    flat = values.reshape(-1)
    return flat if len(flat) <= _SAMPLE else flat[:: len(flat) // _SAMPLE | 1]


def _joined(tensors: list[Any]) -> Any:
    return torch.cat([_sample(tensor) for tensor in tensors])


class _Batch(NamedTuple):
    """Samples of some weights that share a rate, a device and a dtype, end to end."""

    parts: list[SteppedWeight]
    rate: Any
    lengths: list[int]
    before: Any
    gradients: Any
    after: Any = None


@dataclass
class _Known:
    number: int
    steps: int = 0
    highest: float = 0.0
    """The highest rate of a measured step."""


@dataclass
class _Step:
    """One step of an optimizer. An engine makes it in several calls, one for each flat group."""

    known: _Known
    step: int
    is_measured: bool
    rates: dict[int, Any] = field(default_factory=dict)
    stack: StackId = NO_STACK
    open: list[_Batch] = field(default_factory=list)
    batches: list[_Batch] = field(default_factory=list)
    addresses: list[tuple[Any, int]] = field(default_factory=list)


@dataclass
class _Outcome:
    """Of the weights of one dtype."""

    moved: list[SteppedWeight] = field(default_factory=list)
    idle: list[SteppedWeight] = field(default_factory=list)
    stuck: list[SteppedWeight] = field(default_factory=list)


def _address(tensor: Any) -> int:
    return int(getattr(tensor, "_local_tensor", tensor).data_ptr())


class Movements:
    """Make it before `Calls`, whose hook ends the step."""

    def __init__(self, context: Context, casts: Casts) -> None:
        self._context = context
        self._casts = casts
        self._numbers = count()
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._running: dict[Any, _Step] = {}
        when_gradients_are_final(context, self._before_step, self._is_due)
        context.patches.hook(optimizers.register_optimizer_step_post_hook, self._after_step)
        context.after_step.append(self._record)

    def _is_due(self, optimizer: Any) -> bool:
        if optimizer in self._running:
            return True
        context, step = self._context, self._context.recorder.step
        if (known := self._known.get(optimizer)) is None:
            known = self._known[optimizer] = _Known(next(self._numbers))
        known.steps += 1
        is_one_of_few = known.number < _MOST_OPTIMIZERS
        is_early = known.steps <= FIRST_STEPS and (is_one_of_few or known.steps > 1)
        is_measured = is_early or is_interval(context, step)
        if not (is_measured or (is_one_of_few and _is_rate_due(context, step))) or is_capturing():
            return False
        rates = [group.get("lr") for group in optimizer.param_groups]
        is_measured = is_measured or any(isinstance(rate, float) and rate > _RISE * known.highest for rate in rates)
        self._running[optimizer] = _Step(known, step, is_measured and context.has_values)
        return True

    def _before_step(self, optimizer: Any, _: float | None) -> None:
        context, step = self._context, self._running.get(optimizer)
        if step is None or step.open:  # a subclass calls its base's step, or a closure runs again
            return
        step.rates.update({id(group): group.get("lr") for group in optimizer.param_groups})
        if step.is_measured:
            step.stack = context.stacks.take()
            with context.inspecting(), without_torch_function(), torch.no_grad():
                for group in optimizer.param_groups:
                    self._sample_group(step, group["params"], group.get("lr"))

    def _sample_group(self, step: _Step, tensors: list[Any], rate: Any) -> None:
        alike: dict[object, list[SteppedWeight]] = defaultdict(list)
        for tensor in tensors:
            if tensor.grad is not None and not tensor.grad.is_sparse:
                for part in stepped_in(self._context, tensor):
                    if part.values.numel() == part.gradient.numel() > 0:
                        alike[part.values.device, part.values.dtype, part.gradient.device].append(part)
                step.addresses.append((tensor, _address(tensor)))
        with without_torch_dispatch():
            for parts in alike.values():
                samples = [_sample(part.values) for part in parts]
                gradients = _joined([part.gradient for part in parts])
                # Gradients are not kept, as an optimizer may free them to make room.
                parts = [part._replace(gradient=None) for part in parts]
                step.open.append(_Batch(parts, rate, list(map(len, samples)), torch.cat(samples), gradients))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._running or (step := self._running.get(optimizer)) is None or not step.open:
            return
        batches, addresses, step.open, step.addresses = step.open, step.addresses, [], []
        with self._context.inspecting(), without_torch_function(), without_torch_dispatch(), torch.no_grad():
            overflow = getattr(optimizer, "found_inf", None)  # A fused optimizer skips the step in its kernel.
            if (overflow is None or not overflow.any()) and all(_address(tensor) == at for tensor, at in addresses):
                step.batches += [
                    batch._replace(after=_joined([part.values for part in batch.parts])) for batch in batches
                ]

    def _record(self) -> None:
        while self._running:
            optimizer, step = self._running.popitem()
            if step.is_measured:
                with self._context.inspecting(), without_torch_function(), without_torch_dispatch():
                    self._record_measured(optimizer, step)
            elif rates := _rates(step):
                self._context.recorder.fact(StepSize(step.known.number, step.step, rates[:_MOST_RATES]))

    def _record_measured(self, optimizer: Any, step: _Step) -> None:
        rates = _rates(step)
        step.known.highest = max((step.known.highest, *rates))
        outcomes: dict[Any, _Outcome] = defaultdict(_Outcome)
        totals = sum((_compare(batch, outcomes[batch.before.dtype]) for batch in step.batches), np.zeros(4))
        change, size, driven, changed = totals.tolist()
        relative = math.sqrt(change / size) if size and math.isfinite(change / size) else -1.0
        number, recorder = step.known.number, self._context.recorder
        if rates or outcomes:
            fact = StepSize(number, step.step, rates[:_MOST_RATES], float(f"{relative:.3g}"), int(driven), int(changed))
            recorder.fact(fact)
        kind = type(optimizer)
        for dtype, outcome in outcomes.items():
            movement = Movement(
                number,
                kind.__name__,
                dtype_name(dtype),
                _numbers(outcome.moved),
                _numbers(outcome.idle),
                _numbers(outcome.stuck),
                plain=kind.__module__.startswith(_PLAIN_OPTIMIZERS),
                cast_stack=self._casts.stack_of([part.weight for part in (*outcome.stuck, *outcome.moved)], dtype),
                allowed=allowed.get(),
            )
            recorder.fact(movement, step.stack)


def _numbers(parts: list[SteppedWeight]) -> tuple[ParameterId, ...]:
    return tuple([part.weight.id for part in parts])


def _rates(step: _Step) -> tuple[float, ...]:
    given = [_number(rate, step.is_measured) for rate in step.rates.values()]
    return tuple(rate for rate in given if rate is not None)


def _number(rate: Any, may_wait: bool) -> float | None:
    if isinstance(rate, torch.Tensor):
        rate = rate.item() if may_wait and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, (int, float)) and math.isfinite(rate) else None


def _compare(batch: _Batch, outcome: _Outcome) -> Any:
    """Sort the weights into `outcome`. Gives the squares of the change and of the weights, then the numbers of 16-bit
    values that had a gradient and of those that changed, each scaled up from the samples."""
    before, after, gradients = (
        values.cpu().double().numpy() for values in (batch.before, batch.after, batch.gradients)
    )
    starts, lengths = np.cumsum([0, *batch.lengths[:-1]]), np.array(batch.lengths)
    scales = np.array([part.values.numel() for part in batch.parts]) / lengths
    has_rate = _number(batch.rate, True) != 0
    with np.errstate(all="ignore"):
        differs, driven = before != after, (gradients != 0) & has_rate
        columns = ((after - before) ** 2, before**2, driven, driven & differs, differs)
        sums = np.add.reduceat(np.stack(columns), starts, axis=1)
        totals = sums[:4] @ scales
    for part, scale, is_driven, is_moved in zip(batch.parts, scales, sums[2], sums[4], strict=True):
        if is_moved:
            outcome.moved.append(part)
        elif is_driven:
            outcome.stuck.append(part)
        elif scale == 1 or not has_rate:  # A sample can miss the few rows of an embedding that have a gradient.
            outcome.idle.append(part)
    if not is_narrow(batch.before.dtype):
        totals[2:] = 0
    return totals
