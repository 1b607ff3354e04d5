"""Lets a program whose settings name its number of ranks run on one."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch.distributed as dist

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda.libraries.lightning import CONNECTORS, connector_in


def _mesh_of_one(original: Function) -> Function:
    def init_device_mesh(device_type: str, mesh_shape: tuple[int, ...], **more: Any) -> Any:
        return original(device_type, (1,) * len(mesh_shape), **more)

    return init_device_mesh


def _without_global_batch(original: Function) -> Function:
    """Any two of DeepSpeed's three batch sizes give the third. All three fit only one number of ranks."""

    def configure(config: Any) -> None:
        if config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps:
            config.train_batch_size = None
        original(config)

    return configure


def _with_process_group(original: Function) -> Function:
    """For one process, accelerate makes no group, and the program's own collectives would fail."""

    def initialize(state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if state.device.type == "cuda" else "gloo")

    return initialize


def _on_one_device(original: Function) -> Function:
    def connect(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"devices": 1, "num_nodes": 1})

    return connect


def fit_settings_to_one_rank(patches: Patches) -> None:
    def patch_mesh(module: ModuleType) -> None:
        patches.wrap_everywhere(module.__name__, "init_device_mesh", _mesh_of_one)

    def patch_deepspeed(module: ModuleType) -> None:
        patches.wrap(module.DeepSpeedConfig, "_configure_train_batch_size", _without_global_batch, optional=True)

    def patch_accelerate(module: ModuleType) -> None:
        patches.wrap(module.AcceleratorState, "__init__", _with_process_group)

    def patch_lightning(module: ModuleType) -> None:
        patches.wrap(connector_in(module), "__init__", _on_one_device)

    for package, connector in CONNECTORS.items():
        patches.when_imported(f"{package}.{connector}", patch_lightning)
    patches.when_imported("torch.distributed.device_mesh", patch_mesh)
    patches.when_imported("deepspeed.runtime.config", patch_deepspeed)
    patches.when_imported("accelerate.state", patch_accelerate)
