"""A tensor's `device`, `is_cuda` and `is_cpu`. The user's code is told the place, and libraries the CPU."""

from __future__ import annotations

import ast
import sys
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from zeroscope.origins import is_ours, is_users, module_of
from zeroscope.patching.torch_compat import TensorBase
from zeroscope.simulate.cuda.places.devices import CPU, HOST, Device, is_gpu
from zeroscope.simulate.cuda.places.marks import Place, Site, certain_place, doubt, doubt_gpu, marks_of
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.simulate.cuda.statements import stops
from zeroscope.syntax.operands import value_of
from zeroscope.syntax.running import ancestors, running_node

_INDEX_THE_CPU = ("accelerate.", "lightning", "pytorch_lightning")


def _check_around(node: ast.AST) -> bool | None:
    """The truth that `node` must have for the check around it to pass; None if it stands in no check."""
    passes = True
    for parent, child in ancestors(node):
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            passes = not passes
        elif isinstance(parent, ast.Assert) and child is parent.test:
            return passes
        elif isinstance(parent, ast.If) and child is parent.test and stops(parent.body[-1]):
            return not passes
        elif isinstance(parent, ast.stmt):
            break
    return None


def _comparison_around(node: Any) -> ast.Compare | None:
    """The comparison that has this device, or its `type`, as an operand."""
    for parent, _ in ancestors(node):
        if not (isinstance(parent, ast.Attribute) or (isinstance(parent, ast.Call) and _is_str(parent))):
            return parent if isinstance(parent, ast.Compare) else None
    return None


