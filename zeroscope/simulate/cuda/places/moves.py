"""Moves between the host and a GPU. One that copies there copies here, so each storage has one place."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from zeroscope.origins import FRAMEWORKS, is_ours, is_users, library_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import TensorBase, storage_references, without_torch_function
from zeroscope.simulate.cuda.places.devices import CPU, is_gpu
from zeroscope.simulate.cuda.places.marks import (
    MAYBE_GPU,
    Place,
    certain_place,
    doubt,
    doubt_gpu,
    marks_of,
    place_in,
    put,
)
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.trace.events import GpuRule

_NO_NUMPY = "can't convert {} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
_PASS_THE_CALL_ON = ("__array__", "read", "numpy")
"""Torch's conversion for NumPy, and our own wrappers of `Tensor.numpy`."""
_REUSES_BUFFER = "fsdp/_optim_utils.py"
"""It gathers each of an optimizer's states into the same buffer, and counts on `.cpu()` to copy it out."""
_to = TensorBase.to


def _expects_gpu(path: str) -> bool:
    """Torch and DeepSpeed know that they are on the CPU. To all other code, `.cpu()` leaves a GPU."""
    return is_users(path) or not (is_ours(path) or library_of(path) in ("torch", "deepspeed"))


def _has_storage_alone(tensor: Any) -> bool:
    with without_torch_function():
        return bool(storage_references(tensor.untyped_storage()._cdata) <= 2)  # its own, and the storage object's


def _may_be_copied(tensor: Any) -> bool:
    """Of a tensor whose place is not known: no weight or other tensor would miss its memory."""
    if type(tensor) is not torch.Tensor or tensor.grad_fn is not None:
        return False
    if tensor._base is not None:
        return type(tensor._base) is torch.Tensor and not tensor._base.requires_grad
    return tensor.layout is torch.strided and torch._C._has_storage(tensor) and _has_storage_alone(tensor)


