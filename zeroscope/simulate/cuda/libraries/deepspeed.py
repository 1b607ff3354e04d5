"""DeepSpeed on CPU ranks: fp16, and no compiler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.names import BackendName, DeviceName
from zeroscope.simulate.cuda.state import Emulation

_KERNEL = (
    "CPU shim: DeepSpeed's {} kernel was not compiled; torch operators made the same update, equal up to rounding."
)
_BUILDERS = (
    ("adam.cpu_adam", "CPUAdamBuilder", "Adam"),
    ("adam.fused_adam", "FusedAdamBuilder", "Adam"),
    ("lion.fused_lion", "FusedLionBuilder", "Lion"),
    ("lamb.fused_lamb", "FusedLambBuilder", "LAMB"),
)


def _skip_shared_memory(emulation: Emulation, module: ModuleType) -> None:
    """`init_distributed` would compile an op for half a minute. Only `inference_all_reduce` uses it."""

    def build_nothing() -> None:
        """The report does not mention this: gloo gives the same sums."""

    emulation.patches.wrap(module, "build_shm_op", lambda _: build_nothing, optional=True)


def _count_nodes_once(emulation: Emulation, module: ModuleType) -> None:
    """On the CPU, DeepSpeed would start the program `numactl` at each reduction of gradients."""
    emulation.patches.wrap(module, "get_numa_cores", cache, optional=True)


def _is_prebuilt(name: str) -> bool:
    """An op that was built for CUDA is of no use here, and DeepSpeed would compile one in its place."""
    from deepspeed import git_version_info as built

    return bool(built.installed_ops.get(name)) and getattr(built, "accelerator_name", "cpu") == "cpu"


def _without_compiler(emulation: Emulation, builder: str, optimizer: str, module: ModuleType) -> None:
    original: Any = getattr(module, builder, None)

    def load(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from zeroscope.simulate.cuda.optimizer_kernels import Kernels

        build: Callable[[], Any] = partial(original.load, self, *arguments, **keywords)
        if _is_prebuilt(self.name):
            return build()
        emulation.tell(f"DeepSpeed's {optimizer} kernel", _KERNEL.format(optimizer))
        return Kernels(build)

    if emulation.patches.has(module, builder) and isinstance(original, type):
        emulation.patches.set(module, builder, type(builder, (original,), {"load": load}))


def _patch_accelerator(emulation: Emulation, module: ModuleType) -> None:
    def supporting(original: Function) -> Function:
        return lambda accelerator: emulation.active or original(accelerator)

    def for_program(name: str, original: Any) -> property:
        """They are None on the CPU, which DeepSpeed itself tests for."""

        def get(accelerator: Any) -> Any:
            if not is_users(sys._getframe(1).f_code.co_filename):
                return original.__get__(accelerator)
            emulation.arm()
            return getattr(sys.modules["torch"].cuda, name)

        return property(get)

    accelerator = module.CPU_Accelerator
    emulation.patches.wrap(accelerator, "is_fp16_supported", supporting)
    emulation.patches.replace(accelerator, "set_device", lambda *_: setattr(emulation, "library_chose_gpu", True))
    for name in ("current_device_name", "device_name"):
        emulation.patches.replace(accelerator, name, lambda *_, **__: DeviceName("cpu"))
    emulation.patches.wrap(accelerator, "communication_backend_name", lambda name: lambda own: BackendName(name(own)))
    for name in ("Event", "Stream"):
        emulation.patches.set(accelerator, name, for_program(name, vars(accelerator)[name]))


def _patch_engine(emulation: Emulation, module: ModuleType) -> None:
    def checking(original: Function) -> Function:
        def check(engine: Any) -> Any:
            if engine.fp16_enabled() and (emulation.active or not module.get_accelerator().is_fp16_supported()):
                emulation.use("fp16")
            return original(engine)

        return check

    def noting_device(original: Function) -> Function:
        def set_distributed_vars(engine: Any, *arguments: Any) -> None:
            original(engine, *arguments)
            emulation.library_gpus[id(engine.device)] = engine.device

        return set_distributed_vars

    emulation.patches.wrap(module.DeepSpeedEngine, "_set_distributed_vars", noting_device, optional=True)
    emulation.patches.wrap(module.DeepSpeedEngine, "_do_sanity_check", checking, optional=True)


def install(emulation: Emulation) -> None:
    when_imported = emulation.patches.when_imported
    when_imported("deepspeed.comm.torch", partial(_skip_shared_memory, emulation))
    when_imported("deepspeed.utils.numa", partial(_count_nodes_once, emulation))
    when_imported("deepspeed.accelerator.cpu_accelerator", partial(_patch_accelerator, emulation))
    when_imported("deepspeed.runtime.engine", partial(_patch_engine, emulation))
    for name, builder, optimizer in _BUILDERS:
        when_imported(f"deepspeed.ops.{name}", partial(_without_compiler, emulation, builder, optimizer))
