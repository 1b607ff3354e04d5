"""The user's ranks keep the random tensors that the program draws as it trains, and the one rank draws them all."""

from __future__ import annotations

from functools import partial
from traceback import walk_stack
from typing import Any, Final

import torch
from torch.utils.data import dataloader

from zeroscope.capture.context import Context
from zeroscope.capture.data.draws import wrap_factory
from zeroscope.patching.patches import Function
from zeroscope.simulate.twin.one_rank.joining import distinct
from zeroscope.simulate.twin.one_rank.kept import KeptReader, KeptWriter
from zeroscope.simulate.twin.values.calling import calling_user, module_name
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.trace.step_notes import COMPARED_STEPS, StepNotes

_DRAWS: Final = ("rand", "randn", "randint", "rand_like", "randn_like", "randint_like")
_MOST_IN_STEP: Final = 256


class _Draws:
    def __init__(self, context: Context, probe: Probe) -> None:
        self._context, self._probe = context, probe
        self._left: dict[int, int] = {}
        context.patches.wrap(torch.optim.Optimizer, "__init__", self._building)
        self._is_training = False

    def _building(self, original: Function) -> Function:
        """What is drawn before there is an optimizer is a weight or a data set."""

        def build(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not self._is_training:
                self._is_training = True
                for name in _DRAWS:
                    wrap_factory(self._context.patches, name, partial(self._drawing, name))

        return build

    def _drawing(self, name: str, original: Function) -> Function:
        def draw(*args: Any, **kwargs: Any) -> Any:
            tensor, step = original(*args, **kwargs), self._context.recorder.step
            if not self._probe.is_active() or step >= COMPARED_STEPS or (caller := calling_user()) is None:
                return tensor
            self._left[step] = self._left.get(step, _MOST_IN_STEP) - 1
            if type(tensor) is not torch.Tensor or tensor.is_meta or self._left[step] < 0:
                return tensor
            if any(module_name(frame) == dataloader.__name__ for frame, _ in walk_stack(caller)):
                return tensor  # It is a part of a batch, which is kept whole.
            source = f"{step}|{caller.f_code.co_qualname}|{caller.f_lineno}|{caller.f_lasti}"
            with self._probe.unobserved():
                return self._drawn(source, tensor, has_own_shape=not name.endswith("_like"))

        return draw

    def _drawn(self, source: str, tensor: Any, has_own_shape: bool) -> Any:
        raise NotImplementedError


class DrawKeeper(_Draws):
    def __init__(self, context: Context, probe: Probe, kept: KeptWriter) -> None:
        super().__init__(context, probe)
        self._kept = kept

    def _drawn(self, source: str, tensor: Any, has_own_shape: bool) -> Any:
        self._kept.keep(source, tensor.detach().cpu())
        return tensor


class DrawFeeder(_Draws):
    def __init__(self, context: Context, probe: Probe, kept: KeptReader, notes: StepNotes) -> None:
        super().__init__(context, probe)
        self._kept, self._notes = kept, notes

    def _drawn(self, source: str, tensor: Any, has_own_shape: bool) -> Any:
        drawn = self._kept.take(source)
        unique = distinct(drawn)
        if len(unique) == 1 and unique[0].shape == tensor.shape:
            return tensor.copy_(unique[0])
        if not drawn or any(not part.ndim or part.shape[1:] != tensor.shape[1:] for part in drawn) or not tensor.ndim:
            return tensor
        for parts in (drawn, unique):  # noise for a batch that has grown
            if sum(map(len, parts)) == len(tensor):
                return tensor.copy_(torch.cat(parts))
        if not has_own_shape or len(tensor) != len(drawn[0]):
            return tensor
        self._notes.was_fed = self._notes.made_up_inputs = True
        return torch.cat(unique).to(tensor.device).requires_grad_(tensor.requires_grad)
