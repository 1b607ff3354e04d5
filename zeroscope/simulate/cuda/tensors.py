"""Making tensors on a GPU, and moving them to it and back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import is_ours, is_users, library_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    TensorBase,
    storage_references,
)
from zeroscope.simulate.cuda.generators import Generators
from zeroscope.simulate.cuda.state import Emulation

declare_role(__name__, CallerRole.DISPATCH)

_Device = torch.device
CPU = _Device("cpu")
HOST = _Device("cpu")
"""What the program's `torch.device("cpu")` gives. A tensor's own device is an equal object, and means the GPU."""
_MORE_FACTORIES = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal from_file"
_NEW_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full new_tensor"
_DRAWING = ("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like")
_PLACED, _PINNED, _GPU_DRAWS = "zeroscope_on_gpu", "zeroscope_pinned", "zeroscope_gpu_draws"
"""Attributes of a storage, which no copy or pickle takes along."""


def is_gpu(device: Any) -> bool:
    """An index means a GPU. DeepSpeed's accelerator for the CPU gives its index as a string."""
    if isinstance(device, _Device):
        return bool(device.type == "cuda")
    if isinstance(device, str):
        return device.startswith("cuda") or device.isdecimal()
    return hasattr(device, "__index__") and not isinstance(device, bool | torch.Tensor)


