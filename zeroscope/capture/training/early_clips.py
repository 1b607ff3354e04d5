"""Finds gradients that are clipped under `no_sync`, while they are one rank's own and a later backward adds to them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Gradient, GradientUse, Intent


def _state(weight: Weight) -> tuple[int, int] | None:
    """It changes when the gradient is cleared."""
    with without_tracing():
        gradient = None if weight.tensor is None else weight.tensor.grad
        return None if gradient is None else (id(gradient), gradient._version)


class EarlyClips:
    def __init__(self, context: Context, unsynced: Callable[[], list[Weight]]) -> None:
        """`unsynced` gives the weights whose last backward in this step was under `no_sync`."""
        self._context, self._unsynced = context, unsynced
        self._open: tuple[int, Weight, tuple[int, int], GradientUse, StackId] | None = None
        self._is_recorded = False
        context.wrap_if_there(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", self._clipping, "clipping under DDP")

    def _clipping(self, original: Function) -> Function:
        context = self._context

        def clip(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            result = original(parameters, max_norm, *args, **kwargs)
            if torch.compiler.is_compiling() or self._is_recorded or not (unsynced := self._unsynced()):
                return result
            given = set(map(id, parameters)) if isinstance(parameters, list) and max_norm < math.inf else set()
            clipped = [weight for weight in unsynced if id(weight.tensor) in given]
            if clipped and (state := _state(clipped[0])) is not None:
                numbers = tuple(weight.id for weight in clipped)
                use = GradientUse(Intent.CLIP, Gradient.ACCUMULATED, "clip_grad_norm_", numbers, allowed=allowed.get())
                self._open = context.recorder.step, clipped[0], state, use, context.stacks.take()
            return result

        return clip

    def before_forward(self) -> None:
        """Local SGD takes a step after it clips, and clipping by sample clears the gradient."""
        if self._open is not None:
            (step, weight, state, use, stack), self._open = self._open, None
            if step == self._context.recorder.step and _state(weight) == state:
                self._is_recorded = True
                self._context.recorder.fact(use, stack)
