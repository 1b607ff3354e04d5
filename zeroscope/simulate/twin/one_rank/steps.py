"""Notes what a rank trains on and what comes of it: its inputs, its loss's terms, its gradients and its rates."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Final

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.regions import Region, piece_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import current_backward
from zeroscope.simulate.twin.one_rank.loss_terms import Reduction, reductions
from zeroscope.simulate.twin.values import measuring, random_state
from zeroscope.simulate.twin.values.observer import WeightInStep
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.trace.step_notes import COMPARED_STEPS, Backward, GradientSample, InputSums, Step, StepNotes
from zeroscope.trace.twin_notes import Where

_SAMPLES: Final = 256


def _sampled(region: Region, values: Any) -> tuple[bytes, bytes]:
    """The numbers and the values of those of the whole tensor's samples that lie in the region."""
    count = math.prod(region.whole)
    places = torch.arange(0, count, -(-count // _SAMPLES) | 1, device="cpu")  # An even stride keeps to some columns.
    coordinates = torch.unravel_index(places, region.whole) if len(region.start) > 1 else (places,)
    inside, local = torch.ones_like(places, dtype=torch.bool), torch.zeros_like(places)
    for coordinate, start, size in zip(coordinates, region.start, region.size, strict=True):
        inside &= (start <= coordinate) & (coordinate < start + size)
        local = local * size + coordinate - start
    picked = values.reshape(-1)[local[inside].to(values.device)]
    return bytes(inside.nonzero().flatten().tolist()), picked.float().cpu().numpy().tobytes()


def _sums(inputs: Any) -> InputSums:
    """Of the largest tensor. A smaller one, such as positions, may be the same for all samples."""
    pieces = [piece.values for tensor in tensors_in(inputs, 3) if (piece := piece_of(tensor))]
    if not pieces:
        return InputSums()
    values = max(pieces, key=torch.numel)
    return InputSums(values.numel(), float(values.sum(dtype=torch.float64)), measuring.norm(values) ** 2)


class StepRecorder:
    def __init__(self, context: Context, probe: Probe, notes: StepNotes) -> None:
        self._context, self._probe, self._notes = context, probe, notes
        self._rates: weakref.WeakKeyDictionary[Any, tuple[list[float], int]] = weakref.WeakKeyDictionary()
        """For each optimizer, its rates and the count of backward passes at the last of them."""
        probe.around_call, probe.on_gradients = self._calling, self._note_gradients
        context.patches.wrap(torch.autograd, "backward", self._differentiating)
        context.patches.wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._scheduling)

    def _step(self) -> Step | None:
        number = self._context.recorder.step
        return self._notes.steps.setdefault(number, Step()) if number < COMPARED_STEPS else None

    @contextmanager
    def _calling(self, module: Any, inputs: Any) -> Iterator[None]:
        step = self._step() if torch.is_grad_enabled() else None
        if step is None:
            yield
            return
        with self._probe.unobserved():
            step.inputs = step.inputs.plus(_sums(inputs))
            step.has_batch_norm |= any(isinstance(below, _BatchNorm) and below.training for below in module.modules())
            before = random_state.current()
        yield
        with self._probe.unobserved():
            step.draws_in_forward |= not torch.equal(before, random_state.current())

    def _differentiating(self, original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            step = self._step() if self._probe.is_active() and current_backward() == -1 else None
            if step is None:
                return original(tensors, *args, **kwargs)
            step.backwards.append(noted := Backward(self._probe.where()))
            with self._probe.unobserved():
                nodes = [node for loss in tensors_in(tensors) for node in reductions(loss)]
            guard = self._context.boundary.guard
            hooks = [
                node.register_hook(guard(partial(self._note_term, noted, number, Reduction(node))))
                for number, node in enumerate(nodes)
            ]
            try:
                return original(tensors, *args, **kwargs)
            finally:
                for hook in hooks:
                    hook.remove()

        return backward

    def _note_term(self, backward: Backward, number: int, reduction: Reduction, *gradients: tuple[Any, ...]) -> None:
        with self._probe.unobserved():
            if (term := reduction.term(*gradients)) is not None:
                backward.terms[number] = term

    def _note_gradients(self, optimizer: Any, weights: list[WeightInStep], where: Where) -> None:
        self._note_rate(optimizer, where)
        if (step := self._step()) is None:
            return
        for weight in weights:
            subject, region = weight.subject, weight.region
            if weight.shared and region.count:  # An expert is another one on each rank.
                samples = _sampled(region, weight.gradient)
                step.gradients[subject.key] = GradientSample(subject.model, subject.name, region.whole, *samples)

    def _note_rate(self, optimizer: Any, where: Where) -> None:
        """ZeRO steps an optimizer several times for one set of gradients."""
        rates, passes = self._rates.get(optimizer) or ([], -1)
        groups = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
        if not groups:
            return
        if not rates:
            self._notes.rates.append(rates)
            self._notes.optimizer_site = self._notes.optimizer_site or where.site
        if passes != self._context.backward_passes:
            rates.append(0.0)
        rates[-1] = max(rates[-1], *map(float, groups))
        self._rates[optimizer] = rates, self._context.backward_passes

    def _scheduling(self, original: Function) -> Function:
        def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            if self._notes.rates and self._probe.is_active():  # Its constructor takes a step too.
                self._notes.scheduler_moves += 1
                self._notes.scheduler_site = self._notes.scheduler_site or self._probe.where().site
            return original(scheduler, *args, **kwargs)

        return step
