"""CUDA's switch for autocast and its gradient scaler, on their counterparts for the CPU."""

from __future__ import annotations

import sys
from typing import Any

import torch

from zeroscope.origins import is_ours, is_users, library_of
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.places.devices import is_gpu
from zeroscope.simulate.cuda.state import Emulation

_CARRIERS = ("torch", "typing_extensions", "warnings", "_py_warnings")


def _applies(emulation: Emulation) -> bool:
    """Without a GPU torch switches these off, which a program on its path for the CPU may count on."""
    if emulation.active or emulation.declined:
        return emulation.active
    frame: Any = sys._getframe(1)
    while is_ours(path := frame.f_code.co_filename) or library_of(path) in _CARRIERS:
        if (frame := frame.f_back) is None:
            return False
    return is_users(path)


def arm(emulation: Emulation) -> None:
    def creating(original: Function) -> Function:
        def init(
            block: Any, device_type: Any, dtype: Any = None, enabled: bool = True, *args: Any, **more: Any
        ) -> None:
            if is_gpu(device_type) and _applies(emulation):
                device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
                if enabled:
                    emulation.use("autocast")
            original(block, device_type, dtype, enabled, *args, **more)

        return init

    def mirroring(original: Function) -> Function:
        """`torch.is_autocast_enabled()` and `custom_fwd` read CUDA's switch."""

        def cross(block: Any, *args: Any) -> Any:
            result = original(block, *args)
            if emulation.active and block.device == "cpu":
                enabled = torch.is_autocast_enabled("cpu")
                torch.set_autocast_enabled("cuda", enabled)
                torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu") if enabled else torch.float16)
            return result

        return cross

    def scale_on_cpu(arguments: dict[str, Any]) -> None:
        if is_gpu(arguments.get("device", "cuda")) and arguments.get("enabled", True) and _applies(emulation):
            emulation.use("GradScaler")
            arguments["device"] = "cpu"

    patches = emulation.patches
    patches.wrap(torch.autocast, "__init__", creating)
    patches.wrap(torch.autocast, "__enter__", mirroring)
    patches.wrap(torch.autocast, "__exit__", mirroring)
    emulation.edit_arguments(torch.amp.GradScaler, "__init__", scale_on_cpu)
    emulation.edit_arguments(torch.optim.Optimizer, "add_param_group", _not_capturable)


def _not_capturable(arguments: dict[str, Any]) -> None:
    """It only moves the count of steps to the GPU, and is refused on the CPU."""
    for settings in (arguments["self"].defaults, arguments["param_group"]):
        if isinstance(settings, dict) and settings.get("capturable"):
            settings["capturable"] = False
