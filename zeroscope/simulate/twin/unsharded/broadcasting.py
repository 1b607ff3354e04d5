"""Gives every rank one rank's values of a weight, as sharding a model or gathering with a modifier would."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from zeroscope.patching.torch_compat import without_torch_function


def broadcast(tensor: Any, group: Any, source: int = 0) -> None:
    """`source` is a rank in the group. A weight on the host goes by way of the GPU if the backend is NCCL alone."""
    group = group or dist.group.WORLD
    with without_torch_function():
        supported = [device.type for device in group._device_types]
        device = tensor.device if tensor.device.type in supported or not supported else torch.device(supported[0])
        values = tensor.data.to(device).contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), dist.get_global_rank(group, source), group)
        tensor.data.copy_(values)
