"""Keeps the device and the host apart, though both are the CPU here. A move between them makes a copy.

A tensor is on the device once the program puts it there or a step computes with it. So a program that never names a
GPU is counted like one that does.
"""

from __future__ import annotations

import linecache
import re
import sys
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import TensorBase
from zeroscope.simulate.cuda.tensors import HOST, Tensors, is_gpu
from zeroscope.simulate.dry.storages import CPU, Storage, Storages
from zeroscope.syntax.running import span_at

declare_role(__name__, CallerRole.DISPATCH)

_OFFLOADERS = ("deepspeed.", "torch.distributed.fsdp.")
_TO_HOST = re.compile(r"""\.to\(\s*(device=)?(torch\.device\(["']cpu|[\w.]*(cpu|offload)_device)""")


class DeviceName(str):
    """`cpu`, where it stands for `cuda`."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, ("cpu",)


def _means_host(device: Any) -> bool | None:
    """A tensor's own `device`, like a library's, is an object equal to `HOST` that means the device."""
    if isinstance(device, str) and device == "cpu":
        return not isinstance(device, DeviceName)
    if is_gpu(device) or (isinstance(device, str) and device.startswith("cpu")):
        return False
    return device is HOST if isinstance(device, type(CPU)) and device.type == "cpu" else None


@cache
def _names_host(code: CodeType, offset: int) -> bool:
    """A library's own `torch.device("cpu")` equals its device here. Only the call's text tells that it offloads."""
    first, last, _, _ = span_at(code, offset)
    lines = linecache.getlines(code.co_filename)[first - 1 : last] if first else []
    return not is_users(code.co_filename) and _TO_HOST.search("".join(lines)) is not None


def _is_offloader(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(_OFFLOADERS))


def _settle(storage: Storage, on_host: bool, frame: Any) -> None:
    """For memory that has just been allocated."""
    storage.on_host, storage.is_offloaded = on_host, on_host and _is_offloader(frame)
    if storage.block is not None:
        storage.block.on_host = on_host


class Places:
    def __init__(self, storages: Storages, patches: Patches, tensors: Tensors) -> None:
        self._storages = storages
        tensors.on_made = self._made
        patches.wrap(torch.Tensor, "to", self._to)
        patches.wrap(torch.Tensor, "cpu", lambda _: lambda tensor, **more: self._move(tensor, True, (), more))
        patches.wrap(torch.Tensor, "cuda", lambda _: lambda tensor, *_, **__: self._move(tensor, False, (), {}))
        patches.wrap(torch._C._nn, "_parse_to", self._parsing)
        patches.set(torch.Tensor, "device", property(self._device(vars(torch.Tensor).get("device", TensorBase.device))))

    def _device(self, original: Any) -> Function:
        def device(tensor: Any) -> Any:
            true = original.__get__(tensor)
            storage = self._storages.of(tensor) if true == CPU else None
            return HOST if storage is not None and storage.on_host else true

        return device

    def _made(self, made: Any, args: tuple[Any, ...], device: Any) -> None:
        frame, on_host = sys._getframe(2), _means_host(device)
        follows = bool(args) and isinstance(args[0], torch.Tensor)
        if (storage := self._storages.of(made)) is None or (follows and storage is self._storages.of(args[0])):
            return
        if follows and (device is None or (isinstance(device, type(CPU)) and device == CPU and not on_host)):
            return
        if device is None:
            defaults = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
            on_host = not defaults or defaults[-1] is HOST
        if on_host is not None:
            was_offloaded = storage.is_offloaded
            _settle(storage, on_host, frame)
            storage.is_offloaded = on_host and device is not None and (storage.is_offloaded or was_offloaded)

    def _move(self, tensor: Any, to_host: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame, source = sys._getframe(2), self._storages.of(tensor)
        if source is not None and source.on_host != to_host:
            args, kwargs = args[:2], {**kwargs, "copy": True}
        moved = TensorBase.to(tensor, CPU, *args, **kwargs)
        if (storage := self._storages.of(moved)) is not None and (storage is not source or to_host):
            was_offloaded = storage.is_offloaded
            _settle(storage, to_host, frame)
            storage.is_offloaded |= to_host and was_offloaded
        return moved

    def _to(self, original: Function) -> Function:
        def to(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            if isinstance(device, torch.Tensor) and (other := self._storages.of(device)) is not None:
                return self._move(tensor, other.on_host, (TensorBase.dtype.__get__(device), *args[1:]), kwargs)
            if (to_host := _means_host(device)) is None:
                return original(tensor, *args, **kwargs)
            frame = sys._getframe(1)
            to_host = to_host or (isinstance(device, type(CPU)) and _names_host(frame.f_code, frame.f_lasti))
            return self._move(
                tensor, to_host, args[1:], {key: value for key, value in kwargs.items() if key != "device"}
            )

        return to

    def _parsing(self, original: Function) -> Function:
        def parse(*args: Any, **kwargs: Any) -> Any:
            parsed = original(*args, **kwargs)
            return (HOST, *parsed[1:]) if _means_host(args[0] if args else kwargs.get("device")) else parsed

        return parse
