"""Records digests of a model's inputs, and decides in which steps. They are few, as a read waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.data.digests import digest_of, digests_of_rows, is_patterned, quietly, tensors_of
from zeroscope.capture.data.draws import Draws
from zeroscope.capture.data.loaders import Loaders
from zeroscope.trace.catalog import StackId
from zeroscope.trace.data import FIRST_TURNS, Digest
from zeroscope.trace.events import Inputs
from zeroscope.trace.streams.recent import FIRST_STEPS

_LATER_TURNS = 3
"""So many are recorded from turn 100 on, from 1,000 on, and so forth. Draws are recorded for as many at the start."""
_MOST_CALLS = 4
"""In one turn."""


def watch_data(context: Context) -> None:
    loaders = Loaders(context)
    if context.has_values:
        _ModelInputs(context, loaders)


class _ModelInputs:
    def __init__(self, context: Context, loaders: Loaders) -> None:
        self._context, self._loaders, self._draws = context, loaders, Draws(context)
        self._first_turn = self._next_look = self._calls = 0
        self._recorded: set[tuple[Digest, ...]] = set()
        self._hook = context.boundary.guard(self._see_call)
        context.on_backward.append(self._after_backward)
        context.at_any_end.append(self._start_program)
        self._start_program()

    def _start_program(self) -> None:
        """A program's first turn has its set-up, whose imports must not find torch's functions patched."""
        self._first_turn, self._next_look = self._context.backward_passes, 0
        self._draws.stop()
        self._begin_turn()

    def _begin_turn(self) -> None:
        self._context.on_model_call, self._calls = self._hook, 0
        self._recorded.clear()

    def _after_backward(self, _: StackId) -> None:
        context = self._context
        turn = context.backward_passes - self._first_turn
        if turn < self._next_look:
            return
        power = 10 ** max(len(str(turn)) - 1, 2)
        is_later = 0 <= turn - power < _LATER_TURNS
        is_light = context.recorder.is_bounded and context.recorder.step >= FIRST_STEPS - 1
        if is_light or not (is_later or turn < FIRST_TURNS):
            context.on_model_call = None
            self._next_look = 2**63 if is_light else power if turn < power else 10 * power
        else:
            self._begin_turn()
        if context.on_model_call and (is_later or turn <= _LATER_TURNS):
            self._draws.watch(context.backward_passes)
        else:
            self._draws.stop()

    def _see_call(self, arguments: Any, stack: StackId) -> None:
        context = self._context
        if not torch.is_grad_enabled() or self._calls >= _MOST_CALLS:
            return
        with quietly(context):
            tensors = tensors_of(arguments, depth=4)
            if not tensors or tensors[0].grad_fn is not None:
                return
            self._calls += 1
            digests, first = tuple(digest_of(tensor) for tensor in tensors if tensor.grad_fn is None), tensors[0]
            if digests in self._recorded:
                return
            is_view = first._base is not None and first._base.numel() > first.numel()
            turn, shape = context.backward_passes, tuple(first.shape)
            inputs = Inputs(turn, digests, shape, digests_of_rows(first), is_view, is_patterned(first), allowed.get())
        self._recorded.add(digests)
        self._loaders.see_inputs(digests)
        context.recorder.fact(inputs, stack)
