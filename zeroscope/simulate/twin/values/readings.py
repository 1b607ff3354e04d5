"""What the twin takes over from the sharded run: clock and memory readings, random states, and fp16 overflows."""

from __future__ import annotations

import sys
import time
from functools import partial
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.regions import piece_of
from zeroscope.capture.training.updates import tensors_of
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda import torch_cuda
from zeroscope.simulate.twin.values.calling import BuiltinStandIn, module_name
from zeroscope.simulate.twin.values.probe import Probe

_TIMERS = ("transformers.trainer", "transformers.trainer_utils", torch_cuda.__name__)
"""They hand times to the program."""
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "time_ns", "perf_counter_ns", "monotonic_ns")
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_INITIALISERS = {
    "torch": ("seed",),
    "torch.optim": ("Optimizer.__init__",),
    "deepspeed": ("DeepSpeedEngine.__init__", "zero.Init.__exit__"),
    "transformers.modeling_utils": (
        "PreTrainedModel.post_init",
        "PreTrainedModel.from_pretrained",
        "PreTrainedModel._from_config",
        "PreTrainedModel.resize_token_embeddings",
    ),
}
"""After these the random state may differ: it is a new one, or sharding drew initial values in another order."""
_MOST_READINGS = 10_000


class Readings:
    def __init__(self, context: Context, probe: Probe) -> None:
        self._context, self._probe, self._observer = context, probe, probe.observer
        self._count = 0
        patches = context.patches
        self._share_readings(time, _CLOCKS)
        context.unguarded_patches.wrap(torch.cuda.Event, "elapsed_time", partial(self._reading, "elapsed_time"))
        for module, methods in _INITIALISERS.items():
            patches.when_imported(module, partial(self._watch_initialisers, methods))
        patches.when_imported("deepspeed", self._watch_deepspeeds_scaler)
        self._watch_scaler(torch.amp.GradScaler)
        patches.when_imported(
            "torch.distributed.fsdp.sharded_grad_scaler", lambda module: self._watch_scaler(module.ShardedGradScaler)
        )
        self._share_random_state("start")

    def _share_readings(self, owner: Any, names: tuple[str, ...]) -> None:
        patches = self._context.unguarded_patches
        for name in names:
            if not isinstance(function := getattr(owner, name), BuiltinStandIn):
                patches.set(owner, name, BuiltinStandIn(patches.wrapper(function, partial(self._reading, name))))

    def _reading(self, name: str, original: Function) -> Function:
        def read(*args: Any, **kwargs: Any) -> Any:
            value = original(*args, **kwargs)
            if torch.compiler.is_compiling():
                return value
            caller = sys._getframe(1).f_back or sys._getframe(1)
            is_programs = is_users(caller.f_code.co_filename) or module_name(caller) in _TIMERS
            if is_programs and self._count < _MOST_READINGS and self._probe.is_active():
                self._count += 1
                where = self._probe.where()
                with self._probe.unobserved():
                    return self._observer.reading(self._probe.nth(f"{name}|{where.step}"), value, where)
            return value

        return read

    def _share_random_state(self, key: str) -> None:
        self._share_readings(torch.cuda, _COUNTERS)  # each time, as the stand-in for CUDA may have replaced them
        where = self._probe.where()
        with self._probe.unobserved():
            self._observer.share_random_state(key, where)

    def _watch_initialisers(self, methods: tuple[str, ...], module: Any) -> None:
        def make(method: str, original: Function) -> Function:
            def initialise(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if self._probe.is_active():
                    self._share_random_state(self._probe.nth(method))
                return result

            return initialise

        patches = self._context.patches
        for method in methods:
            owner = module
            *path, name = method.split(".")
            for part in path:
                owner = getattr(owner, part)
            patches.wrap(owner, name, partial(make, method), optional=True)

    def _before_overflow_check(self, optimizer: Any, tensors: list[Any]) -> str:
        key, where = self._probe.nth("overflow"), self._probe.where()
        with self._probe.unobserved():
            pieces = (piece_of(tensor.grad) for tensor in tensors if tensor.grad is not None)
            gradients, passes = [piece.values for piece in pieces if piece], self._probe.passes_since_step(optimizer)
            self._observer.before_overflow_check(key, gradients, passes, where)
        return key

    def _after_overflow_check(self, key: str, flags: list[Any]) -> None:
        where = self._probe.where()
        with self._probe.unobserved():
            self._observer.reading(key, any(map(bool, flags)), where)

    def _watch_deepspeeds_scaler(self, deepspeed: Any) -> None:
        def make(original: Function) -> Function:
            def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
                if not engine.fp16_enabled():
                    return original(engine, *args, **kwargs)
                with self._probe.unobserved():
                    weights = list(engine.module.parameters())
                key = self._before_overflow_check(engine.basic_optimizer, weights)
                result = original(engine, *args, **kwargs)
                self._after_overflow_check(key, [getattr(engine.optimizer, "overflow", False)])
                return result

            return step

        self._context.patches.wrap(deepspeed.DeepSpeedEngine, "_take_model_step", make)

    def _watch_scaler(self, scaler_class: type) -> None:
        def make(original: Function) -> Function:
            def unscale(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                key = self._before_overflow_check(optimizer, tensors_of(optimizer))
                found_by_device = original(scaler, optimizer, *args, **kwargs)
                self._after_overflow_check(key, list(found_by_device.values()))
                return found_by_device

            return unscale

        self._context.patches.wrap(scaler_class, "_unscale_grads_", make)
