"""accelerate on CPU ranks: a process group, FSDP that shards, and fp16."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda.names import BackendName
from zeroscope.simulate.cuda.state import Emulation, local_rank

_GLOO = "CPU shim: accelerate found no GPU backend and was given gloo."


def _patch_state(emulation: Emulation, module: ModuleType) -> None:
    kinds = module.DistributedType

    def over_gloo(original: Function) -> Function:
        """With no GPU, accelerate picks no backend, and every rank then takes itself for rank 0 of 1."""

        def prepare_backend(state: Any, *arguments: Any, **keywords: Any) -> Any:
            backend, kind = original(state, *arguments, **keywords)
            if kind != kinds.NO or "LOCAL_RANK" not in os.environ:
                return backend, kind
            if backend is None:
                emulation.tell("accelerate's backend (by gloo)", _GLOO)
            return backend or BackendName("gloo"), kinds.MULTI_CPU

        return prepare_backend

    def sharding(arguments: dict[str, Any]) -> None:
        """It takes FSDP and tensor parallelism only on what it holds for GPUs, and else uses DDP without a word."""
        asked = arguments.get("fsdp_plugin") or arguments.get("parallelism_config")
        if asked and not arguments.get("cpu") and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
            state = module.PartialState(**arguments.get("kwargs", {}))
            if state.distributed_type == kinds.MULTI_CPU and not state._cpu:
                emulation.use("accelerate's GPUs")
                state.distributed_type = kinds.MULTI_GPU

    def noting_device(original: Function) -> Function:
        def init(state: Any, *arguments: Any, **keywords: Any) -> None:
            original(state, *arguments, **keywords)
            if not state._cpu and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
                if emulation.active and state.device.index not in (None, local_rank()):
                    state.device = type(state.device)("cpu", local_rank())  # A program may use the index as a GPU's.
                emulation.library_gpus[id(state.device)] = state.device
                emulation.library_chose_gpu = True

        return init

    emulation.patches.wrap(module.PartialState, "__init__", noting_device)
    emulation.patches.wrap(module.PartialState, "_prepare_backend", over_gloo, optional=True)
    emulation.edit_arguments(module.AcceleratorState, "__init__", sharding)


def _patch_accelerator(emulation: Emulation, module: ModuleType) -> None:
    def with_fp16(original: Function) -> Function:
        """On the CPU it would train in fp32."""

        def init(accelerator: Any, *arguments: Any, **keywords: Any) -> None:
            original(accelerator, *arguments, **keywords)
            kind, state = accelerator.distributed_type, accelerator.state
            if state.mixed_precision != "fp16" or kind == "DEEPSPEED" or state._cpu or not emulation.wanted:
                return
            emulation.use("fp16")
            settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
            is_fsdp2 = getattr(accelerator, "is_fsdp2", False)
            accelerator.native_amp = True
            accelerator.scaler = module.get_grad_scaler(None if is_fsdp2 else kind, **settings)

        return init

    emulation.patches.wrap(module.Accelerator, "__init__", with_fp16)


def _patch_fsdp_plugin(emulation: Emulation, module: ModuleType) -> None:
    answers: dict[str, Function] = {
        "get_torch_accelerator_backend": lambda **_: ("cuda", None),
        "is_cuda_available": lambda: True,
    }
    checks = [name for _, name in emulation.patches.find([module], list(answers))]

    def as_on_gpus(original: Function) -> Function:
        """It refuses `sync_module_states` on the CPU."""

        def post_init(plugin: Any) -> None:
            emulation.use("accelerate's GPUs")
            for_now = Patches()
            for name in checks:
                for_now.set(module, name, answers[name])
            try:
                original(plugin)
            finally:
                for_now.undo()

        return post_init

    emulation.patches.wrap(module.FullyShardedDataParallelPlugin, "__post_init__", as_on_gpus)


def install(emulation: Emulation) -> None:
    emulation.patches.when_imported("accelerate.state", partial(_patch_state, emulation))
    emulation.patches.when_imported("accelerate.utils.dataclasses", partial(_patch_fsdp_plugin, emulation))
    emulation.patches.when_imported("accelerate.accelerator", partial(_patch_accelerator, emulation))