def _has_marks(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or torch.compiler.is_compiling():
        return False
    return tensor.layout is torch.strided and torch._C._has_storage(tensor)


def _marks(tensor: Any) -> dict[str, Any]:
    marks: dict[str, Any] = tensor.untyped_storage().__dict__ if _has_marks(tensor) else {}
    return marks


def _fills_on_host(tensor: Any) -> bool:
    """Nothing has put it on the GPU. A sharded weight is of another class, and is there."""
    return (
        _has_marks(tensor)
        and "ds_id" not in tensor.__dict__
        and _marks(tensor).keys().isdisjoint((_PLACED, _GPU_DRAWS))
    )


def _names_host(device: Any) -> bool:
    return device is HOST or (type(device) is str and device == "cpu")


def _made_on_host(args: tuple[Any, ...], device: Any) -> bool:
    """Of a factory's result. One that follows another tensor is on the GPU, unless that is a weight not yet moved."""
    if device is not None:
        return _names_host(device)
    if args and isinstance(args[0], torch.Tensor):
        return isinstance(args[0], torch.nn.Parameter) and _fills_on_host(args[0])
    defaults = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return not defaults or defaults[-1] is HOST


def _is_on_host(tensor: Any) -> bool:
    """It is certainly not on the GPU yet, or at least no weight or other tensor would miss its memory."""
    if type(tensor) is not torch.Tensor or not _has_marks(tensor) or tensor.grad_fn is not None:
        return False
    if _PLACED in _marks(tensor):
        return False
    if tensor._base is not None:
        return type(tensor._base) is torch.Tensor and not tensor._base.requires_grad
    return bool(storage_references(tensor.untyped_storage()._cdata) <= 2)  # its own, and the storage object's


def _expects_gpu(path: str) -> bool:
    """Torch and DeepSpeed know that they are on the CPU. To all other code, `.cpu()` leaves a GPU."""
    return is_users(path) or not (is_ours(path) or library_of(path) in ("torch", "deepspeed"))


def copy_to_host(emulation: Emulation) -> None:
    """`.cpu()` is a copy. That of a gathered ZeRO-3 weight is one even in a program that names no GPU."""
    to = TensorBase.to

    def make(original: Function) -> Function:
        def cpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and _expects_gpu(sys._getframe(1).f_code.co_filename):
                if not emulation.active and emulation.wanted and "ds_id" in tensor.__dict__:
                    emulation.tell("`.cpu()` as a copy", "`.cpu()` of a ZeRO-3 weight made a copy, as on a GPU.")
                    return to(tensor, CPU, copy=True, **kwargs)
                if emulation.active:
                    return to(tensor, CPU, copy=True, **kwargs)
            return original(tensor, *args, **kwargs)

        return cpu

    emulation.patches.wrap(torch.Tensor, "cpu", make)


class Tensors:
    def __init__(self, emulation: Emulation) -> None:
        """The patches that cost nothing: they are on functions that are seldom called, or that fail on the CPU."""
        self._emulation = emulation
        self.generators = Generators(emulation, _fills_on_host)
        self.on_made: Callable[[Any, tuple[Any, ...], Any], None] | None = None
        """Told each factory's result, its arguments and the device that it was asked for."""
        emulation.patches.wrap(torch.Tensor, "cuda", self._cuda)
        emulation.patches.wrap(torch._C._nn, "_parse_to", self._parsing)
        torch.serialization._package_registry.insert(0, entry := (0, lambda _: None, self._restore))
        emulation.patches.later(lambda: torch.serialization._package_registry.remove(entry))

    def arm(self) -> None:
        patches = self._emulation.patches
        # Torch's device context knows the factories by identity, and must have met the originals.
        factories = {*_device_constructors(), *(getattr(torch, name) for name in _MORE_FACTORIES.split())}
        self._replace_everywhere({id(factory): factory for factory in factories})
        for name in _NEW_METHODS.split():
            patches.wrap(torch.Tensor, name, self._factory)
        patches.wrap(torch.Tensor, "to", self._to)
        torch.nn.parameter.UninitializedTensorMixin._allowed_methods += (torch.Tensor.to, torch.Tensor.cuda)
        for storage in (torch.UntypedStorage, torch.TypedStorage):  # in a `map_location` that is a function
            patches.wrap(storage, "cuda", lambda _: lambda moved, *_, **__: self._restore(moved, "cuda"))
        patches.wrap(torch.Tensor, "type", self._typed)
        patches.wrap(torch, "set_default_tensor_type", self._typed)
        patches.wrap(torch.Tensor, "pin_memory", self._pin_memory)
        patches.wrap(torch.Tensor, "is_pinned", lambda _: lambda tensor, *_, **__: _PINNED in _marks(tensor))
        patches.wrap(torch.Tensor, "record_stream", lambda _: lambda *_: None)
        patches.wrap(DeviceContext, "__init__", self._defaulting)
        self.generators.arm()
        for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
            patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))

    def _replace_everywhere(self, factories: dict[int, Function]) -> None:
        """`zero.Init` keeps its own references to the factories, and puts those into `torch` when it ends."""
        patches = self._emulation.patches
        replacements = {number: patches.wrapper(factory, self._factory) for number, factory in factories.items()}
        for number, replacement in replacements.items():
            if builtin := _find_builtin(factories[number]):
                _register_builtin(replacement, builtin)
        for name, module in list(sys.modules.items()):
            outside_torch = not name.startswith("torch.") or name in ("torch.fft", "torch.nested")
            if outside_torch and isinstance(module, ModuleType):
                members = object.__getattribute__(module, "__dict__")
                if not replacements.keys().isdisjoint(map(id, members.values())):
                    for key in [key for key, value in members.items() if id(value) in replacements]:
                        patches.set(module, key, replacements[id(members[key])])

    def place(self, attempt: Callable[[], object] | None = None) -> None:
        """Something is about to be put on the GPU. `attempt` is the program's call, unchanged."""
        if not torch.compiler.is_compiling():
            self._emulation.use("devices", attempt)
            self.generators.start()

    def _defaulting(self, original: Function) -> Function:
        def init(context: Any, device: Any) -> None:
            if on_gpu := is_gpu(device):
                self.place()
            original(context, CPU if on_gpu else device)
            if _names_host(device):
                context.device = HOST

        return init

    def _factory(self, original: Function) -> Function:
        generators, draws = self.generators, original.__name__ in _DRAWING

        def factory(*args: Any, **kwargs: Any) -> Any:
            device, mark, on_host = kwargs.get("device"), "", False
            if device is not None and is_gpu(device):
                self.place(partial(original, *args, **kwargs))
                kwargs["device"], mark = CPU, _PLACED
            elif kwargs.get("pin_memory"):
                self._emulation.use("pinned memory", partial(original, *args, **kwargs))
                kwargs["pin_memory"], mark = False, _PINNED
            if mark != _PLACED and not torch.compiler.is_compiling() and generators.host is not None:
                if not _made_on_host(args, device):
                    mark = mark or _GPU_DRAWS
                else:
                    on_host = draws
            if on_host:
                with generators.on_host():
                    made = original(*args, **kwargs)
            else:
                made = original(*args, **kwargs)
            if mark:
                _marks(made)[mark] = True
            if self.on_made is not None:
                self.on_made(made, args, device)
            return made

        return factory

    def _to_gpu(self, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For the program, a tensor that leaves the host is copied. One that is on the GPU already is not."""
        self.place(partial(TensorBase.to, tensor, "cuda"))
        if not torch.compiler.is_compiling() and is_users(sys._getframe(2).f_code.co_filename):
            kwargs = {**kwargs, "copy": True} if len(args) < 3 and _is_on_host(tensor) else kwargs
        moved = TensorBase.to(tensor, CPU, *args, **kwargs)
        _marks(moved)[_PLACED] = True
        return moved

    def _cuda(self, _: Function) -> Function:
        def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
            return self._to_gpu(tensor, (), kwargs)

        return cuda

    def _to(self, original: Function) -> Function:
        emulation, dtype = self._emulation, torch.dtype

        def to(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            if device is None or type(device) is dtype:
                return original(tensor, *args, **kwargs)
            if type(device) is _Device and device is not HOST and device is not CPU and device == CPU:
                return original(tensor, *args, **kwargs)  # a tensor's own device, as libraries pass it
            if is_gpu(device):
                return self._to_gpu(tensor, args[1:], {key: value for key, value in kwargs.items() if key != "device"})
            to_host = emulation.active and _names_host(device)
            if to_host and len(args) < 4 and not torch.compiler.is_compiling():
                kwargs = {**kwargs, "copy": True} if is_users(sys._getframe(1).f_code.co_filename) else kwargs
            moved = original(tensor, *args, **kwargs)
            if device is CPU:
                _marks(moved)[_GPU_DRAWS] = True
            return moved

        return to

    def _parsing(self, original: Function) -> Function:
        """`Module.to` reads its arguments with this, and hands the device to each weight's `to`."""

        def parse(*args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            if not is_gpu(device):
                return original(*args, **kwargs)
            self.place(partial(TensorBase.to, torch.empty(0), device))
            parsed = original(CPU, *args[1:], **kwargs) if args else original(**{**kwargs, "device": CPU})
            return (CPU, *parsed[1:])

        return parse

    def _typed(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[-1], str) and ".cuda." in args[-1]:
                self.place()
                args = (*args[:-1], args[-1].replace(".cuda.", "."))
            return original(*args, **kwargs)

        return call

    def _pin_memory(self, original: Function) -> Function:
        def pin_memory(tensor: Any, device: Any = None) -> Any:
            self._emulation.use("pinned memory", partial(original, tensor))
            pinned = tensor if _PINNED in _marks(tensor) else tensor.clone()
            _marks(pinned)[_PINNED] = True
            return pinned

        return pin_memory

    def _restore(self, storage: Any, location: str) -> Any:
        """`torch.load` of a file that was saved from a GPU, or with one as its `map_location`."""
        if not location.startswith("cuda"):
            return None
        self.place()
        return storage
