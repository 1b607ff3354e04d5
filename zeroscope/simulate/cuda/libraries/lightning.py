"""Lightning's Trainer and Fabric on CPU ranks."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.state import Emulation, local_ranks

_STRATEGY = "CPU shim: Lightning's DeepSpeedStrategy ran with one CPU device for each rank, and no check for CUDA."
CONNECTORS = {
    **dict.fromkeys(("lightning.pytorch", "pytorch_lightning"), "trainer.connectors.accelerator_connector"),
    **dict.fromkeys(("lightning.fabric", "lightning_fabric"), "connector"),
}


def connector_in(module: ModuleType) -> Any:
    """The class that takes `accelerator` and `devices`, in one of `CONNECTORS`."""
    return getattr(module, "_AcceleratorConnector", None) or module._Connector


def _devices(emulation: Emulation, *_: Any) -> list[Any]:
    import torch

    devices = [torch.device("cpu", index) for index in range(local_ranks())]
    emulation.library_gpus.update({id(device): device for device in devices})
    emulation.library_chose_gpu = True
    return devices


def _patch_connector(emulation: Emulation, module: ModuleType) -> None:
    """A request for GPUs gets CUDA's accelerator, with one CPU device for each rank."""
    cuda, patches = module.CUDAAccelerator, emulation.patches

    def choose(arguments: dict[str, Any]) -> None:
        accelerator, strategy = arguments.get("accelerator", "auto"), arguments.get("strategy")
        is_fsdp = "fsdp" in (strategy if isinstance(strategy, str) else type(strategy).__name__).lower()
        implied = accelerator == "auto" and (emulation.active or is_fsdp)
        if not (implied or accelerator in ("gpu", "cuda") or isinstance(accelerator, cuda)):
            return
        emulation.use("Lightning's GPUs")
        nodes = int(os.environ.get("WORLD_SIZE", 1)) // local_ranks()
        arguments.update(accelerator="cuda", devices=local_ranks(), num_nodes=nodes)
        patches.replace(cuda, "setup_device", lambda *_: None)
        patches.replace(cuda, "is_available", staticmethod(lambda: True))
        patches.replace(cuda, "parse_devices", staticmethod(lambda _: list(range(local_ranks()))))
        patches.replace(cuda, "get_parallel_devices", staticmethod(partial(_devices, emulation)))

    emulation.edit_arguments(connector_in(module), "__init__", choose)


def _patch_deepspeed_strategy(emulation: Emulation, module: ModuleType) -> None:
    """The strategy refuses every accelerator but CUDA, and wants devices that are numbered from 0."""
    strategy = module.DeepSpeedStrategy

    def with_a_device_for_each_rank(original: Function) -> Function:
        def configure_launcher(self: Any) -> None:
            self.parallel_devices = _devices(emulation)  # `devices="auto"` means every GPU, but only one CPU
            original(self)

        return configure_launcher

    def setup_environment(self: Any) -> None:
        emulation.tell("Lightning's GPUs", _STRATEGY)
        super(strategy, self).setup_environment()

    emulation.patches.wrap(strategy, "_configure_launcher", with_a_device_for_each_rank, optional=True)
    emulation.patches.replace(strategy, "setup_environment", setup_environment)


def install(emulation: Emulation) -> None:
    when_imported = emulation.patches.when_imported
    for package, connector in CONNECTORS.items():
        when_imported(f"{package}.{connector}", partial(_patch_connector, emulation))
        when_imported(f"{package}.strategies.deepspeed", partial(_patch_deepspeed_strategy, emulation))
