"""What a ZeRO optimizer keeps: shards of gradients and state, and master copies of weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch.utils._pytree import tree_leaves

from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"
_GRADIENTS = ("grad_partitions_flat_buffer", "averaged_gradients")
_MASTERS = ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups", "fp32_groups_flat_partition")


def name_reductions(probe: Probe) -> None:
    """Have each reduction of gradients list the weights that they belong to."""

    def make(original: Function) -> Function:
        def reduce(optimizer: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            local = probe.local
            local.carrying[:] = [weight for tensor in tensors if (weight := probe.models.weights.get(tensor))]
            local.purpose = "gradients"
            try:
                return original(optimizer, tensors, *args, **kwargs)
            finally:
                local.purpose = ""
                local.carrying.clear()

        return reduce

    probe.patches.wrap(DeepSpeedZeroOptimizer_Stage3, f"{_PRIVATE}avg_scatter_grads", make, optional=True)


class Shards:
    """Finds a weight's part in a stage 3 optimizer's flat buffers."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def part(self, tensor: Any, part: str) -> Any:
        optimizer = self._optimizer()
        if not isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) or optimizer.swap_optimizer:
            return None
        position = optimizer.grad_position.get(optimizer.get_param_id(tensor))
        if position is None:
            return None
        group, start, length = position
        flat = optimizer.fp32_partitioned_groups_flat[group]
        if part == "grad" and not optimizer.offload_optimizer:
            return getattr(optimizer, f"{_PRIVATE}param_id_to_grad_partition").get(optimizer.get_param_id(tensor))
        if part != "master":
            flat = flat.grad if part == "grad" else optimizer.optimizer.state.get(flat, {}).get(part)
        return flat.detach().narrow(0, start, length) if torch.is_tensor(flat) and flat.dim() else None


def bytes_in(values: Iterable[Any], seen: set[int]) -> int:
    """The memory under some tensors, less what `seen` says was counted before."""
    total = 0
    for tensor in tree_leaves(list(values)):
        if torch.is_tensor(tensor) and tensor.dim() and not tensor.is_sparse:
            storage = tensor.untyped_storage()
            total += 0 if storage.data_ptr() in seen else storage.nbytes()
            seen.add(storage.data_ptr())
    return total


def gradients(optimizer: Any) -> list[Any]:
    return [getattr(optimizer, name, None) for name in _GRADIENTS]


def masters(optimizer: Any) -> list[Any]:
    return [getattr(optimizer, name, None) for name in (*_MASTERS, "fp32_groups_flat", "fp32_groups")]


def states(optimizer: Any) -> list[Any]:
    return list(getattr(getattr(optimizer, "optimizer", optimizer), "state", {}).values())