class Moves:
    def __init__(self, emulation: Emulation, places: Places, use_gpu: Callable[..., None]) -> None:
        """The patches that cost nothing: they are on functions that are seldom called, or that fail on the CPU."""
        self._emulation, self._places, self._use_gpu = emulation, places, use_gpu
        emulation.patches.wrap(torch.Tensor, "cuda", self._cuda)
        emulation.patches.wrap(torch._C._nn, "_parse_to", self._parsing)

    def arm(self) -> None:
        wrap = self._emulation.patches.wrap
        wrap(torch.Tensor, "to", self._to)
        wrap(torch.Tensor, "type_as", self._type_as)
        wrap(torch.Tensor, "numpy", self._to_numpy)
        torch.nn.parameter.UninitializedTensorMixin._allowed_methods += (torch.Tensor.to, torch.Tensor.cuda)

    def copy_to_host(self) -> None:
        """`.cpu()` is a copy. That of a gathered ZeRO-3 weight is one even in a program that names no GPU."""
        emulation = self._emulation

        def make(original: Function) -> Function:
            def cpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    self._note_compiled()
                    return original(tensor, *args, **kwargs)
                caller = sys._getframe(1)
                expects_gpu = _expects_gpu(caller.f_code.co_filename)
                if emulation.active:
                    return self.move(tensor, Place(True, expects_gpu), (), kwargs, caller)
                if expects_gpu and emulation.wanted and "ds_id" in tensor.__dict__:
                    emulation.tell("`.cpu()` as a copy", "`.cpu()` of a ZeRO-3 weight made a copy, as on a GPU.")
                    return _to(tensor, CPU, copy=True, **kwargs)
                return original(tensor, *args, **kwargs)

            return cpu

        emulation.patches.wrap(torch.Tensor, "cpu", make)

    def _note_compiled(self) -> None:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo runs a tensor's method on fake tensors.
            self._places.give_up()

    def must_copy(self, tensor: Any, source: Place | None, target: Place, caller: FrameType) -> bool:
        places = self._places
        if not self._emulation.active:
            return False
        if source is not None and source.certain and target.certain:
            return source.differs_from(target)
        if places.counter is not None:
            return places.counter.is_on_host(tensor) is (not target.on_host)
        if not target.certain:
            return target.on_host and caller.f_code.co_filename.endswith(_REUSES_BUFFER)
        if target.on_host:
            return _expects_gpu(caller.f_code.co_filename)
        is_watched = places.is_awake or is_users(caller.f_code.co_filename)
        return is_watched and (source is None or source.on_host) and _may_be_copied(tensor)

    def move(self, tensor: Any, target: Place, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        """`args` and `kwargs` are those of `Tensor.to`, but for the device."""
        places, marks = self._places, marks_of(tensor)
        if target.gpu is None and not target.on_host:
            doubt_gpu(marks)
        source = place_in(marks)
        if is_users(caller.f_code.co_filename):
            places.reach(caller)
        elif places.is_idle and not target.on_host and (source is None or not source.on_host):
            return _to(tensor, CPU, *args, **kwargs)
        if self.must_copy(tensor, source, target, caller):
            args, kwargs = args[:2], {**kwargs, "copy": True}
        moved = _to(tensor, CPU, *args, **kwargs)
        is_same = moved is tensor or marks_of(moved) is marks
        is_new_weight = source is None and type(tensor) is torch.nn.Parameter and marks_of(tensor) is marks
        if not is_same or (is_new_weight and _has_storage_alone(tensor)):
            put(marks_of(moved), places.from_call(target, caller))
        elif source is None or not (source.certain and target.certain) or source.differs_from(target):
            put(marks, Place(target.on_host))  # One storage now stands for two, which may be in different places.
        if places.counter is not None and (not is_same or target.on_host):
            places.counter.settle(moved, target.on_host, caller, True)
        return moved

    def inputs_to_gpu(self, inputs: Any) -> Any:
        """As the wrappers of models do, but only where they see a GPU."""

        def move(tensor: Any) -> Any:
            place = certain_place(tensor)
            return self.move(tensor, Place(False, True), (), {}, sys._getframe()) if place and place.on_host else tensor

        if torch.compiler.is_compiling() or not self._emulation.is_gpu_program:
            return inputs
        for member in (*inputs[0], *inputs[1].values()):  # The wrappers look into classes that pytree does not.
            if isinstance(member, UserDict) or is_dataclass(member):
                for value in (
                    member.data if isinstance(member, UserDict) else getattr(member, "__dict__", {})
                ).values():
                    doubt(value)
        for leaf in (leaves := tree_leaves(inputs)):
            doubt_gpu(marks_of(leaf))
        if not any(place and place.on_host for place in map(certain_place, leaves)):
            return inputs
        return tree_map_only(torch.Tensor, move, inputs)

    def _cuda(self, _: Function) -> Function:
        def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                self._note_compiled()
                return _to(tensor, CPU, **kwargs)
            self._use_gpu("cuda", partial(_to, tensor, "cuda"))
            caller = sys._getframe(1)
            target = self._places.devices.meaning("cuda" if device is None else device, caller)
            return self.move(tensor, target or MAYBE_GPU, (), kwargs, caller)

        return cuda

    def _to(self, original: Function) -> Function:
        dtype, meaning = torch.dtype, self._places.devices.meaning

        def to(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            if device is None or type(device) is dtype:
                return original(tensor, *args, **kwargs)
            if torch.compiler.is_compiling():
                self._note_compiled()
                if not is_gpu(device):
                    return original(tensor, *args, **kwargs)
                return original(tensor, CPU, *args[1:], **{key: kwargs[key] for key in kwargs if key != "device"})
            caller = sys._getframe(1)
            if isinstance(device, torch.Tensor):
                return self._move_like(tensor, device, args[1:], kwargs, caller)
            if is_gpu(device):
                self._use_gpu(device, partial(_to, tensor, "cuda"))
            if (target := meaning(device, caller)) is None:
                return original(tensor, *args, **kwargs)
            kwargs.pop("device", None)
            return self.move(tensor, target, args[1:], kwargs, caller)

        return to

    def _move_like(self, tensor: Any, other: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        with without_torch_function():
            dtype, is_cpu = other.dtype, other.is_cpu
        if not is_cpu:
            return _to(tensor, other, *args, **kwargs)
        return self.move(tensor, self._places.place_or_guess(other), (dtype, *args), kwargs, caller)

    def _type_as(self, original: Function) -> Function:
        def type_as(tensor: Any, other: Any) -> Any:
            if torch.compiler.is_compiling():
                self._note_compiled()
            elif isinstance(other, torch.Tensor) and not self._places.is_idle:
                return self._move_like(tensor, other, (), {}, sys._getframe(1))
            return original(tensor, other)

        return type_as

    def _parsing(self, original: Function) -> Function:
        """`Module.to` reads its arguments with this, and hands the device to each weight's `to`."""

        def parse(*args: Any, **kwargs: Any) -> Any:
            device, devices = args[0] if args else kwargs.get("device"), self._places.devices
            if is_gpu(device):
                self._use_gpu(device, partial(_to, torch.empty(0), device))
                parsed = original(CPU, *args[1:], **kwargs) if args else original(**{**kwargs, "device": CPU})
            else:
                parsed = original(*args, **kwargs)
            if torch.compiler.is_compiling() or parsed[0] is None or parsed[0].type != "cpu":
                return parsed
            if isinstance(device, torch.Tensor):
                target: Place | None = self._places.place_or_guess(device)
            else:
                target = devices.meaning(device, sys._getframe(1).f_back or sys._getframe(1))
            return parsed if target is None else (devices.shown(target, truthfully=False), *parsed[1:])

        return parse

    def _to_numpy(self, original: Function) -> Function:
        def numpy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._places.checks and not kwargs.get("force"):
                place = certain_place(tensor)
                if place is not None and not place.on_host and _takes_it_for_host(sys._getframe(1)):
                    self._places.refusals.refuse(GpuRule.NUMPY, TypeError(_NO_NUMPY.format(place)), "numpy", tensor)
            return original(tensor, *args, **kwargs)

        return numpy


def _takes_it_for_host(caller: Any) -> bool:
    """A library that knows tensors may have looked at the device first, and seen the CPU."""
    is_implicit = False
    while caller.f_back is not None and (is_ours(path := caller.f_code.co_filename) or library_of(path) == "torch"):
        is_implicit |= caller.f_code.co_name == "__array__"
        if caller.f_code.co_name not in _PASS_THE_CALL_ON:
            return False
        caller = caller.f_back
    path = caller.f_code.co_filename
    return is_users(path) or (is_implicit and library_of(path) not in FRAMEWORKS)
