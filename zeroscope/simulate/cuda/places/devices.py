"""Which place a device means. Libraries see the CPU, so to them `cpu` is both the host and the GPU.

Devices that are equal are therefore told apart by identity.
"""

from __future__ import annotations

import linecache
import re
import sys
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from zeroscope.origins import is_users
from zeroscope.simulate.cuda.names import DeviceName
from zeroscope.simulate.cuda.places.marks import MAYBE_GPU, MAYBE_HOST, Place
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.syntax.running import span_at

Device = torch.device
CPU = Device("cpu")
"""Where every tensor really is."""
HOST = Device("cpu")
"""The program's own `torch.device("cpu")`, and the device of a tensor that is certainly on the host."""
_CPU_LITERAL = sys.intern("cpu")
"""Any other such string was computed, as `device.type` is, perhaps from a library's device."""
_TO_HOST = re.compile(r"""\.to\(\s*(device=)?(torch\.device\(["']cpu|[\w.]*(cpu|offload)_device)""")


def is_gpu(device: Any) -> bool:
    """An index means a GPU. DeepSpeed's accelerator for the CPU gives its index as a string."""
    if isinstance(device, Device):
        return bool(device.type == "cuda")
    if isinstance(device, str):
        return device.startswith("cuda") or device.isdecimal()
    return hasattr(device, "__index__") and not isinstance(device, bool | torch.Tensor)


def is_cpu_literal(device: Any) -> bool:
    return device is _CPU_LITERAL


@cache
def _offloads(code: CodeType, offset: int) -> bool:
    """Only the text of a library's call suggests that it means the host."""
    first, last, _, _ = span_at(code, offset)
    lines = linecache.getlines(code.co_filename)[first - 1 : last] if first else []
    return not is_users(code.co_filename) and _TO_HOST.search("".join(lines)) is not None


class Devices:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self._meanings: dict[int, Place] = {id(HOST): Place(True, True)}
        self._shown: dict[tuple[Any, ...], Any] = {(True, True, None, None): HOST}

    def shown(self, place: Place, truthfully: bool) -> Any:
        """The `device` of a tensor in this place. Passing it to a call means the same place."""
        number = None
        if truthfully and not place.on_host:
            number = self._emulation.current_gpu() if place.gpu is None else place.gpu
        if (key := (*place[:3], number)) not in self._shown:
            self._shown[key] = device = Device("cpu") if number is None else Device("cuda", number)
            self._meanings[id(device)] = Place(*place[:3])
        return self._shown[key]

    def meaning(self, device: Any, caller: FrameType) -> Place | None:
        """None for what is no device, and for others such as `meta`."""
        if (known := self._meanings.get(id(device))) is not None:
            return known
        emulation = self._emulation
        if isinstance(device, DeviceName) or id(device) in emulation.library_gpus:
            return Place(False, emulation.is_gpu_program)
        if is_gpu(device):
            if isinstance(device, str) and device.isdecimal():
                return Place(False, emulation.is_gpu_program)
            index = Device(device).index if isinstance(device, str | Device) else int(device)
            return Place(False, True, emulation.chosen_gpu() if index is None else index)
        if isinstance(device, str) and device.startswith("cpu"):
            if device != "cpu":
                return MAYBE_GPU
            return Place(True, is_cpu_literal(device) and is_users(caller.f_code.co_filename))
        if isinstance(device, Device) and device.type == "cpu":
            return MAYBE_HOST if _offloads(caller.f_code, caller.f_lasti) else MAYBE_GPU
        return None
