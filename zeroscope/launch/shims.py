"""Lets libraries that expect GPUs and a compiler run on CPU ranks. Each shim remarks when it takes effect."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from zeroscope.capture.patches import Patches

Remark = Callable[[str], None]


def _skip_shared_memory(patches: Patches, remark: Remark, module: ModuleType) -> None:
    """`init_distributed` would compile an op for half a minute. Only `inference_all_reduce` uses it."""
    if hasattr(module, "build_shm_op"):

        def build_nothing() -> None:
            remark("CPU shim: DeepSpeed's shared-memory all-reduce was not compiled; gloo carried every collective.")

        patches.set(module, "build_shm_op", build_nothing)


def _adam_without_compiler(patches: Patches, remark: Remark, builder: str, module: ModuleType) -> None:
    def replace(original: Any) -> Any:
        class Builder(original):
            def load(self, *arguments: Any, **keywords: Any) -> Any:
                from deepspeed.git_version_info import installed_ops

                from zeroscope.launch.adam import AdamKernels

                if installed_ops.get(self.name):
                    return super().load(*arguments, **keywords)
                remark(
                    "CPU shim: DeepSpeed's Adam kernel was not compiled; torch operators made the same update, "
                    "equal up to rounding."
                )
                return AdamKernels(partial(super().load, *arguments, **keywords))

        return Builder

    if isinstance(getattr(module, builder, None), type):
        patches.set(module, builder, replace(getattr(module, builder)))


def _accelerate_over_gloo(patches: Patches, remark: Remark, module: ModuleType) -> None:
    """With no GPU, accelerate picks no backend, and every rank then takes itself for rank 0 of 1."""

    def replace(original: Any) -> Any:
        def _prepare_backend(self: Any, *arguments: Any, **keywords: Any) -> Any:
            backend, kind = original(self, *arguments, **keywords)
            if backend is None and kind == module.DistributedType.NO and "LOCAL_RANK" in os.environ:
                remark("CPU shim: accelerate found no GPU backend and was given gloo.")
                return "gloo", module.DistributedType.MULTI_CPU
            return backend, kind

        return _prepare_backend

    if hasattr(module.PartialState, "_prepare_backend"):
        patches.wrap(module.PartialState, "_prepare_backend", replace)


def _lightning_on_cpu(patches: Patches, remark: Remark, module: ModuleType) -> None:
    """The strategy refuses every accelerator but CUDA, and wants devices that are numbered from 0."""
    strategy = module.DeepSpeedStrategy

    def with_a_device_for_each_rank(original: Any) -> Any:
        def _configure_launcher(self: Any) -> None:
            import torch

            # `devices="auto"` means every GPU, but only one CPU.
            count = int(os.environ["LOCAL_WORLD_SIZE"])
            self.parallel_devices = [torch.device("cpu", index) for index in range(count)]
            original(self)

        return _configure_launcher

    def setup_environment(self: Any) -> None:
        remark("CPU shim: Lightning's DeepSpeedStrategy ran with one CPU device for each rank, and no check for CUDA.")
        super(strategy, self).setup_environment()

    patches.wrap(strategy, "_configure_launcher", with_a_device_for_each_rank, optional=True)
    patches.set(strategy, "setup_environment", setup_environment)


def meet_at_our_store(patches: Patches, remark: Remark) -> None:
    """On any device. With torchrun's variables no rank hosts a store, so a port that the program picks has none."""
    variables = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    ours = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])

    def redirect(original: Any) -> Any:
        def _create_c10d_store(hostname: str, port: int, *arguments: Any, **keywords: Any) -> Any:
            if (hostname, port) == ours or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                return original(hostname, port, *arguments, **keywords)
            if port != ours[1]:
                remark(f"The program asked to meet on port {port}; the ranks met at the launcher's store instead.")
            # Newer releases have rank 0 host a store, on all interfaces, unless the variables name this one.
            theirs = {name: os.environ.get(name, text) for name, text in variables.items()}
            os.environ.update(variables)
            try:
                return original(*ours, *arguments, **keywords)
            finally:
                os.environ.update(theirs)

        return _create_c10d_store

    patches.when_imported(
        "torch.distributed.rendezvous", lambda module: patches.wrap(module, "_create_c10d_store", redirect, True)
    )


def install(patches: Patches, remark: Remark) -> None:
    """For a rank that computes on the CPU. Libraries that are not imported yet are patched when they are."""
    once = cache(remark)
    patches.when_imported("deepspeed.comm.torch", partial(_skip_shared_memory, patches, once))
    for name, builder in (("cpu_adam", "CPUAdamBuilder"), ("fused_adam", "FusedAdamBuilder")):
        patches.when_imported(f"deepspeed.ops.adam.{name}", partial(_adam_without_compiler, patches, once, builder))
    patches.when_imported("accelerate.state", partial(_accelerate_over_gloo, patches, once))
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        patches.when_imported(f"{package}.strategies.deepspeed", partial(_lightning_on_cpu, patches, once))
