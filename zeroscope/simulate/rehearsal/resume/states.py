"""Measures what each training step starts from: weights, optimizer state, learning rate, batches and random state."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
import weakref
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import torch
import xxhash
from torch.optim import lr_scheduler

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.regions import is_readable, piece_of, piece_of_weight, stepped_in
from zeroscope.capture.model.registry import walk
from zeroscope.capture.training.updates import tensors_of, when_gradients_are_final
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_autocast, without_torch_dispatch, without_torch_function
from zeroscope.simulate.rehearsal.forks import in_fork
from zeroscope.simulate.rehearsal.schedule.batches import Batches as Loaders
from zeroscope.simulate.stages import Stages
from zeroscope.trace.rehearsal_notes import Batches, State, Values

_LATER_STEPS: Final = 10_000


def _bytes(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _values(tensor: Any) -> Values:
    norm = float(torch.linalg.vector_norm(tensor.detach().float()))
    return Values(xxhash.xxh3_64_hexdigest(_bytes(tensor)), norm if math.isfinite(norm) else -1.0)


def _random_state() -> str:
    on_gpu = torch.cuda.is_initialized() and torch.version.cuda is not None
    generators = [torch.default_generator.get_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]
    with without_torch_function(), without_torch_dispatch():
        states = [random.getstate()[1], np.random.get_state(), [state.numpy().tobytes() for state in generators]]
    return xxhash.xxh3_64_hexdigest(pickle.dumps(states))


def _rates(optimizer: Any) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]


class Schedulers:
    """A scheduler that starts over can give the right rate for thousands of steps, so its later rates are compared."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._made: list[weakref.ref[Any]] = []
        self._is_told_the_step = False

        def new(kind: Any, *_: Any, **__: Any) -> Any:
            self._made.append(weakref.ref(scheduler := object.__new__(kind)))
            return scheduler

        def stepping(original: Function) -> Function:
            def step(scheduler: Any, epoch: Any = None) -> Any:
                self._is_told_the_step |= bool(epoch)
                return original(scheduler, epoch)

            return step

        patches.set(lr_scheduler.LRScheduler, "__new__", staticmethod(new))
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.CosineAnnealingWarmRestarts):
            patches.wrap(kind, "step", stepping)

    def _outermost(self) -> list[Any]:
        alive = [scheduler for made in self._made if hasattr(scheduler := made(), "optimizer")]
        inner = {id(part) for scheduler in alive for part in getattr(scheduler, "_schedulers", ())}
        return [scheduler for scheduler in alive if id(scheduler) not in inner]

    def count(self) -> int:
        return sum(int(getattr(scheduler, "last_epoch", 0)) for scheduler in self._outermost())

    def later_rates(self) -> tuple[float, ...]:
        schedulers = self._outermost()

        def run_ahead() -> tuple[float, ...]:
            rates = []
            with contextlib.suppress(Exception):  # It is past its end, or wants a metric.
                for _ in range(_LATER_STEPS):
                    for scheduler in schedulers:
                        scheduler.step()
                    rates.append(max(rate for scheduler in schedulers for rate in _rates(scheduler.optimizer)))
            return tuple(rates)

        return in_fork(self._context, run_ahead) if schedulers and not self._is_told_the_step else ()


class StepMeter:
    """It measures every step, as a rank cannot know that another is saving a checkpoint."""

    def __init__(self, context: Context, patches: Patches, stages: Stages, loaders: Loaders) -> None:
        self._context, self._loaders = context, loaders
        self._schedulers = Schedulers(context, patches)
        self._epochs, self._random_after_call = 0, ""
        self._begin_step()
        stages.on_training_call.append(self._before_call)
        stages.after_call.append(lambda: setattr(self, "_random_after_call", _random_state()))
        when_gradients_are_final(context, self._before_update)

    def _begin_step(self) -> None:
        self._inputs = xxhash.xxh3_64()
        self._random_at_call = ""
        self._starts_epoch = self._from_loader = self._drew_random = False
        self._weights: dict[str, Values] = {}
        self._master_copies: dict[str, Values] = {}
        self._optimizer: dict[str, Values] = {}
        self._counts: set[int] = set()
        self._rates: list[float] = []

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        with self._context.inspecting(), without_torch_function(), without_torch_dispatch(), without_autocast():
            yield

    def _before_call(self, model: Any, arguments: Any) -> None:
        if not self._random_at_call:
            self._context.models.number(model)
            self._random_at_call = _random_state()
            self._drew_random = self._random_after_call != self._random_at_call
            self._from_loader = bool(self._loaders.open_epochs) or self._loaders.epochs > self._epochs
            self._starts_epoch = max(self._loaders.open_epochs, default=0) > self._epochs
            with self._unobserved():
                self._weights = dict(self._measure_weights(model))
        with self._unobserved():
            positional, named = arguments
            for tensor in filter(is_readable, tensors_in([positional, [named[key] for key in sorted(named)]], 4)):
                if piece := piece_of(tensor):
                    self._inputs.update(_bytes(piece.values))

    def _measure_weights(self, model: Any) -> Iterator[tuple[str, Values]]:
        models = self._context.models
        for weight in models.all_weights():
            if weight.names and not weight.replaced and (piece := piece_of_weight(weight)):
                yield weight.key, _values(piece.values)
        # DDP hands rank 0's buffers to the others only in the next forward.
        if not self._context.recorder.rank and (root := models.node(top := models.top(model)).root) is not None:
            for path, module, _ in [("", top, None), *walk(top)]:
                for name, buffer in vars(module).get("_buffers", {}).items():
                    is_saved = buffer is not None and name not in module._non_persistent_buffers_set
                    if is_saved and (piece := piece_of(buffer)):
                        yield f"{root.key}:{f'{path}.{name}'.lstrip('.')}", _values(piece.values)

    def _before_update(self, optimizer: Any, _: float | None) -> None:
        """ZeRO-3 steps its optimizer once for each flat group."""
        self._rates += _rates(optimizer)
        with self._unobserved():
            for tensor in [tensor for tensor in tensors_of(optimizer) if tensor.grad is not None]:
                parts = list(stepped_in(self._context, tensor))
                if self._context.models.weights.get(tensor) is None:
                    self._master_copies |= {part.weight.key: _values(part.values) for part in parts}
                for name, state in optimizer.state.get(tensor, {}).items() if parts else ():
                    if name == "step":
                        self._counts.add(int(state))
                    elif torch.is_tensor(state) and (piece := piece_of(state)):
                        self._optimizer[f"{parts[0].weight.key}/{name}"] = _values(piece.values)

    @property
    def has_trained(self) -> bool:
        """This step has had a forward."""
        return bool(self._random_at_call)

    def finish_step(self, step: int, with_state: bool, looks_ahead: bool) -> tuple[Batches, State | None]:
        batches = Batches(
            step,
            self._inputs.hexdigest(),
            self._random_at_call,
            self._from_loader,
            self._starts_epoch,
            self._drew_random,
        )
        state = None
        if with_state:
            state = State(
                step, self._weights, self._master_copies, self._optimizer, tuple(sorted(self._counts)),
                tuple(self._rates), self._schedulers.count(), self._schedulers.later_rates() if looks_ahead else (),
            )  # fmt: skip
        self._epochs = self._loaders.epochs
        self._begin_step()
        return batches, state