def _is_str(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id == "str"


def _named_devices(comparison: ast.Compare, frame: FrameType) -> list[Any]:
    """The devices in a comparison that mean a GPU or the host without doubt."""
    scope = {**frame.f_globals, **frame.f_locals}
    values = [value_of(part, scope) for part in ast.walk(comparison)]
    devices = [value for value in values if isinstance(value, str | Device)]
    return [
        device for device in devices if is_gpu(device) or device is HOST or (type(device) is str and device == "cpu")
    ]


def _compares_tensors(comparison: ast.Compare, frame: FrameType) -> bool:
    scope = {**frame.f_globals, **frame.f_locals}

    def is_of_tensor(operand: ast.expr) -> bool:
        while isinstance(operand, ast.Attribute) and operand.attr != "device":
            operand = operand.value
        return isinstance(operand, ast.Attribute) and isinstance(value_of(operand.value, scope), torch.Tensor)

    return all(map(is_of_tensor, (comparison.left, *comparison.comparators)))


def _library_device(comparison: ast.Compare, frame: FrameType) -> Any:
    """The device with an index that accelerate or Lightning has in place of a GPU, if the comparison names one."""
    scope = {**frame.f_globals, **frame.f_locals}
    for operand in (comparison.left, *comparison.comparators):
        device = value_of(operand, scope)
        if isinstance(operand, ast.Attribute) and operand.attr == "device":
            owner = value_of(operand.value, scope)
            if any(kind.__module__.startswith(_INDEX_THE_CPU) for kind in type(owner).__mro__):
                device = owner.device
        if isinstance(device, Device) and device.type == "cpu" and device.index is not None:
            return device
    return None


@cache
def _may_skip_a_move(code: CodeType) -> bool:
    """A library that compares a host tensor's device with its own finds them equal. Torch's layers move nothing."""
    module = module_of(code.co_filename)
    if module.partition(".")[0] == "torch":
        return module.startswith("torch.distributed.") and module != "torch.distributed.distributed_c10d"
    return not is_ours(code.co_filename)


class _Answers:
    def __init__(self, emulation: Emulation, places: Places) -> None:
        self._emulation, self._places = emulation, places
        self._nodes: dict[Site, Any] = {}
        self._was_on_host: dict[Site, bool] = {}
        """What each of the user's questions was last told, so that it takes one branch when places are not known."""

    def _node(self, asker: FrameType) -> Any:
        if (site := (asker.f_code, asker.f_lasti)) not in self._nodes:
            self._nodes[site] = running_node(asker)
        return self._nodes[site]

    def _for_user(self, tensor: Any, asker: FrameType, expected_on_host: bool | None) -> Place:
        """`expected_on_host`: what lets the check around the question pass."""
        place, site = self._places.place_or_guess(tensor), (asker.f_code, asker.f_lasti)
        self._places.reach(asker)
        if place.certain and self._places.checks:
            self._was_on_host[site] = place.on_host
            return place
        return Place(self._was_on_host.get(site, place.on_host) if expected_on_host is None else expected_on_host)

    def _for_library(self, tensor: Any, asker: FrameType) -> Place:
        place = self._places.place_or_guess(tensor)
        if place.certain and (place.on_host or place.gpu is not None) and _may_skip_a_move(asker.f_code):
            doubt(tensor) if place.on_host else doubt_gpu(marks_of(tensor))
            return Place(True) if place.on_host else self._places.place_or_guess(tensor)
        return place

    def device(self, tensor: Any, asker: FrameType) -> Any:
        shown = self._places.devices.shown
        if not (self._emulation.active and is_users(asker.f_code.co_filename)):
            return shown(self._for_library(tensor, asker), truthfully=False)
        expected = wanted = None
        if (comparison := _comparison_around(self._node(asker))) is not None:
            named = _named_devices(comparison, asker)
            if not named and not _compares_tensors(comparison, asker):  # with a library's, which is the CPU
                place = self._for_library(tensor, asker)
                theirs = None if place.on_host else _library_device(comparison, asker)
                return theirs or shown(place, truthfully=False)
            if (passes := _check_around(comparison)) is not None:
                if not named and not _all_certain(comparison, asker):
                    return CPU
                is_equality = isinstance(comparison.ops[0], ast.Eq | ast.In | ast.Is)
                expected = (not any(map(is_gpu, named))) is (passes is is_equality) if named else None
                if passes is is_equality:
                    wanted = next((device for device in named if isinstance(device, Device) and is_gpu(device)), None)
        if expected is None and not self._emulation.is_gpu_program:
            return shown(self._places.place_or_guess(tensor), truthfully=False)
        place = self._for_user(tensor, asker, expected)
        if wanted is not None and place.gpu is None and not place.on_host:
            return wanted  # The GPU's number is not known, so the check gets the one that it asks for.
        return shown(place, truthfully=True)

    def is_on_gpu(self, tensor: Any, asker: FrameType, asks_for_gpu: bool) -> bool:
        if not (self._emulation.active and is_users(asker.f_code.co_filename)):
            if self._places.is_awake:
                self._for_library(tensor, asker)
            return False
        passes = _check_around(self._node(asker))
        if passes is None and not self._emulation.is_gpu_program:
            return False
        return not self._for_user(tensor, asker, None if passes is None else passes is not asks_for_gpu).on_host


def _all_certain(comparison: ast.Compare, frame: FrameType) -> bool:
    scope = {**frame.f_globals, **frame.f_locals}
    values = [value_of(part, scope) for part in ast.walk(comparison)]
    places = [certain_place(value) for value in values if isinstance(value, torch.Tensor)]
    return all(places) and len({place.gpu is None for place in places if place and not place.on_host}) < 2


def install(emulation: Emulation, places: Places) -> None:
    """Each getter is a descriptor's `__get__`, and gives torch's own descriptor when the class is asked.

    Subclasses such as `ShardedTensor` file their handlers under `torch.Tensor.device.__get__`, so that must not change.
    """
    answers, is_compiling, get_frame = _Answers(emulation, places), torch.compiler.is_compiling, sys._getframe
    read_device, read_is_cpu = TensorBase.device.__get__, TensorBase.is_cpu.__get__

    def device(_: property, tensor: Any, owner: Any = None) -> Any:
        if tensor is None:
            return TensorBase.device
        true = read_device(tensor)
        if is_compiling() or true != CPU:
            return true
        asker = get_frame(1)
        if places.is_awake or places.counter is not None or (emulation.active and is_users(asker.f_code.co_filename)):
            return answers.device(tensor, asker)
        return true

    def is_cuda(_: property, tensor: Any, owner: Any = None) -> Any:
        if tensor is None:
            return TensorBase.is_cuda
        return not is_compiling() and read_is_cpu(tensor) and answers.is_on_gpu(tensor, get_frame(1), True)

    def is_cpu(_: property, tensor: Any, owner: Any = None) -> Any:
        if tensor is None:
            return TensorBase.is_cpu
        return read_is_cpu(tensor) and (is_compiling() or not answers.is_on_gpu(tensor, get_frame(1), False))

    for getter in (device, is_cuda, is_cpu):
        descriptor = type(getter.__name__, (property,), {"__get__": getter})
        emulation.patches.set(torch.Tensor, getter.__name__, descriptor(getattr(TensorBase, getter.__name__).__get__))
