"""The list of adapters, and the module whose import brings each in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.adapters.ddp import Ddp
from zeroscope.capture.adapters.lightning import watch_synced_logs
from zeroscope.capture.adapters.requests import watch_for_requests
from zeroscope.capture.adapters.unsupported import keep_out_of_compiler, watch_for_unsupported_systems
from zeroscope.capture.checksums import take_checksums
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.data.inputs import watch_data
from zeroscope.capture.light.collectives import LightCollectives
from zeroscope.capture.light.steps import LightSteps
from zeroscope.capture.model.before_sharding import WeightsBeforeSharding
from zeroscope.capture.model.early_loads import watch_early_loads
from zeroscope.capture.model.loaded_values import LoadedWeights
from zeroscope.capture.model.loads import Loads
from zeroscope.capture.model.module_calls import Calls
from zeroscope.capture.model.old_norms import name_before_norms
from zeroscope.capture.model.replacements import Replacements
from zeroscope.capture.precision.buffers import RoundedBuffers
from zeroscope.capture.precision.casts import Casts
from zeroscope.capture.precision.counters import Counters
from zeroscope.capture.precision.dtype_errors import DtypeErrors
from zeroscope.capture.precision.movement import Movements
from zeroscope.capture.process.tested_variables import TestedVariables
from zeroscope.capture.training.running_buffers import RunningBuffers
from zeroscope.capture.training.saved_state import watch_saved_state
from zeroscope.capture.training.schedulers import watch_schedulers
from zeroscope.capture.training.unwrapped import compare_unwrapped
from zeroscope.capture.training.updates import Updates
from zeroscope.capture.unwritten.allocations import Allocations
from zeroscope.capture.unwritten.resumes import Resumes
from zeroscope.capture.unwritten.unmatched import UnmatchedLoads
from zeroscope.capture.uses.repair import Repair
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.capture.watchdog import Watchdog
from zeroscope.patching.patches import Function, UnsupportedVersion
from zeroscope.patching.torch_compat import jit_state, set_jit_state
from zeroscope.trace.catalog import NO_MODULE, ModuleId


class Adapters:
    def __init__(
        self,
        context: Context,
        watchdog: Watchdog,
        repairs: Path | None,
        checksums: bool,
        before_adapters: Callable[[Context], None],
    ) -> None:
        """`before_adapters` makes patches that those of the adapters lie over."""
        self._context = context
        context.boundary.in_dynamo = torch.compiler.is_dynamo_compiling
        context.boundary.jit_state, context.boundary.set_jit_state = jit_state, set_jit_state
        self.on_exception: list[Callable[[BaseException], None]] = []
        before_adapters(context)
        casts = Casts(context)
        Movements(context, casts)
        DtypeErrors(context, casts)
        self._calls = Calls(context)
        self._replacements = Replacements(context)
        self._collectives = (LightCollectives if context.recorder.is_bounded else Collectives)(context)
        self._updates = Updates(context)
        loads = Loads(context)
        WeightsBeforeSharding(context, self._collectives, loads)
        LoadedWeights(context, loads)
        UnmatchedLoads(context, loads)
        watch_early_loads(context, loads)
        compare_unwrapped(context, self._updates, self._collectives)
        self._tracer = UseTracer(context, Repair(context, repairs) if repairs else None)
        self.aliases = self._tracer.use_recorder.aliases
        watch_saved_state(context, self._updates, self._tracer.use_recorder)
        watchdog.on_tick.append(self._collectives.record_device_waits)
        Ddp(context, self._replacements, self._collectives)
        if context.has_values:
            Allocations(context)
            RoundedBuffers(context, casts)
            Counters(context, casts)
            RunningBuffers(context)
            TestedVariables(context, self._collectives)
        Resumes(context)
        watch_for_unsupported_systems(context)
        watch_for_requests(context)
        watch_synced_logs(context)
        watch_schedulers(context)
        watch_data(context)
        if checksums:
            take_checksums(context)
        for module, join in (
            ("torch.distributed._functional_collectives", self._join_functional),
            ("torch.distributed.tensor", self._join_dtensor),
            ("torch.distributed.fsdp", self._join_fsdp1),
            ("torch.distributed.fsdp", self._join_fsdp2),
            ("deepspeed", self._join_deepspeed),
        ):
            context.patches.when_imported(module, partial(self._join, join))
        context.patches.when_imported("torch._dynamo.eval_frame", self._join_compiler)

    def allow_light_steps(self) -> None:
        LightSteps(self._context)

    def _join(self, join: Callable[[ModuleType], None], library: ModuleType) -> None:
        try:
            join(library)
        except UnsupportedVersion as refusal:
            # It is raised by the program's own import, which may stand in a `try`.
            self._context.not_seen(f"{library.__name__}, as {refusal}".removesuffix("."), missed_patch=True)
            raise

    def _join_functional(self, _: ModuleType) -> None:
        from zeroscope.capture.collectives.functional import Functional

        Functional(self._context, self._collectives)

    def _join_dtensor(self, _: ModuleType) -> None:
        from zeroscope.capture.adapters.dtensor import DTensors

        self.on_exception.append(DTensors(self._context, self._tracer.use_recorder, self._collectives).explain)

    def _join_fsdp1(self, _: ModuleType) -> None:
        from zeroscope.capture.adapters.fsdp1.wrapping import Fsdp1

        Fsdp1(self._context, self._replacements, self._tracer, self._collectives)

    def _join_fsdp2(self, library: ModuleType) -> None:
        if self._context.patches.has(library, "fully_shard", "FSDP2"):
            from zeroscope.capture.adapters.fsdp2 import Fsdp2

            Fsdp2(self._context, self._replacements, self._tracer, self._collectives)

    def _join_deepspeed(self, _: ModuleType) -> None:
        from zeroscope.capture.adapters.deepspeed.engine import Engines

        name_before_norms(self._context)
        Engines(self._context, self._calls, self._replacements, self._tracer, self._collectives, self._updates)

    def _join_compiler(self, library: ModuleType) -> None:
        def make(original: Function) -> Function:
            def compile_(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling():
                    self._context.compiles = True
                    keep_out_of_compiler()
                return original(*args, **kwargs)

            return compile_

        self._context.wrap_if_there(library, "_optimize", make, "that the program compiles")

    def trace_back(self, exceptions: list[BaseException]) -> tuple[ModuleId, bool]:
        """The innermost module that a chain of exceptions left, and whether a collective raised one."""
        modules = [module for exception in exceptions if (module := self._calls.module_of(exception)) != NO_MODULE]
        return (modules[0] if modules else NO_MODULE), self._collectives.failed in map(id, exceptions)
