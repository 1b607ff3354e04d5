"""Hashes weights that must be equal on every rank of a group, so that analysis can see them drift."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import NO_STACK, GroupId, ParameterId, StackId
from zeroscope.trace.events import Replica

_SAMPLE = 1 << 16
_EARLY = 20
_THEN_EVERY = 100


def has_values(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.layout is torch.strided and bool(tensor.numel()) and not tensor.is_meta
    )


def digest(tensor: Any) -> str:
    """Of an even sample of the values: replicas that drift do so nearly everywhere."""
    flat = tensor.reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLE, 1)].contiguous().cpu().view(torch.uint8)
    return hashlib.blake2b(sample.numpy().tobytes(), digest_size=8).hexdigest()


class Digests:
    def __init__(self, context: Context, group: GroupId, weights: Callable[[], list[Weight]]) -> None:
        self.is_unreduced: Callable[[Weight], bool] = lambda _: False
        self._context = context
        self._group = group
        self._weights = weights
        self._recorded = -1
        self._latest: dict[ParameterId, Replica] = {}

    def after_each_step(self) -> Digests:
        self._context.after_step.append(lambda: self.record_if_due(self._context.recorder.step))
        return self

    def also_at_the_start(self) -> Digests:
        def record(_: StackId) -> None:
            if self._recorded < 0:
                self._record(0, NO_STACK)

        self._context.on_backward.append(record)
        return self

    def also_without_steps(self) -> None:
        """After training, one rank may rightly change its copy to export it. So the end counts only for inference."""
        self._context.at_end.append(lambda: None if self._context.recorder.step else self._record(0, NO_STACK))

    def record_if_due(self, step: int, stack: StackId | None = None) -> None:
        rounds, since = divmod(step, _THEN_EVERY)  # not always, as reading values waits for the GPU
        thinned = self._context.recorder.is_bounded and rounds.bit_count() > 1
        if step <= _EARLY or not (since or thinned):
            self._record(step, self._context.stacks.take() if stack is None else stack)

    def record_changes(self) -> None:
        """Since this step's record, if it has one. What is recorded now stands in its place."""
        if self._recorded == self._context.recorder.step:
            self._write(self._recorded, NO_STACK)

    def _record(self, step: int, stack: StackId) -> None:
        if step != self._recorded and self._context.has_values:
            self._recorded = step
            self._write(step, stack)

    def _write(self, step: int, stack: StackId) -> None:
        for weight in self._weights():
            with self._context.inspecting(), without_tracing():
                values = weight.local("weight")
            if has_values(values):
                replica = Replica(self._group, tuple(values.shape), step, digest(values), self.is_unreduced(weight))
                if self._latest.get(weight.id) != replica:
                    self._latest[weight.id] = replica
                    self._context.recorder.fact(replica, stack, weight.id)
