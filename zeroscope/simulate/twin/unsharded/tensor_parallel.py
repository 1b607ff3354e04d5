"""`parallelize_module` that leaves a module whole, and the signs that a program slices tensors by hand."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.twin.unsharded.fsdp import replicate
from zeroscope.simulate.twin.unsharded.shard_access import add_dtensor_methods
from zeroscope.simulate.twin.values.calling import calling_user
from zeroscope.simulate.twin.values.observer import Reference

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
_LAYOUTS = ("input_layouts", "output_layouts")


def switch_off(patches: Patches, checking: Reference) -> None:
    from torch.distributed.device_mesh import _mesh_resources
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    usual = {ColwiseParallel: ((Replicate(),), (Shard(-1),)), RowwiseParallel: ((Shard(-1),), (Replicate(),))}
    divided: list[str] = []

    def note_divided_count() -> None:
        if checking.has_tensor_parallelism and divided:
            checking.cannot_reproduce(
                f"the program divides `{divided[0]}` among the ranks, and the unsharded run's weights are whole"
            )

    def parallelize_module(module: Any, device_mesh: Any = None, parallelize_plan: Any = None, **more: Any) -> Any:
        mesh = device_mesh or _mesh_resources.get_current_mesh()
        checking.has_tensor_parallelism = True
        note_divided_count()
        add_dtensor_methods(patches, checking, mesh)
        plan = parallelize_plan if isinstance(parallelize_plan, dict) else {"": parallelize_plan}
        for style in plan.values():
            layouts = tuple(getattr(style, name, None) for name in _LAYOUTS)
            if layouts != usual.get(type(style)) and layouts != ((Replicate(),),) * 2:
                checking.cannot_reproduce(
                    "the plan gives each rank a slice of some activations, which the program may rely on"
                )
        if more.get("src_data_rank", 0) is not None:
            for tensor in module.parameters():
                replicate(checking, tensor, [mesh.get_group()])
        return module

    def by_hand(original: Function) -> Function:
        def communicate(*args: Any, **kwargs: Any) -> Any:
            if checking.has_tensor_parallelism and calling_user():
                checking.cannot_reproduce(
                    "the program adds up slices itself, and the unsharded run's tensors are whole"
                )
            return original(*args, **kwargs)

        return communicate

    def noting_counts(original: Function) -> Function:
        def set_attribute(module: Any, name: str, value: Any) -> None:
            before = vars(module).get(name)
            if type(value) is int and type(before) is int and 0 < value < before and before % value == 0:
                divided.append(name)
                note_divided_count()
            original(module, name, value)

        return set_attribute

    patches.wrap_everywhere("torch.distributed.tensor.parallel.api", "parallelize_module", lambda _: parallelize_module)
    for name in _COLLECTIVES:
        patches.wrap(dist, name, by_hand)
    patches.wrap(torch.nn.Module, "__setattr__", noting_counts)
