"""Lets the program's own code that asks about shards run in the twin, where a weight's only shard is the whole."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.twin.values.observer import Reference
from zeroscope.trace.twin_notes import HANDLES_SHARDS

_meshes: list[Any] = []


def replaced_by(replacement: Function) -> Callable[[Function], Function]:
    """For `Patches.wrap`: the original is never called."""
    return lambda _: lambda *args, **kwargs: replacement(*args, **kwargs)


def _for_program(name: str, answer: Callable[[Any], Any]) -> property:
    """Libraries test for these names to learn whether a weight is sharded, and must find that it is not."""

    def get(tensor: Any) -> Any:
        if name in vars(tensor):
            return vars(tensor)[name]
        if not is_users(sys._getframe(1).f_code.co_filename):
            raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")
        return answer(tensor)

    return property(get, lambda tensor, value: vars(tensor).__setitem__(name, value))


def add_attributes(patches: Patches, owner: type, answers: dict[str, Callable[[Any], Any]]) -> None:
    for name, answer in answers.items():
        if not isinstance(vars(owner).get(name), property):
            patches.set(owner, name, _for_program(name, answer))


def reads_shard(checking: Reference, answer: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def get(tensor: Any) -> Any:
        checking.cannot_reproduce(HANDLES_SHARDS)
        return answer(tensor)

    return get


def add_dtensor_methods(patches: Patches, checking: Reference, mesh: Any) -> None:
    """Called when a mesh would have made weights into DTensors."""
    from torch.distributed.tensor import DTensor, Replicate

    is_first = not _meshes
    _meshes[:] = [mesh]
    if not is_first:
        return
    whole = (Replicate(),)

    def itself(tensor: Any) -> Function:
        return lambda *_, **__: tensor

    def unless_whole(original: Function) -> Function:
        def distribute(tensor: Any, device_mesh: Any = None, placements: Any = None, *args: Any, **kwargs: Any) -> Any:
            return tensor if placements is whole else original(tensor, device_mesh, placements, *args, **kwargs)

        return distribute

    answers = {
        "full_tensor": lambda tensor: lambda **_: tensor.clone(),
        "redistribute": itself,
        "device_mesh": lambda _: _meshes[0],
        "placements": reads_shard(checking, lambda _: whole),
        "to_local": reads_shard(checking, itself),
        "_local_tensor": reads_shard(checking, lambda tensor: tensor),
    }
    add_attributes(patches, torch.Tensor, answers)
    patches.wrap(DTensor, "from_local", unless_whole)
    patches.wrap_everywhere("torch.distributed.tensor._api", "distribute_tensor", unless_whole)
    programs = (module for module in list(sys.modules.values()) if _is_programs(module))
    if any(value is DTensor for module in programs for value in list(vars(module).values())):
        checking.cannot_reproduce_printing(HANDLES_SHARDS)


def _is_programs(module: Any) -> bool:
    names = getattr(module, "__dict__", {})
    return names.get("__name__") == "__main__" or is_users(str(names.get("__file__") or "<none>"))
